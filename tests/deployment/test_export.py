"""ONNX exports of a small trained model."""

import json
import re
import shutil
import subprocess
import venv
from importlib.metadata import distribution

import numpy as np
import polars as pl
import pytest
import torch
from builders import TINY_YOLO, read_dataset, run_command, run_study, write_study, write_yolo
from stored_runs import run_all_stages

from synthtrial.analyses.scores import score_runs
from synthtrial.core.results import Results
from synthtrial.core.tables import Tables, read_table, write_table
from synthtrial.datasets.store import DatasetStore
from synthtrial.deployment import detect
from synthtrial.deployment.diagnosis import diagnose_fp32
from synthtrial.deployment.export import RunModels, export_run, get_last_stage, validate_export
from synthtrial.deployment.quantization import quantize_model
from synthtrial.deployment.timing import time_exports
from synthtrial.design.model import RunName
from synthtrial.detectors.yolo import Ultralytics
from synthtrial.detectors.yolo.network import Yolo
from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
from synthtrial.evaluation.runs import read_run_detections
from synthtrial.report.blocks import Statement
from synthtrial.report.data import ReportData
from synthtrial.report.page import write_page
from synthtrial.report.sections import edge as edge_section
from synthtrial.run_store.plan import Plan, PlannedStage
from synthtrial.run_store.planning import plan_runs
from synthtrial.workflow.study_loading import open_study

RUN = RunName("yolo", "real", 0)
NO_AUGMENTATION = {"mosaic": 0, "hsv_h": 0, "hsv_s": 0, "hsv_v": 0, "scale": 0}
IMAGE_SIZE_WH = (80, 64)


def write_edge_study(directory, steps=120, **keys):
    return write_study(
        directory,
        datasets={"train": {"read": "train"}, "test": {"read": "test"}},
        detectors={"yolo": TINY_YOLO | NO_AUGMENTATION | {"steps": steps, "batch": 8}},
        regimes={"real": {"train": "train"}},
        test=["test"],
        **keys,
    )


def export_models(results, **edge):
    """Exports and times the run in `results` with the keys `edge`, and returns the rows of edge.parquet by format."""
    study_path = write_edge_study(results.directory.parent, edge={"regimes": ["real"], "threads": 1} | edge)
    design = open_study(study_path).design
    plan = Plan.load(results.plan)
    dataset_store = DatasetStore(results.datasets)
    models = RunModels(get_last_stage(RUN, plan), results, 1)
    no_leaks = pl.DataFrame(schema=["train_sha256", "eval_sha256"])
    with results.files.record_writes():
        checks = export_run(design, RUN, models, dataset_store, no_leaks, results.runs)
        write_table(time_exports(design, [checks], plan, dataset_store, results, 1), results.get_table_path("edge"))
    return read_table(results.get_table_path("edge")).rows_by_key("format", named=True, unique=True)


@pytest.fixture(scope="module")
def trained_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("edge")
    results = Results(directory / "results")
    design = open_study(write_edge_study(directory)).design
    for seed, name in enumerate(("train", "test")):
        read_dataset(write_yolo(directory / name, 32, seed), design.classes).save(results.datasets / name)
    dataset_store = DatasetStore(results.datasets)
    plan = plan_runs(design, dataset_store, results, {})
    plan.save(results.plan)
    run_all_stages(plan, results)
    Tables.from_results(results).write_tables(score_runs(design, plan, dataset_store, results, results.runs))
    return results


@pytest.fixture(scope="module")
def exports(trained_results):
    """The rows of edge.parquet by format. The tolerance is wide, because the test set is small."""
    return export_models(trained_results, tolerance=0.05)


def build_edge_blocks(results):
    return list(edge_section.build_blocks(ReportData(results, Tables.from_results(results))))


def list_statement_tags(results):
    return [block.tag for block in build_edge_blocks(results) if isinstance(block, Statement)]


def test_both_exports_score_as_the_pytorch_model_does(trained_results, exports):
    metrics = read_table(trained_results.get_table_path("metrics"))
    map50 = metrics.filter(IS_PRIMARY_METRIC, eval_set="test")["value"].item()
    assert map50 > 0.2
    assert exports["torch"]["map50"] == map50
    assert exports["fp32"]["map50"] == pytest.approx(map50, abs=1e-4)
    assert exports["int8"]["map50"] == pytest.approx(map50, abs=0.05)
    assert exports["int8"]["size_mb"] < 0.35 * exports["fp32"]["size_mb"]
    assert [row["valid"] for row in exports.values()] == [True] * 3
    assert sum(row["recommended"] for row in exports.values()) == 1


