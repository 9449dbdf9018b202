"""Tests `diagnose` from its plan to the exported dataset, with a learner that detects only the sizes it trained on."""

import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from builders import (
    build_detections,
    build_labeled_dataset,
    read_dataset,
    read_result,
    read_summary,
    run_command,
    run_study,
    write_study,
)
from PIL import Image, ImageDraw

from synthtrial.core.errors import UserError
from synthtrial.datasets.store import DatasetStore
from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
from synthtrial.evaluation.matching import match_detections
from synthtrial.evaluation.metrics import score_matches
from synthtrial.evaluation.runs import concatenate_run_tables
from synthtrial.experiments import add_experiments
from synthtrial.experiments.diagnose import build_table
from synthtrial.statistics.bootstrap import ClusterBootstrap
from synthtrial.statistics.estimates import Estimator
from synthtrial.study.repairs import FACTORS
from synthtrial.workflow.study_loading import open_study

PROGRAM = Path(__file__).with_name("size_learner.py")
LEARNER = {
    "type": "command",
    "complete": True,
    "run": [sys.executable, str(PROGRAM), "{train}", "{images}", "{out}", "{seed}"],
}
DATASETS = {name: {"read": name} for name in ("real", "renders", "held")}
STUDY = {"classes": ["a"], "datasets": DATASETS, "detectors": {"toy": LEARNER}, "test": "held"}
DIAGNOSE = {"synthetic": "renders", "real": "real"}
EXPORT_COMMAND = ("synthtrial", "export", "results/trial", "repaired", "--out", "out")
BOX = (0.5, 0.5, 0.2, 0.2)
IMAGE_SIZE = 96


def write_squares(directory, image_count, seed, size_range, brightness=0):
    """Writes a YOLO dataset whose images each have one red square on a smooth gray background."""
    rng = np.random.default_rng(seed)
    directory.mkdir()
    for index in range(image_count):
        texture = Image.fromarray(rng.integers(50 + brightness, 110 + brightness, (6, 6), dtype=np.uint8))
        image = texture.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC).convert("RGB")
        size = rng.integers(*size_range)
        x, y = rng.integers(6, IMAGE_SIZE - 6 - size, 2)
        ImageDraw.Draw(image).rectangle([x, y, x + size - 1, y + size - 1], (220, 20, 20))
        image.save(directory / f"{seed}_{index}.png")
        coordinates = [str(value / IMAGE_SIZE) for value in (x + size / 2, y + size / 2, size, size)]
        (directory / f"{seed}_{index}.txt").write_text(" ".join(["0", *coordinates]))
    (directory / "classes.txt").write_text("a")


def load_design(directory, **keys):
    return open_study(write_study(directory, **STUDY | keys)).design


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """A finished study. Its synthetic objects are too large, which costs mAP, and too bright, which does not."""
    directory = tmp_path_factory.mktemp("diagnosed")
    write_squares(directory / "renders", 24, 0, (28, 36), brightness=50)
    write_squares(directory / "real", 20, 1, (14, 18))
    write_squares(directory / "held", 40, 2, (14, 18))
    write_study(directory, **STUDY, seeds=[0, 1, 2], diagnose=DIAGNOSE | {"factors": ["Size", "colour"]})
    run_study(directory)
    return directory


def test_only_the_factor_that_costs_accuracy_is_a_cause(study_directory):
    causes = read_result(study_directory, "causes")
    assert causes["factor"].to_list() == [*FACTORS, "all", "unexplained"]
    rows = causes.rows_by_key("factor", named=True, unique=True)
    assert [factor for factor in FACTORS if rows[factor]["verdict"] == "helps"] == ["size"]
    assert [factor for factor in FACTORS if rows[factor]["verdict"]] == ["size", "colour"]
    assert "2.0" in rows["size"]["finding"]
    assert rows["colour"]["difference"] > 1
    assert rows["detail"]["mean"] is None


def test_the_summary_recommends_only_the_repair_that_helps(study_directory):
    summary = read_summary(study_directory)
    effects = summary["diagnoses"][0]["tested_factors"]
    assert {effect["factor"]: effect["differs"] for effect in effects} == {"size": True, "colour": True}
    assert [effect["factor"] for effect in effects if effect["verdict"] == "helps"] == ["size"]
    assert summary["recommendation"]["repairs"] == ["size"]


