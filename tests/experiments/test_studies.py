"""Tests complete studies with folds and experiments, using a learner that logs what it was trained on."""

import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from builders import TINY_YOLO, read_result, read_summary, run_command, run_study, write_study, write_yolo

from synthtrial.datasets.store import DatasetStore
from synthtrial.evaluation.detections import IS_PRIMARY_METRIC

LEARNER = {
    "type": "command",
    "complete": True,
    "run": [sys.executable, str(Path(__file__).with_name("learner.py")), "{train}", "{images}", "{out}", "{seed}"],
}
FOLDS = (1, 2, 3)


class FinishedStudy(NamedTuple):
    directory: Path
    dry_run_output: str
    output: str


def read_learner_calls(directory):
    return [json.loads(line) for line in (directory / "calls.jsonl").read_text().splitlines()]


def open_dataset_store(directory):
    return DatasetStore(directory / "results/trial/datasets")


def parse_added_runs(output, experiment):
    """Returns the number of runs that `output` reports for `experiment`, and whether a caveat follows the number."""
    match = re.search(rf"`{experiment}` adds (\d+) [^.\n]*\.(.*)", output)
    assert match, output[-2000:]
    return int(match[1]), bool(match[2].strip())


@pytest.fixture(scope="module")
def cross_validated_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cross_validated")
    write_yolo(directory / "real", 30, 0)
    write_yolo(directory / "renders", 30, 1)
    (directory / "sites.csv").write_text(
        "file,site\n" + "".join(f"0_{index}.png,{index // 2}\n" for index in range(30))
    )
    write_study(
        directory,
        seeds=[0, 1],
        datasets={
            "real": {"read": "real", "metadata": "sites.csv", "group": "site"},
            "renders": {"read": "renders"},
            "photos": {"split": "real", "folds": 3},
            "changed": {"transform": "photos.train", "effects": ["noise"]},
            "some": {"sample": "changed", "n": 5},
        },
        detectors={"toy": LEARNER},
        regimes={
            "real": {"train": "photos.train"},
            "renders": {"train": "renders"},
            "half": {"mix": {"photos.train": 0.5, "renders": 0.5}},
            "derived": {"train": ["photos.train", "some"]},
        },
        worth={"synthetic": "renders", "real": "photos.train", "sizes": [4, 20]},
        test=["photos.test"],
        baseline="real",
        conditions={"dark": {"darkest": 9}},
    )
    dry_run_output = run_study(directory, "-n")
    return FinishedStudy(directory, dry_run_output, run_study(directory))


def test_every_image_is_tested_once_per_regime_and_seed(cross_validated_study):
    directory = cross_validated_study.directory
    real_images = open_dataset_store(directory)["real"].images
    outcomes = read_result(directory, "outcomes").join(real_images.select("image_id"), on="image_id")
    assert outcomes.group_by("regime", "seed", "image_id").len()["len"].to_list() == [1] * 8 * 2 * 30


def test_no_model_trains_on_an_image_derived_from_a_test_group(cross_validated_study):
    dataset_store = open_dataset_store(cross_validated_study.directory)
    group_by_hash = dict(dataset_store["real"].images["sha256", "unit"].rows())
    source_groups = {}
    for name in dataset_store.list_names():
        for sha256, parents in dataset_store[name].images["sha256", "parents"].rows():
            source_groups[sha256] = {group_by_hash[parent] for parent in parents if parent in group_by_hash}
    test_images_by_fold = [dataset_store[f"photos@{fold}.test"].images for fold in FOLDS]
    # The check uses the files that the program received, so it does not rely on the design.
    for call in read_learner_calls(cross_validated_study.directory):
        training_groups = set().union(*map(source_groups.get, call["trained"]))
        held_out_hashes = set(call["predicted"]) - set(call["trained"])
        tested_folds = [images for images in test_images_by_fold if set(images["sha256"]) <= held_out_hashes]
        assert tested_folds
        assert all(training_groups.isdisjoint(images["unit"]) for images in tested_folds)


