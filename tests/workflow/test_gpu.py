"""The code paths that run on CUDA. `make gpu-check` runs these tests."""

import json
import sys

import pytest
import torch
from builders import ROOT, TINY_YOLO, read_result, run_command, run_study, write_tiny_study, write_yolo
from detectors.test_transformers import CONFIGS, build_transformer_detector
from stored_runs import run_all_stages
from training.helpers import read_record

from synthtrial.detectors.yolo import Ultralytics
from synthtrial.run_store.stages import StoredStage
from synthtrial.training.hardware import configure_hardware

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

MODELS = {
    "yolov8": {"type": "ultralytics", "model": "yolov8n.yaml"},
    "yolov8-fast": {"type": "ultralytics", "model": "yolov8n.yaml", "fast_gpu": True},
    "yolo11-sgd": {"type": "ultralytics", "model": "yolo11n.yaml", "optimizer": "SGD"},
    "yolo26-musgd": {"type": "ultralytics", "model": "yolo26n.yaml", "optimizer": "MuSGD"},
    "rcnn18": {"type": "faster_rcnn", "backbone": "resnet18", "weights": "random"},
    "rcnn50": {"type": "faster_rcnn", "backbone": "resnet50", "weights": "random"},
}
# The body of a Slurm job with two runs. Its arguments are the index of the batch at which all its processes get
# SIGTERM, as at a timeout, and its thread count. It appends the index of each trained batch to `batches.txt`.
SHARED_JOB = """
import logging, multiprocessing, os, signal, sys
from pathlib import Path
from types import SimpleNamespace
from synthtrial.core.progress import log
from synthtrial.core.results import Results
from synthtrial.datasets.store import DatasetStore
from synthtrial.run_store.plan import Plan
from synthtrial.training.loop import Training
from synthtrial.workflow.training import run_stages

signal_batch_index, thread_count = map(int, sys.argv[1:])
train_batch = Training._learn
barrier = multiprocessing.Barrier(2)

def train_batch_with_signal(training, batch):
    if training.progress.batches == signal_batch_index:
        barrier.wait(60)
        os.killpg(0, signal.SIGTERM)
    with open("batches.txt", "a") as stream:
        print(training.progress.batches, file=stream)
    train_batch(training, batch)

os.setpgid(0, 0)
Training._learn = train_batch_with_signal
log.handlers = [logging.StreamHandler(), logging.NullHandler()]  # A job logs to stderr and to a file.
results = Results(Path("results/trial").absolute())
inputs = SimpleNamespace(paths={"plan": results.plan})
job = SimpleNamespace(inputs=inputs, results=results, dataset_store=DatasetStore(results.datasets))
run_stages(list(Plan.load(results.plan).stages), job, True, thread_count, Path("log.txt"))
"""


def build_gpu_detector(directory, model, **keys):
    settings = MODELS.get(model) or build_transformer_detector(directory, model)
    return settings | {"imgsz": 128, "batch": 4, "device": "cuda"} | keys


def read_record_field(results, field):
    return [read_record(stage)[field] for stage in StoredStage.list_all(results)]