def test_the_gain_of_a_factor_is_the_mean_of_repairing_it_alone_and_last(study_directory):
    metrics = read_result(study_directory, "metrics").filter(IS_PRIMARY_METRIC)
    regime_means = metrics.group_by("regime").agg(pl.mean("value")).rows()
    means = {regime.removeprefix("diagnose."): value for regime, value in regime_means}
    expected = {
        "size": (means["size"] - means["as-it-is"] + means["size+colour"] - means["colour"]) / 2,
        "all": means["size+colour"] - means["as-it-is"],
        "unexplained": means["real"] - means["size+colour"],
    }
    gains = dict(read_result(study_directory, "causes")["factor", "mean"].rows())
    assert {factor: gains[factor] for factor in expected} == pytest.approx(expected)


def test_the_report_has_figures_of_the_causes_and_the_gaps(study_directory):
    figure_names = {path.stem for path in (study_directory / "results/trial/figures").glob("*.png")}
    assert figure_names >= {"causes-toy", "gap-size", "gap-colour"}


def test_the_exported_dataset_equals_the_one_that_was_trained_on(study_directory):
    output = run_command(*EXPORT_COMMAND, "--format", "yolo", cwd=study_directory)
    assert "Repaired: size." in output
    assert "optimistically biased" in output
    exported = read_dataset(study_directory / "out", ["a"])
    trained = DatasetStore(study_directory / "results/trial/datasets")["diagnosis.size"]
    assert sorted(exported.images["sha256"]) == sorted(trained.images["sha256"])
    assert sorted(exported.boxes["w"]) == pytest.approx(sorted(trained.boxes["w"]))
    assert not list(study_directory.glob(".synthtrial-*"))


def test_the_audit_command_measures_the_same_gaps_without_training(study_directory):
    output = run_command("synthtrial", "audit", "renders", "--against", "real", "--out", "audit", cwd=study_directory)
    gaps = pl.read_parquet(study_directory / "audit/audit/gaps.parquet")
    assert gaps.drop("repaired").equals(read_result(study_directory, "audit/gaps").drop("repaired"))
    size_finding = gaps.filter(factor="size", differs=True)["finding"][0]
    assert size_finding in output
    assert "Sim-to-real domain gap" in (study_directory / "audit/report.html").read_text()


def test_backgrounds_come_from_the_training_images_of_the_same_fold(tmp_path):
    write_squares(tmp_path / "renders", 12, 0, (14, 18))
    write_squares(tmp_path / "real", 12, 1, (14, 18))
    datasets = {name: DATASETS[name] for name in ("real", "renders")} | {"splits": {"split": "real", "folds": 2}}
    diagnose = {"synthetic": "renders", "real": "splits.train", "factors": "background"}
    write_study(tmp_path, **STUDY | {"datasets": datasets, "test": "splits.test"}, diagnose=diagnose)
    run_study(tmp_path)
    effects = read_summary(tmp_path)["diagnoses"][0]["tested_factors"]
    assert [(effect["factor"], effect["verdict"]) for effect in effects] == [("background", "inconclusive")]
    dataset_store = DatasetStore(tmp_path / "results/trial/datasets")
    for fold in (1, 2):
        background_sources = set(dataset_store[f"diagnosis@{fold}.background"].images["parents"].list.last())
        control_sources = set(dataset_store[f"diagnosis@{fold}.control"].images["parents"].list.last())
        assert background_sources == control_sources
        assert background_sources <= set(dataset_store[f"splits@{fold}.train"].images["sha256"])
    # No repair helps, so there is nothing to export.
    assert "`repaired`" in run_command(*EXPORT_COMMAND, "--format", "coco", cwd=tmp_path, status=2)


def test_a_repair_toward_test_images_stops_the_study(tmp_path):
    write_squares(tmp_path / "renders", 8, 0, (28, 36))
    write_squares(tmp_path / "held", 8, 2, (14, 18))
    datasets = {name: DATASETS[name] for name in ("held", "renders")}
    datasets["adapted"] = {"repair": "renders", "toward": "held", "factors": "size"}
    datasets["subset"] = {"sample": "adapted", "n": 4}
    write_study(tmp_path, **STUDY | {"datasets": datasets}, regimes={"one": {"train": "subset"}})
    assert "'held'" in run_study(tmp_path, status=1)
    assert not read_result(tmp_path, "audit/leaks").is_empty()