def test_identical_runs_are_trained_once(cross_validated_study):
    runs = read_result(cross_validated_study.directory, "runs")
    keys = dict(runs.group_by("regime").agg(pl.col("key").unique().sort()).rows())
    assert len(keys["renders"]) == 2
    assert len(keys["real"]) == 6
    assert keys["worth.20.real"] == keys["real"]
    assert keys["worth.20.mixed"] == keys["half"]
    assert runs["key"].n_unique() == 2 + 5 * 6
    assert len(read_learner_calls(cross_validated_study.directory)) == 2 + 5 * 6


def test_the_dry_run_gives_an_upper_bound_on_the_runs_that_an_experiment_adds(cross_validated_study):
    upper_bound, _ = parse_added_runs(cross_validated_study.dry_run_output, "worth")
    assert upper_bound == 24
    assert "`worth` adds 12 " in cross_validated_study.output


def test_a_program_receives_a_mix_as_repeated_images(cross_validated_study):
    directory = cross_validated_study.directory
    synthetic_hashes = open_dataset_store(directory)["renders"].images["sha256"].to_list()
    fractions = {np.isin(call["trained"], synthetic_hashes).mean() for call in read_learner_calls(directory)}
    assert fractions == {0, 0.5, 1}


def compute_regime_means(directory):
    metrics = read_result(directory, "metrics").filter(IS_PRIMARY_METRIC, eval_set="photos.test")
    return dict(metrics.group_by("regime").agg(pl.mean("value")).rows())


def test_estimates_are_means_over_folds(cross_validated_study):
    directory = cross_validated_study.directory
    metrics = read_result(directory, "metrics").filter(IS_PRIMARY_METRIC, eval_set="photos.test")
    assert metrics.group_by("regime", "seed").agg("fold")["fold"].to_list() == [list(FOLDS)] * 16
    intervals = read_result(directory, "intervals").filter(IS_PRIMARY_METRIC, eval_set="photos.test")
    assert dict(intervals["regime", "mean"].rows()) == pytest.approx(compute_regime_means(directory))
    assert set(intervals["n_groups"]) == {15}
    assert set(read_result(directory, "contrasts")["regime"]) == {"renders", "half", "derived"}


def test_worth_reports_the_gain_at_every_size_without_extrapolating(cross_validated_study):
    directory = cross_validated_study.directory
    means = compute_regime_means(directory)
    worth = read_result(directory, "worth")
    expected_gains = [means[f"worth.{size}.mixed"] - means[f"worth.{size}.real"] for size in (4, 20)]
    assert worth["real_images"].to_list() == [4, 20]
    assert worth["gain"].to_list() == pytest.approx(expected_gains)
    assert worth["worth"][1] == np.inf
    assert [point["real_image_count"] for point in read_summary(directory)["worth"][0]["points"]] == [4, 20]
    assert (directory / "results/trial/figures/worth.png").exists()


def test_a_fold_is_exported_by_number(cross_validated_study):
    directory = cross_validated_study.directory
    export_command = ("synthtrial", "export", "results/trial", "photos", "--format", "yolo", "--out", "out")
    assert "--fold" in run_command(*export_command, cwd=directory, status=2)
    run_command(*export_command, "--fold", "2", cwd=directory)
    assert len(list((directory / "out/images").glob("*/*.png"))) == 30
    expected_names = {Path(path).name for path in open_dataset_store(directory)["photos@2.test"].images["path"]}
    assert {path.name for path in (directory / "out/images/test").iterdir()} == expected_names