def test_the_report_recommends_one_export_and_lists_all(trained_results, exports):
    assert list_statement_tags(trained_results) == ["recommended"]
    data = ReportData(trained_results, Tables.from_results(trained_results))
    write_page("Edge", {"Edge export": [edge_section.build_blocks]}, data, trained_results.directory, 1)
    assert pl.read_csv(trained_results.directory / "tables" / "edge.csv")["format"].to_list() == list(exports)


def test_quantizing_everything_is_rejected_with_a_diagnosis(trained_results, exports, tmp_path):
    results = Results(shutil.copytree(trained_results.directory, tmp_path / "results"))
    modification_times = {path: path.stat().st_mtime_ns for path in results.directory.glob("store/*/edge/*/*.onnx")}
    rows = export_models(results, recipe="everything")
    expected = {"valid": False, "recommended": False, "bundle": None, "detections": 0}
    assert {column: rows["int8"][column] for column in expected} == expected
    assert re.search(r"class-score output \(output0\): .* 0 to 0 in INT8 at a scale of \d", rows["int8"]["diagnosis"])
    assert rows["fp32"]["recommended"]
    assert not list((results.directory / exports["int8"]["bundle"]).glob("*"))
    assert list_statement_tags(results) == ["recommended", "invalid"]

    # The first recipe's models are still cached.
    assert export_models(results, tolerance=0.05)["int8"]["map50"] == exports["int8"]["map50"]
    assert len(modification_times) == 2
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times

    results.discard_derived_results()
    assert not list(results.directory.glob("edge*"))
    assert not build_edge_blocks(results)


@pytest.mark.parametrize(
    ("output_factor", "map50_change", "is_two_sided", "expected_columns"),
    [
        (np.nan, 0, False, {"valid": False, "map50": None}),
        (0, 1, False, {"valid": False, "detections": 0}),
        (1, -0.021, False, {"valid": False}),
        (1, 0.021, True, {"valid": False}),
        (1, -0.019, True, {"valid": True}),
        (1, 0.021, False, {"valid": True}),
    ],
)
def test_an_export_is_invalid_if_not_finite_or_empty_or_beyond_the_tolerance(
    trained_results, exports, output_factor, map50_change, is_two_sided, expected_columns
):
    original = detect.Detector.open(trained_results.directory / exports["fp32"]["bundle"], 1)
    detector = detect.Detector(lambda tensor: original.network(tensor) * output_factor, original.settings)
    test_set = DatasetStore(trained_results.datasets)["test"]
    row = validate_export(detector, test_set, exports["fp32"]["map50"] - map50_change, 0.02, is_two_sided)
    assert {column: row.get(column) for column in expected_columns} == expected_columns
    assert (row["problem"] is None) == row["valid"]


@pytest.mark.parametrize(
    ("output_factors", "expected_outputs"),
    [(1, []), (np.c_[[1, 1, 1, 1, 0, 0]], ["class-score"]), (np.nan, ["box", "class-score"])],
)
def test_the_diagnosis_of_fp32_names_the_output_that_diverges(output_factors, expected_outputs):
    diagnosis = diagnose_fp32(np.copy, lambda tensor: tensor * output_factors, [np.full((1, 6, 3), 0.5)])
    assert re.findall(r"(\S+) output \(output0\): 0.5 to 0.5 in PyTorch", diagnosis) == expected_outputs


def create_isolated_environment(directory, package_names):
    """Creates a virtual environment that has only `package_names`, and returns the path of its interpreter."""
    venv.create(directory, symlinks=True)
    site_packages = next(directory.glob("lib/python*/site-packages"))
    for name in package_names:
        for entry in {path.parts[0] for path in distribution(name).files} - {".."}:
            (site_packages / entry).symlink_to(distribution(name).locate_file(entry))
    return directory / "bin" / "python"