@pytest.mark.parametrize(
    ("recalls", "expected_reasons"),
    [
        ({"size": 0.3, "boxes": 0.7, "size+boxes": "boxes"}, {"size": "symptom", "boxes": None}),
        ({"size": 0.3, "boxes": 0.4, "size+boxes": 0.7}, {"size": None, "boxes": None}),
        ({"size": 0.1, "boxes": 0.1, "size+boxes": 0.7}, {"size": None, "boxes": None}),  # Each masks the other.
        ({"background": 0.7, "control": "background"}, {"background": "control"}),
        ({"background": 0.7, "control": 0.2}, {"background": None}),
    ],
)
def test_a_factor_helps_unless_it_is_a_symptom_or_fails_the_control(tmp_path, recalls, expected_reasons):
    """`recalls` holds each regime's recall, or the name of another regime that has identical detections."""
    design = load_design(tmp_path, seeds=[0, 1, 2, 3, 4], diagnose=DIAGNOSE | {"factors": list(expected_reasons)})
    recalls = {"as-it-is": 0.1, "real": 0.8} | recalls
    test_set = build_labeled_dataset([[("a", *BOX)]] * 200)

    def simulate_run(run):
        regime = run.regime.removeprefix("diagnose.")
        if isinstance(recalls[regime], str):
            regime = recalls[regime]
        is_detected = np.random.default_rng([run.seed, *regime.encode()]).random(200) < recalls[regime]
        rows = [(index, "a", 0.9, *BOX) for index in np.flatnonzero(is_detected)]
        return match_detections(test_set, build_detections(rows))

    metrics = concatenate_run_tables([(run, score_matches(simulate_run(run))) for run in design.runs], eval_set="held")
    experiment = design.experiment_designs["diagnose"]
    bootstrap = ClusterBootstrap.from_dataset(test_set)
    estimator = Estimator.from_matches(metrics, bootstrap, simulate_run, experiment.contrasts)
    rows = build_table(estimator, experiment, 0.02).rows_by_key("factor", named=True, unique=True)
    for factor, reason in expected_reasons.items():
        assert rows[factor]["withheld"] == reason
        assert rows[factor]["verdict"] == ("inconclusive" if reason else "helps")


class MockDatasetStore:
    """Provides datasets of ten images, and the split of each trial in each fold's diagnosis dataset."""

    def __init__(self, trials_by_dataset):
        self.trials_by_dataset = trials_by_dataset

    def __getitem__(self, reference):
        return [None] * 10

    def read_table(self, name, table_name):
        if table_name == "trials":
            return pl.DataFrame(list(self.trials_by_dataset[name].items()), ["trial", "part"], orient="row")
        return pl.DataFrame(schema={"factor": str, "difference": float, "differs": bool, "finding": str})


def test_four_factors_and_five_seeds_need_sixty_runs(tmp_path):
    factors = ["size", "colour", "background", "layout"]
    design = load_design(tmp_path, seeds=[0, 1, 2, 3, 4], diagnose=DIAGNOSE | {"factors": factors})
    assert len(design.runs) == 60


def test_a_fold_without_a_gap_in_a_factor_omits_that_repair(tmp_path):
    datasets = DATASETS | {"splits": {"split": "real", "folds": 2}}
    trials_by_dataset = {
        "diagnosis@1": {trial: trial for trial in ("size", "colour", "size+colour")},
        "diagnosis@2": {"size": "size"},
    }
    design = load_design(tmp_path, datasets=datasets, test="splits.test", diagnose=DIAGNOSE | {"real": "splits.train"})
    design = add_experiments(design, MockDatasetStore(trials_by_dataset))
    training_sets = {name.regime: run.stages[0].train for name, run in design.runs.items() if name.fold == 2}
    assert training_sets["diagnose.colour"] == ["renders"]
    assert training_sets["diagnose.size+colour"] == ["diagnosis@2.size"]


@pytest.mark.parametrize(
    ("keys", "expected_key", "expected_value"),
    [
        ({"diagnose": DIAGNOSE | {"factors": ["color"]}}, "diagnose.factors[0]", "'colour'"),
        ({"diagnose": DIAGNOSE | {"real": "renders"}}, "diagnose.real", "'renders'"),
        ({"diagnose": DIAGNOSE, "datasets": DATASETS | {"repaired": {"read": "x"}}}, "datasets.repaired", "`diagnose`"),
    ],
)
def test_an_invalid_setting_is_rejected_with_the_key_and_the_value(tmp_path, keys, expected_key, expected_value):
    with pytest.raises(UserError) as error:
        load_design(tmp_path, **keys)
    assert f" {expected_key}: " in str(error.value)
    assert expected_value in str(error.value)
