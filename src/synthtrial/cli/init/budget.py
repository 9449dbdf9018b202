"""The choice of a detector, an image size and a training budget for this machine, and an estimate of their time."""

import math
import re
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

from synthtrial.datasets.content import list_training_images
from synthtrial.datasets.dataset import Dataset
from synthtrial.detectors import DETECTOR_TYPES
from synthtrial.evaluation.training_sample import MAX_SAMPLE_IMAGE_COUNT
from synthtrial.training.gpus import (
    find_incompatibility,
    get_min_gpu_memory_mb,
    get_torch_cuda_version,
    list_visible_gpus,
    query_gpus,
)
from synthtrial.workflow import count_usable_cores
from synthtrial.workflow.resources import estimate_runs_per_gpu

CPU_DETECTOR = {"type": "faster_rcnn", "backbone": "resnet18", "weights": "imagenet", "batch": 4, "steps": 200}
GPU_DETECTOR = {"type": "ultralytics", "model": "yolov8n.pt", "batch": 16, "steps": 1000}
CPU_IMAGE_SIZE_RANGE = (160, 640)
GPU_IMAGE_SIZE_RANGE = (640, 1280)
MIN_OBJECT_PIXELS = 24  # The side length that 75% of the objects should reach.
# The numbers of warm-up steps and of timed steps.
CPU_BENCHMARK_STEP_COUNTS = (2, 6)
GPU_BENCHMARK_STEP_COUNTS = (10, 48)
CONTENTION_FACTOR = 1.1  # A run is this much slower beside others.
PREDICTION_COST_RATIO = 0.45  # The time to predict on an image, relative to the time to train on it.
RUN_OVERHEAD_SECONDS = 2
STUDY_OVERHEAD_SECONDS = 25
AUDIT_SECONDS_PER_IMAGE = 0.12


@dataclass(frozen=True)
class TrainingBudget:
    """The detector of a new study, and how fast this machine trains it.

    Attributes:
        detector: The detector's keys in the study file.
        on_gpu: Whether the study is sized for a GPU.
        runs_per_gpu: The number of runs that share one GPU.
        parallel_run_count: The machine's throughput, relative to that of a single run.
        step_seconds: The measured time of a training step, or None for a GPU study on a machine without a GPU.
        message: A line that tells the user what was chosen.
    """

    detector: dict[str, Any]
    on_gpu: bool
    runs_per_gpu: int
    parallel_run_count: float
    step_seconds: float | None
    message: str

    @property
    def seeds(self) -> list[int]:
        return list(range(5 if self.on_gpu else 3))

    def estimate_seconds(
        self, run_count: int, seed_count: int, synthetic_image_count: int, real_image_count: int, fold_count: int
    ) -> float | None:
        """Returns the wall time of a study with these counts, or None if `step_seconds` is unknown."""
        if self.step_seconds is None:
            return None
        # Each run also predicts on a sample of its own training images.
        real_sample_size = min(real_image_count, MAX_SAMPLE_IMAGE_COUNT)
        synthetic_sample_size = min(synthetic_image_count, MAX_SAMPLE_IMAGE_COUNT)
        predicted_image_count = run_count * real_sample_size + seed_count * (fold_count + 1) * synthetic_sample_size
        prediction_step_count = PREDICTION_COST_RATIO * predicted_image_count / self.detector["batch"]
        step_count = run_count * self.detector["steps"] + prediction_step_count
        serial_seconds = step_count * self.step_seconds * CONTENTION_FACTOR + run_count * RUN_OVERHEAD_SECONDS
        if self.on_gpu:
            wall_time_ratio = 1 / self.parallel_run_count
        else:
            wall_time_ratio = math.ceil(run_count / self.parallel_run_count) / run_count
        audited_image_count = synthetic_image_count + fold_count * real_image_count
        audit_seconds = AUDIT_SECONDS_PER_IMAGE * audited_image_count / count_usable_cores()
        return serial_seconds * wall_time_ratio + audit_seconds + STUDY_OVERHEAD_SECONDS


def choose_budget(real: Dataset, force_gpu: bool) -> TrainingBudget:
    """Chooses a detector for this machine, and times a few of its training steps.

    Args:
        real: The real dataset, whose objects determine the image size.
        force_gpu: Whether to size the study for a GPU even if this machine has none.
    """
    has_incompatible_gpu = find_incompatibility(query_gpus(), get_torch_cuda_version())
    gpu_count = 0 if has_incompatible_gpu else len(list_visible_gpus())
    on_gpu = force_gpu or gpu_count > 0
    image_size, object_size = _choose_image_size(real, on_gpu)
    size_message = f"The input size is {image_size} px, at which the median object is {object_size:.0f} px."
    if on_gpu:
        return _choose_gpu_budget(real, image_size, gpu_count, size_message)
    return _choose_cpu_budget(real, image_size, size_message)