def test_the_audit_stops_folds_that_train_on_derivatives_of_all_images(tmp_path):
    write_yolo(tmp_path / "real", 12, 0)
    datasets = {
        "real": {"read": "real"},
        "splits": {"split": "real", "repeats": 2},
        "augmented": {"transform": "real", "effects": ["noise"]},
    }
    regimes = {"one": {"train": "augmented"}}
    write_study(tmp_path, datasets=datasets, detectors={"toy": LEARNER}, regimes=regimes, test="splits.test")
    output = run_study(tmp_path, status=1)
    leaks = read_result(tmp_path, "audit/leaks").filter(kind="shared_parent")
    assert set(leaks["eval_dataset"]) == {"splits@1.test", "splits@2.test"}
    assert "splits@1.test" in output
    assert "splits@2.test" in output
    assert not (tmp_path / "calls.jsonl").exists()


def test_ablate_finds_only_the_subset_with_incorrect_labels(tmp_path):
    write_yolo(tmp_path / "renders", 90, 0)
    write_yolo(tmp_path / "held", 60, 1)
    lights = ["noon", "=dusk <b>", "night"] * 30
    metadata_rows = [f"0_{index}.png,{light}\n" for index, light in enumerate(lights)]
    (tmp_path / "lights.csv").write_text("file,light\n" + "".join(metadata_rows))
    for index in range(1, 90, 3):
        path = tmp_path / f"renders/labels/0_{index}.txt"
        path.write_text("".join(f"{1 - int(row[0])}{row[1:]}\n" for row in path.read_text().splitlines()))
    write_study(
        tmp_path,
        seeds=[0, 1, 2, 3],
        datasets={"renders": {"read": "renders", "metadata": "lights.csv"}, "held": {"read": "held"}},
        detectors={"toy": LEARNER},
        ablate={"synthetic": "renders", "by": "light"},
        test="held",
    )
    _, is_provisional = parse_added_runs(run_study(tmp_path, "-n"), "ablate")
    assert is_provisional
    run_study(tmp_path, "datasets")
    run_count, is_provisional = parse_added_runs(run_study(tmp_path, "-n"), "ablate")
    assert run_count == 20
    assert not is_provisional

    run_study(tmp_path)
    harmful_subsets = read_result(tmp_path, "ablations").filter(verdict="hurts")
    assert harmful_subsets["value", "images", "can_go"].rows() == [("=dusk <b>", 30, True)]
    subsets = read_summary(tmp_path)["ablations"][0]["subsets"]
    assert [subset["value"] for subset in subsets if subset["verdict"] == "hurts"] == ["=dusk <b>"]
    assert "=dusk &lt;b&gt;" in (tmp_path / "results/trial/report.html").read_text()
    assert {len(call["trained"]) for call in read_learner_calls(tmp_path)} == {60, 90}


def test_a_network_is_cross_validated_and_under_sampling_is_the_first_confound(tmp_path):
    write_yolo(tmp_path / "real", 8, 0)
    write_yolo(tmp_path / "renders", 60, 1)
    write_study(
        tmp_path,
        datasets={
            "real": {"read": "real"},
            "renders": {"read": "renders"},
            "splits": {"split": "real", "folds": 2, "fractions": {"train": 0.5, "val": 0.5}},
        },
        detectors={"net": TINY_YOLO | {"checkpoint": "best"}},
        regimes={"real": {"train": "splits.train"}, "pooled": {"train": ["splits.train", "renders"]}},
        test="splits.test",
        validation="splits.val",
        baseline="real",
        edge={"regimes": ["real"]},
    )
    output = run_study(tmp_path)
    confound = read_result(tmp_path, "confounds").row(0, named=True)
    assert confound["kind"] == "exposure"
    assert "“splits.train”" in confound["message"]
    assert confound["message"] in " ".join(output.split())
    summary = read_summary(tmp_path)
    assert summary["contrasts"][0]["confounds"][0]["kind"] == "exposure"
    assert summary["verdict"] == "inconclusive"
    assert summary["recommendation"]["action"] == "set_mix"
    assert read_result(tmp_path, "runs")["key"].n_unique() == 4
    assert set(read_result(tmp_path, "edge")["fold"]) == {1}