def check_shared_job_resumes(planned, directory, detector, thread_count):
    """Stops a job with two seeds of `detector` halfway and resumes it. Returns its results."""
    results, plan = planned(detector, seeds=[0, 1], results_name="results/trial")
    plan.save(results.plan)
    step_count = detector["steps"]

    def run_job(signal_batch_index, status):
        run_command(sys.executable, "-c", SHARED_JOB, signal_batch_index, thread_count, cwd=directory, status=status)
        batch_indices = sorted(map(int, (directory / "batches.txt").read_text().split()))
        (directory / "batches.txt").unlink()
        return batch_indices

    assert run_job(step_count // 2 - 1, status=1) == sorted(2 * list(range(step_count // 2)))
    assert run_job(-1, status=0) == sorted(2 * list(range(step_count // 2, step_count)))
    assert read_record_field(results, "device") == [detector["device"]] * 2
    assert read_record_field(results, "steps") == [step_count] * 2
    return results


def test_runs_that_share_a_cpu_job_are_stopped_and_resume(planned, tmp_path):
    """It also keeps `SHARED_JOB` working on machines without a GPU."""
    check_shared_job_resumes(planned, tmp_path, TINY_YOLO | {"steps": 4}, thread_count=2)


@needs_gpu
@pytest.mark.parametrize("model", ["yolov8", "yolov8-fast", "rcnn18", "rt_detr"])
def test_runs_that_share_a_gpu_job_are_stopped_and_resume(planned, tmp_path, model):
    detector = build_gpu_detector(tmp_path, model, steps=60)
    results = check_shared_job_resumes(planned, tmp_path, detector, thread_count=6)
    if model.startswith("yolov8"):  # The other models have nondeterministic kernels.
        uninterrupted, plan = planned(detector, seeds=[0, 1], results_name="uninterrupted")
        run_all_stages(plan, uninterrupted, True)
        expected_hashes = set(read_record_field(uninterrupted, "weights_sha256"))
        assert set(read_record_field(results, "weights_sha256")) == expected_hashes


@needs_gpu
def test_both_detectors_learn_in_all_precisions_on_a_shared_gpu(tmp_path):
    write_yolo(tmp_path / "first", 32, 0)
    common_settings = {"imgsz": 128, "batch": 8, "steps": 400, "checkpoint": "best"}
    models = {
        "yolo": MODELS["yolov8"] | {"mosaic": 0},
        "fast": MODELS["yolov8-fast"] | {"mosaic": 0},
        "rcnn": MODELS["rcnn18"],
    }
    resolved_precisions = {
        "auto": "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16",
        "fp16": "fp16",
        "fp32": "fp32",
    }
    detectors = {}
    for name, settings in models.items():
        for precision in resolved_precisions:
            detectors[f"{name}-{precision}"] = settings | common_settings | {"precision": precision}
    write_tiny_study(
        tmp_path, detectors=detectors, regimes={"one": {"train": "first"}}, validation="second", runs_per_gpu=3
    )
    run_study(tmp_path)
    runs = read_result(tmp_path, "runs")
    assert runs["device"].to_list() == ["cuda"] * 9
    assert runs["precision"].to_list() == list(resolved_precisions.values()) * 3
    assert runs["key"].n_unique() == 9
    records = [record for (record,) in map(json.loads, runs["records"])]
    assert [record["engine"] for record in records] == ["eager"] * 3 + ["cuda_graph"] * 3 + ["eager"] * 3
    assert [record["steps"] for record in records] == [400] * 9
    training_scores = read_result(tmp_path, "metrics").filter(eval_set="own", metric="map50", **{"class": "all"})
    assert training_scores["value"].min() > 0.5


@needs_gpu
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("model", [*MODELS, *CONFIGS])
def test_every_model_is_trained_and_then_fine_tuned(planned, tmp_path, model, precision):
    stages = [{"train": "second"}, {"train": "first", "freeze": "backbone"}]
    detector = build_gpu_detector(tmp_path, model, steps=12, precision=precision)
    results, plan = planned(detector, {"one": {"stages": stages}})
    run_all_stages(plan, results, True)
    assert read_record_field(results, "precision") == [precision] * 2
    assert read_record_field(results, "steps") == [12] * 2


@needs_gpu
def test_fp32_is_not_tf32():
    configure_hardware(Ultralytics(type="ultralytics", precision="fp32"), True, 1)
    images = torch.randn(4, 64, 32, 32, dtype=torch.float64)
    kernels = torch.randn(64, 64, 3, 3, dtype=torch.float64)
    output = torch.conv2d(images.float().cuda(), kernels.float().cuda()).cpu()
    assert (output - torch.conv2d(images, kernels)).abs().max() < 2e-3  # The error of TF32 is about 0.03.


@needs_gpu
def test_the_doctor_names_the_gpu(tmp_path):
    assert torch.cuda.get_device_name() in run_command("synthtrial", "doctor", cwd=tmp_path)


@needs_gpu
def test_a_run_is_exported_in_a_study_with_a_command_detector(tmp_path):
    command = [sys.executable, ROOT / "config/own-program/train.py", "{train}", "{images}", "{out}", "--steps", 20]
    detectors = {"net": build_gpu_detector(tmp_path, "yolov8", steps=20), "own": {"type": "command", "run": command}}
    write_tiny_study(tmp_path, detectors=detectors, regimes={"one": {"train": "first"}}, edge={"regimes": ["one"]})
    run_study(tmp_path, "metrics", "edge")
    assert set(read_result(tmp_path, "runs")["device"]) == {"cuda"}
    assert read_result(tmp_path, "edge").height == 3