def _choose_cpu_budget(real: Dataset, image_size: int, size_message: str) -> TrainingBudget:
    detector = CPU_DETECTOR | {"imgsz": image_size}
    precisions = ["fp32"]
    # Without these instructions bf16 is emulated, and slower.
    if re.search(r"\b(avx512|amx)_bf16\b", Path("/proc/cpuinfo").read_text()):
        precisions.append("bf16")
    step_seconds = {name: _measure_step_seconds(detector | {"precision": name}, real, False) for name in precisions}
    precision = min(precisions, key=step_seconds.__getitem__)
    detector["precision"] = precision
    if list_visible_gpus():
        detector["device"] = "cpu"
    return TrainingBudget(
        detector=detector,
        on_gpu=False,
        runs_per_gpu=1,
        parallel_run_count=count_usable_cores(),
        step_seconds=step_seconds[precision],
        message=f"{size_message} With no usable GPU, the detector is a light Faster R-CNN, in {precision}.",
    )


def _choose_gpu_budget(real: Dataset, image_size: int, gpu_count: int, size_message: str) -> TrainingBudget:
    detector = GPU_DETECTOR | {"imgsz": image_size}
    runs_per_gpu = 1
    step_seconds = None
    if gpu_count:
        runs_per_gpu = estimate_runs_per_gpu(get_min_gpu_memory_mb(), image_size, count_usable_cores() // gpu_count)
        step_seconds = _measure_step_seconds(detector, real, True)
    sharing_text = f", which {runs_per_gpu} runs share" if runs_per_gpu > 1 else ""
    return TrainingBudget(
        detector=detector | {"precision": "auto"},
        on_gpu=True,
        runs_per_gpu=runs_per_gpu,
        # Four runs on one GPU were measured to have twice the throughput of one.
        parallel_run_count=max(gpu_count, 1) * math.sqrt(runs_per_gpu),
        step_seconds=step_seconds,
        message=f"{size_message} The detector is YOLOv8n on a GPU{sharing_text}.",
    )


def _choose_image_size(real: Dataset, on_gpu: bool) -> tuple[int, float]:
    """Returns the input size, which is limited by that of the real images, and the median object's side at it."""
    boxes = real.objects.join(real.images["image_id", "width", "height"], on="image_id")
    longer_side = pl.max_horizontal("width", "height")
    pixel_area = pl.col("w") * pl.col("width") * pl.col("h") * pl.col("height")
    relative_sizes = boxes.select(pixel_area.sqrt() / longer_side).to_numpy()
    size_range = GPU_IMAGE_SIZE_RANGE if on_gpu else CPU_IMAGE_SIZE_RANGE
    target_size = np.clip(MIN_OBJECT_PIXELS / np.quantile(relative_sizes, 0.25), *size_range)
    native_size = real.images.select(longer_side.median()).item()
    image_size = max(math.ceil(min(target_size, native_size) / 32) * 32, 64)
    return image_size, float(np.median(relative_sizes)) * image_size


def _measure_step_seconds(detector: dict[str, Any], real: Dataset, on_gpu: bool) -> float:
    """Returns the time of one training step. It starts from random weights, so that nothing is downloaded."""
    import torch

    from synthtrial.detectors.faster_rcnn.models import build_model
    from synthtrial.detectors.faster_rcnn.network import DEFAULT_NORM_EPS
    from synthtrial.training.hardware import configure_hardware
    from synthtrial.training.image_cache import ImageCache
    from synthtrial.training.loop import Training

    classes = sorted(real.objects["class"].unique())
    untrained_keys = {"model": "yolov8n.yaml"} if on_gpu else {"lr0": 1e-9}
    settings = DETECTOR_TYPES[detector["type"]].model_validate(detector | untrained_keys).resolved(len(classes))
    hardware = configure_hardware(settings, on_gpu, min(count_usable_cores(), 8) if on_gpu else 1)
    network_class = resolve_name(settings.network)
    torch.manual_seed(0)
    if on_gpu:
        network = network_class.initial(settings, classes, None)
    else:
        # This freezes the same layers as pretrained weights would.
        network = network_class(settings, classes, build_model(settings, len(classes), DEFAULT_NORM_EPS))
    images = list_training_images(real.with_images(real.images.sort("sha256").head(16)), classes)
    with TemporaryDirectory() as directory, closing(ImageCache(images, settings.imgsz, 1)) as image_cache:
        for step_count in GPU_BENCHMARK_STEP_COUNTS if on_gpu else CPU_BENCHMARK_STEP_COUNTS:
            network.settings = settings.model_copy(update={"steps": step_count})
            progress = Training(network, image_cache, 0, hardware, Path(directory, "state")).run()
    return progress.seconds / progress.steps
