"""Runs from different training code or engines are never compared as equals."""

import json
import re

import polars as pl
import pytest
from builders import TINY_YOLO, write_study
from evaluation.test_limits import make_dense
from stored_runs import run_all_stages
from training_fingerprint import FINGERPRINT_FILE, hash_source, hash_training_code

from synthtrial.analyses.scores import score_runs
from synthtrial.audit.study import audit_study
from synthtrial.core.tables import Tables
from synthtrial.datasets.store import DatasetStore
from synthtrial.detectors.versions import TRAINING_VERSION, get_engine, get_release, get_training_version
from synthtrial.experiments.tables import estimate_study
from synthtrial.report.console import format_summary
from synthtrial.report.data import ReportData
from synthtrial.run_store.planning import plan_runs
from synthtrial.run_store.stages import StoredStage
from synthtrial.training import loop
from synthtrial.workflow.study_loading import open_study

FAST_YOLO = TINY_YOLO | {"fast_gpu": True}


def test_every_change_to_the_training_code_has_a_decision_on_the_version():
    fingerprint = json.loads(FINGERPRINT_FILE.read_bytes())
    hint = "Decide whether training now produces other weights: see `python tools/training_fingerprint.py --help`."
    assert hash_training_code() == fingerprint["modules"], hint
    assert fingerprint["training_version"] == TRAINING_VERSION, hint


def test_the_fingerprint_follows_code_and_not_documentation():
    source = 'def get_rate():\n    """Returns it."""\n    return 0.1\n'
    assert hash_source(source) == hash_source("# A comment\n\n" + source.replace("it.", "the\n    rate."))
    assert hash_source(source) != hash_source(source.replace("0.1", "0.2"))


@pytest.mark.parametrize(
    ("library", "settings", "device", "expected"),
    [
        ("opencv-python-headless", {}, "cuda", ("0.1.0", 1, "eager")),
        ("opencv", {"fast_gpu": True}, "cpu", ("0.2.0", 2, "eager")),
        ("opencv", {"fast_gpu": True}, "cuda", ("0.2.0", 2, "cuda_graph")),
    ],
)
def test_records_of_earlier_releases_have_a_version_and_an_engine(library, settings, device, expected):
    versions = {"synthtrial": "0.1.0", library: "5.1.0"}
    record = {"versions": versions, "settings": settings, "device": device, "weights_sha256": "0"}
    assert (get_release(record), get_training_version(record), get_engine(record)) == expected


def test_a_saved_state_of_another_version_is_not_resumed(trained, monkeypatch):
    step_counts = []
    try_step = loop.Training._try_step

    def raise_in_second_step(training):
        step_counts.append(training.progress.steps)
        if len(step_counts) == 2:
            raise KeyboardInterrupt
        return try_step(training)

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(loop.Training, "_try_step", raise_in_second_step)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "TRAINING_VERSION", TRAINING_VERSION - 1)
        trained(TINY_YOLO)
    (stage,) = trained(TINY_YOLO)
    record = json.loads(stage.record.read_bytes())
    assert step_counts == [0, 1, 0, 1]
    assert record["training_version"] == TRAINING_VERSION
    assert record["engine"] == "eager"


@pytest.fixture
def plan_keys(planned, tmp_path):
    """Plans a study with several detectors, and returns the key of each one's run."""
    results, _ = planned(TINY_YOLO)

    def get_run_keys(**detectors):
        datasets = {name: {"read": name} for name in ("first", "second", "held")}
        regimes = {"one": {"train": "first"}}
        path = write_study(tmp_path, datasets=datasets, detectors=detectors, regimes=regimes, test="held")
        runs = plan_runs(open_study(path).design, DatasetStore(results.datasets), results, {}).runs
        return {run.name.detector: run.stages[-1] for run in runs}

    get_run_keys.results = results
    return get_run_keys


def store_record(results, key, settings):
    stage = StoredStage(results, key)
    with stage.record_attempt(None):
        stage.write_json(stage.record, {"settings": settings, "device": "cpu"})


def test_detectors_that_differ_only_in_fast_gpu_are_two_runs(plan_keys):
    keys = plan_keys(fast=FAST_YOLO, eager=TINY_YOLO)
    assert keys["fast"] != keys["eager"]
    assert keys == plan_keys(eager=TINY_YOLO, fast=FAST_YOLO)
    assert plan_keys(net=TINY_YOLO)["net"] == keys["eager"]
    assert plan_keys(net=FAST_YOLO)["net"] == keys["eager"]


@pytest.mark.parametrize("stored_name", ["eager", "fast"])
def test_a_stored_run_goes_to_the_detector_with_matching_settings(plan_keys, stored_name):
    detectors = {"eager": TINY_YOLO, "fast": FAST_YOLO}
    stored_key = plan_keys(net=detectors[stored_name])["net"]
    store_record(plan_keys.results, stored_key, detectors[stored_name])
    keys = plan_keys(**detectors)
    assert [name for name, key in keys.items() if key == stored_key] == [stored_name]

    (other_name,) = set(detectors) - {stored_name}
    store_record(plan_keys.results, keys[other_name], detectors[other_name])
    assert plan_keys(**detectors) == keys
    assert plan_keys(net=detectors[other_name])["net"] == keys[other_name]


def test_programs_that_differ_only_in_their_device_are_two_runs(plan_keys):
    program = {"type": "command", "run": "true {train} {images} {out}"}
    keys = plan_keys(on_cpu=program | {"device": "cpu"}, on_gpu=program | {"device": "cuda"})
    assert keys["on_cpu"] != keys["on_gpu"]


def test_detectors_that_differ_only_in_prediction_settings_share_a_run(plan_keys):
    assert len(set(plan_keys(loose=TINY_YOLO, strict=TINY_YOLO | {"iou": 0.3, "max_objects": 500}).values())) == 1


def test_a_contrast_across_versions_and_engines_names_both_as_confounds(planned, tiny_datasets, tmp_path):
    regimes = {"old": {"train": "first"}, "new": {"train": "second"}, "twin": {"train": "second"}}
    contrasts = [["new", "old"], ["twin", "new"]]
    datasets = {"held": make_dense(tiny_datasets["held"], 90)}
    results, plan = planned(TINY_YOLO, regimes, datasets, contrasts=contrasts)
    run_all_stages(plan, results)
    stage = StoredStage(results, plan.runs[0].stages[0])
    record = json.loads(stage.record.read_bytes())
    for name in ("training_version", "engine", "model"):
        del record[name]
    record["settings"]["fast_gpu"] = True
    with stage.record_attempt(None):
        stage.write_json(stage.record, record | {"device": "cuda"})
    assert not plan.find_pending_stages(results).unfinished

    design = open_study(tmp_path / "study.yaml").design
    dataset_store = DatasetStore(results.datasets)
    tables = Tables.from_results(results)
    tables.write_tables(audit_study(design, dataset_store, results, 1))
    tables.write_tables(score_runs(design, plan, dataset_store, results, results.runs))
    tables.write_tables(estimate_study(design, tables, dataset_store, results.runs))
    confounds = tables["confounds"].filter(pl.col("kind").is_in(["training_version", "engine", "detection_limit"]))
    assert confounds.select("regime", "kind").rows() == [
        ("new", "training_version"),
        ("new", "engine"),
        ("new", "detection_limit"),
        ("twin", "detection_limit"),
    ]
    summary = format_summary(ReportData(results, tables))
    assert re.search(r"\b2 \(synthtrial 0\.2\.0\).{0,10}old", summary)
    assert re.search(r"cuda_graph.{0,10}old", summary)
    assert "84 detections" in summary