def test_a_bundle_predicts_with_onnxruntime_numpy_and_opencv_alone(trained_results, exports, tmp_path):
    for model_format in ("fp32", "int8"):
        shutil.copytree(trained_results.directory / exports[model_format]["bundle"], tmp_path / model_format)
    python = create_isolated_environment(tmp_path / "venv", (tmp_path / "fp32/requirements.txt").read_text().split())
    for module in ("torch", "ultralytics", "synthtrial", "PIL"):
        assert subprocess.run([python, "-I", "-c", f"import {module}"], capture_output=True).returncode == 1

    def run_bundle(model_format, *arguments, status=0):
        return run_command(python, "-I", f"{model_format}/detect.py", *arguments, cwd=tmp_path, status=status)

    expected = read_run_detections(trained_results.runs, RUN, "test").sort("score").row(-1, named=True)
    images = DatasetStore(trained_results.datasets)["test"].images
    image_path = images.filter(image_id=expected["image_id"])["path"].item()
    actual = json.loads(run_bundle("fp32", "--confidence", 0.01, image_path))["detections"][0]
    center = np.array([expected["cx"], expected["cy"]]) * IMAGE_SIZE_WH
    half_size = np.array([expected["w"], expected["h"]]) * IMAGE_SIZE_WH / 2
    assert actual["class"] == expected["class"]
    assert actual["score"] == pytest.approx(expected["score"], abs=1e-3)
    assert actual["xyxy"] == pytest.approx(np.r_[center - half_size, center + half_size], abs=0.1)
    assert json.loads(run_bundle("int8", "--confidence", 0.01, image_path))["detections"]
    latency = json.loads(run_bundle("int8", "--time", "--threads", 1, image_path))
    assert sum(latency[f"{stage}_share"] for stage in detect.STAGES) == pytest.approx(1)
    assert run_bundle("int8", "int8/detector.json", status=2).startswith("int8/detector.json: ")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "end2end"),
    [("yolo11n.yaml", False), ("yolo26n.yaml", False), ("yolo26n.yaml", True), ("yolov10n.yaml", True)],
)
def test_exports_of_other_architectures_match_pytorch(tmp_path, model, end2end):
    torch.manual_seed(0)
    settings = Ultralytics(**TINY_YOLO | {"model": model}).resolved(2)
    classes = ["a", "b"]
    network = Yolo.initial(settings, classes, None)
    images = np.random.default_rng(0).integers(0, 256, (8, 64, 64, 3), np.uint8)
    network.model.model[-1].end2end = end2end
    # Without batch statistics and a neutral bias, an untrained model gives the same low score everywhere.
    for module in network.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
        elif isinstance(module, torch.nn.Conv2d) and module.out_channels == 2:
            module.bias.data.zero_()
    network.model.train()(torch.tensor(images).permute(0, 3, 1, 2) / 255)
    weights_path = tmp_path / "weights.pt"
    torch.save(network.checkpoint(), weights_path)
    stage = PlannedStage(key="0", label="", settings=settings, classes=classes, seed=0, start=weights_path)
    models = RunModels(stage, Results(tmp_path), 1)

    detector = detect.Detector(detect.load_onnx_network(models.fp32_path, 1), models.build_settings(settings))
    reference = Yolo.load(settings, classes, weights_path)
    assert (detector.settings["iou"] is None) == reference.model.end2end
    with torch.no_grad():
        expected = reference.predict([images[0]])[0]
    actual = detector.predict(images[0], 0.001)
    np.testing.assert_allclose(actual[:5], np.c_[expected[:5, :4].clip(0, 1), expected[:5, 4:]], atol=2e-3)
    assert len(actual) == len(expected)
    inputs = [detect.preprocess_image(image, detector.settings)[0] for image in images]
    quantize_model(models.fp32_path, tmp_path / "int8.onnx", inputs, "float_head", 1)
    int8_scores = detect.load_onnx_network(tmp_path / "int8.onnx", 1)(inputs[0])[0, 4:]
    assert int8_scores.mean() == pytest.approx(detector.network(inputs[0])[0, 4:].mean(), abs=0.05)


@pytest.mark.slow
def test_the_workflow_deletes_the_exports_when_the_study_drops_edge(tmp_path):
    for seed, name in enumerate(("train", "test")):
        write_yolo(tmp_path / name, 8, seed)
    results_directory = tmp_path / "results" / "trial"
    write_edge_study(tmp_path, steps=2, edge={"regimes": ["real"], "threads": 1})
    assert re.search(r"localrule time_exports:.*?threads: 2\n", run_study(tmp_path, "--cores", 2), re.DOTALL)
    assert "Edge export" in (results_directory / "report.html").read_text()
    assert "Nothing to be done" in run_study(tmp_path, "edge")

    write_edge_study(tmp_path, steps=2)
    run_study(tmp_path)
    assert not list(results_directory.glob("edge*"))
    assert "Edge export" not in (results_directory / "report.html").read_text()
    assert "edge: {regimes" in run_study(tmp_path, "edge", status=2)
