"""The entire workflow, on detections that are imported from files."""

import itertools
import json
import shutil

import numpy as np
import polars as pl
import pytest
from builders import read_result, read_summary, run_command, run_study
from oracles import compute_coco_scores

from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
from synthtrial.notebook import open_results


@pytest.fixture(scope="module")
def study_directory(scored_study):
    return scored_study[0]


@pytest.fixture(scope="module")
def contrasts(study_directory):
    """The mAP50 rows of contrasts.parquet, by regime."""
    table = read_result(study_directory, "contrasts").filter(IS_PRIMARY_METRIC)
    return table.rows_by_key("regime", named=True, unique=True)


def test_every_run_scores_as_pycocotools_does(scored_study):
    directory, coco = scored_study
    runs = read_result(directory, "metrics").partition_by("regime", "seed", as_dict=True)
    assert len(runs) == 17
    for (regime, seed), table in runs.items():
        actual = {(name, metric): value for name, metric, value in table.select("class", "metric", "value").iter_rows()}
        expected = compute_coco_scores(coco, json.loads((directory / "preds" / regime / f"{seed}.json").read_text()))
        assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-9)


def test_contrasts_are_paired_by_seed(study_directory, contrasts):
    metrics = read_result(study_directory, "metrics").filter(IS_PRIMARY_METRIC)
    scores = metrics.pivot("regime", index="seed", values="value").sort("seed")
    differences = (scores["better"] - scores["base"]).to_numpy()
    bootstrap_means = [np.mean(resample) for resample in itertools.product(differences, repeat=4)]
    better = contrasts["better"]
    assert better["mean"] == pytest.approx(differences.mean())
    assert better["sd"] == pytest.approx(differences.std(ddof=1))
    assert [better["seed_low"], better["seed_high"]] == pytest.approx(np.percentile(bootstrap_means, [2.5, 97.5]))
    assert better["low"] < better["seed_low"] < better["seed_high"] < better["high"]
    assert contrasts["lone"]["mean"] == pytest.approx(scores["lone"][2] - scores["base"][2])


def test_a_contrast_without_an_interval_gets_no_verdict_and_is_left_out_of_holms_family(contrasts):
    assert [contrasts["lone"][column] for column in ("sd", "seed_low", "low", "p_holm")] == [None] * 4
    verdicts = {regime: row["verdict"] for regime, row in contrasts.items()}
    assert verdicts == {"better": "helps", "twin": "inconclusive", "lone": "inconclusive", "boxed": "helps"}
    assert contrasts["twin"]["withheld"] == "no_variance"
    assert contrasts["lone"]["withheld"] == "one_seed"
    assert contrasts["better"]["p_holm"] == pytest.approx(2 * contrasts["better"]["p"])


def test_the_summary_has_the_numbers_of_the_tables(study_directory, contrasts):
    summary = read_summary(study_directory)
    intervals = read_result(study_directory, "intervals").filter(IS_PRIMARY_METRIC, regime="better")
    assert summary["verdict"] == "helps"
    assert summary["recipe"] == "better"
    expected_gain = [contrasts["better"][column] for column in ("mean", "low", "high")]
    assert [summary["gain"], summary["gain_low"], summary["gain_high"]] == pytest.approx(expected_gain)
    assert (summary["score"], summary["score_low"], summary["score_high"]) == intervals["mean", "low", "high"].row(0)
    assert open_results(study_directory / "results" / "trial").summary == summary


def test_confounds_are_stored_by_contrast(study_directory):
    confounds = read_result(study_directory, "confounds")
    image_count_message = confounds.filter(regime="better", kind="images")["message"].item()
    for number in ("6.0", "36"):
        assert number in image_count_message
    assert "invalid_labels" in confounds.filter(regime="boxed")["kind"]
    assert confounds.filter(regime="twin").is_empty()


def test_a_condition_scores_as_the_images_alone_do(scored_study):
    directory, coco = scored_study
    images = coco["images"][::2]
    image_ids = {image["id"] for image in images}
    all_detections = json.loads((directory / "preds/base/1.json").read_text())
    detections = [detection for detection in all_detections if detection["image_id"] in image_ids]
    conditions = read_result(directory, "conditions")
    row = conditions.filter(IS_PRIMARY_METRIC, condition="site: hall", regime="base", seed=1).row(0, named=True)
    assert row["images"] == 20
    assert not row["diagnostic"]
    assert row["value"] == pytest.approx(compute_coco_scores(coco | {"images": images}, detections)["all", "map50"])


def test_a_second_run_does_nothing(study_directory):
    assert "Nothing to be done" in run_study(study_directory)


@pytest.mark.parametrize("arguments", [("report", "results/trial"), ("run", "study.yaml", "figures")])
def test_the_report_and_the_summary_are_regenerated_from_parquet_alone(study_directory, tmp_path, arguments):
    source = study_directory / "results" / "trial"
    shutil.copy(study_directory / "study.yaml", tmp_path)
    ignored = shutil.ignore_patterns("datasets", "runs", "store", "tables", "figures", "*.html", "*.json", ".stamps")
    copy = shutil.copytree(source, tmp_path / "results" / "trial", ignore=ignored)
    run_command("synthtrial", *arguments, cwd=tmp_path)
    for name in ("report.html", "summary.json"):
        assert (copy / name).read_bytes() == (source / name).read_bytes()
    assert not (copy / "datasets").exists()
    assert pl.read_csv(copy / "tables" / "contrasts.csv").height == 4
