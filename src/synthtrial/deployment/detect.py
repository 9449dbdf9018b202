"""Run or time a detector that synthtrial exported. Needs only onnxruntime, NumPy and OpenCV.

    python detect.py image.jpg ...           one line of JSON for each image, with bounding boxes in pixels
    python detect.py --time image.jpg ...    the latency on this machine

or in Python:

    detector = Detector.open("path/to/bundle")
    rows = detector.predict(load_image("image.jpg", detector.settings.get("conversion")))

This file is copied into each bundle, and is also the code by which the study scored and timed the model.
It therefore imports nothing from synthtrial. License: AGPL-3.0-only.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import platform
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when onnxruntime is imported.

import cv2
import numpy as np
import onnxruntime

MODEL_FILE_NAME = "model.onnx"
SETTINGS_FILE_NAME = "detector.json"
STAGES = ("load", "preprocess", "inference", "nms")
WARM_UP_RUNS = 10
TIMED_RUNS = 100
MIN_NMS_CANDIDATES = 30_000
NMS_CANDIDATES_PER_DETECTION = 100
Network = Callable[[np.ndarray], np.ndarray]  # (1, 3, imgsz, imgsz) -> (1, 4 + classes, positions)


def load_image(path: str | Path, conversion: dict[str, Any] | None = None) -> np.ndarray:
    """Returns the image at `path` as 8-bit RGB, with its EXIF orientation applied.

    `conversion` is the key of that name in detector.json, if it has one.
    """
    encoded = np.fromfile(path, np.uint8)
    flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH if conversion else cv2.IMREAD_COLOR
    image = cv2.imdecode(encoded, flags) if encoded.size else None
    if image is None:
        raise OSError(f"{path}: OpenCV cannot read it as an image. Convert it to JPEG or PNG.")
    if conversion:
        image = _convert_to_8_bits(image, path, conversion["pixel_range"])
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB if image.ndim == 3 else cv2.COLOR_GRAY2RGB)


def _convert_to_8_bits(image: np.ndarray, path: str | Path, pixel_range: Sequence[float] | None) -> np.ndarray:
    is_tiff = Path(path).suffix.lower() in (".tif", ".tiff")
    if pixel_range is None and (is_tiff or image.dtype != np.uint8):
        raise OSError(
            f"{path}: the study combined bands or ranges in a way that this script does not repeat. Convert the image "
            "to an 8-bit PNG by the rule in the study's audit."
        )
    if pixel_range is None or image.dtype == np.uint8:
        return image
    low, high = pixel_range
    scaled = (image.astype(np.float64).clip(low, high) - low) * (255 / (high - low))
    return np.rint(np.nan_to_num(scaled)).astype(np.uint8)


def preprocess_image(image: np.ndarray, settings: dict[str, Any]) -> tuple[np.ndarray, tuple[int, int, int, int]]:
    """Letterboxes the RGB `image` as `settings`, the content of detector.json, specifies.

    Returns:
        The network's input tensor, and the left, top, width and height of the image within it.
    """
    input_size = settings["imgsz"]
    scale = input_size / max(image.shape[:2])
    height, width = (min(math.ceil(length * scale), input_size) for length in image.shape[:2])
    left = (input_size - width) // 2
    top = (input_size - height) // 2
    input_tensor = np.full((1, 3, input_size, input_size), settings["padding"], np.float32)
    resized = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    input_tensor[0, :, top : top + height, left : left + width] = resized.transpose(2, 0, 1)
    input_tensor /= 255
    return input_tensor, (left, top, width, height)


def postprocess_output(
    output: np.ndarray, image_xywh: tuple[int, int, int, int], settings: dict[str, Any], confidence: float
) -> np.ndarray:
    """Converts the network's output to detections, with non-maximum suppression (NMS).

    Args:
        output: The network's output.
        image_xywh: The image's region in the input tensor, from `preprocess_image`.
        settings: The content of detector.json.
        confidence: The score that a detection must exceed.

    Returns:
        Rows as `Detector.predict` returns them.

    Raises:
        FloatingPointError: If `output` has a value that is not finite.
    """
    if not np.isfinite(output).all():
        raise FloatingPointError("The model gives values that are not finite.")
    cxcywh = output[0, :4].T
    scores = output[0, 4:].T
    if settings["multi_label"]:
        positions, classes = np.nonzero(scores > confidence)
    else:
        positions = np.flatnonzero(scores.max(axis=1) > confidence)
        classes = scores[positions].argmax(axis=1)
    centers = cxcywh[positions, :2].astype(np.float64)
    half_sizes = cxcywh[positions, 2:] / 2
    rows = np.column_stack([centers - half_sizes, centers + half_sizes, scores[positions, classes], classes])
    max_detections = settings["most_detections"]
    max_candidates = max(MIN_NMS_CANDIDATES, NMS_CANDIDATES_PER_DETECTION * max_detections)
    rows = rows[np.argsort(-rows[:, 4], kind="stable")[:max_candidates]]
    if settings["iou"] is None:
        # A model that was trained to need no NMS gives no more detections than it has positions.
        rows = rows[: min(max_detections, len(scores))]
    else:
        rows = _apply_nms(rows, settings["iou"], max_detections)
    left, top, width, height = image_xywh
    rows[:, :4] = ((rows[:, :4] - (left, top, left, top)) / (width, height, width, height)).clip(0, 1)
    return rows[(rows[:, 2:4] > rows[:, :2]).all(axis=1)]  # The other boxes lay entirely in the padding.


def _apply_nms(rows: np.ndarray, iou_threshold: float, max_detections: int) -> np.ndarray:
    """Returns those of `rows`, sorted by descending score, that no better row of their class suppresses."""
    x1, y1, x2, y2, _, classes = rows.T.copy()
    areas = (x2 - x1) * (y2 - y1)
    remaining = np.arange(len(rows))
    retained: list[int] = []
    while remaining.size and len(retained) < max_detections:
        best = remaining[0]
        remaining = remaining[1:]
        retained.append(best)
        widths = np.maximum(np.minimum(x2[remaining], x2[best]) - np.maximum(x1[remaining], x1[best]), 0)
        heights = np.maximum(np.minimum(y2[remaining], y2[best]) - np.maximum(y1[remaining], y1[best]), 0)
        intersections = widths * heights
        unions = areas[remaining] + areas[best] - intersections
        remaining = remaining[(classes[remaining] != classes[best]) | (intersections <= iou_threshold * unions)]
    return rows[retained]


def open_session(model: str | bytes, threads: int, optimize: bool = True) -> onnxruntime.InferenceSession:
    """Returns a CPU session for `model`, a path or its bytes, on `threads` threads. `optimize` allows graph fusion."""
    options = onnxruntime.SessionOptions()
    # Without a count the runtime pins a thread to every core of the machine, which fails in a cluster's job.
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def load_onnx_network(model_path: Path, threads: int) -> Network:
    """Returns a function that runs the ONNX model at `model_path` on `threads` threads."""
    session = open_session(str(model_path), threads)
    return lambda input_tensor: session.run(None, {"images": input_tensor})[0]


class Detector:
    """An object detector: a `network`, with the `settings` of detector.json for its pre- and postprocessing."""

    def __init__(self, network: Network, settings: dict[str, Any]) -> None:
        self.network = network
        self.settings = settings

    @classmethod
    def open(cls, directory: str | Path, threads: int = 4) -> Detector:
        """Returns the detector of the bundle in `directory`, which runs on `threads` threads."""
        settings = json.loads(Path(directory, SETTINGS_FILE_NAME).read_bytes())
        return cls(load_onnx_network(Path(directory, MODEL_FILE_NAME), threads), settings)

    def predict(self, image: np.ndarray, confidence: float | None = None) -> np.ndarray:
        """Detects the objects in the RGB `image` that score above `confidence`, by default that of detector.json.

        Returns:
            Rows of x1, y1, x2, y2 as fractions of the image, the score, and the index in `settings["classes"]`.
        """
        input_tensor, image_xywh = preprocess_image(image, self.settings)
        threshold = self.settings["confidence"] if confidence is None else confidence
        return postprocess_output(self.network(input_tensor), image_xywh, self.settings, threshold)

    def measure_latency(self, paths: Sequence[str]) -> dict[str, float]:
        """Times the steps from file to detections, one image at a time, cycling through the image files `paths`.

        Returns:
            The median and the 95th percentile in milliseconds, and each stage's median and fraction of the total.
        """
        timestamps = []
        for index in range(WARM_UP_RUNS + TIMED_RUNS):
            start_time = time.perf_counter()
            image = load_image(paths[index % len(paths)], self.settings.get("conversion"))
            load_end_time = time.perf_counter()
            input_tensor, image_xywh = preprocess_image(image, self.settings)
            preprocess_end_time = time.perf_counter()
            output = self.network(input_tensor)
            inference_end_time = time.perf_counter()
            postprocess_output(output, image_xywh, self.settings, self.settings["confidence"])
            timestamps.append((start_time, load_end_time, preprocess_end_time, inference_end_time, time.perf_counter()))
        durations_ms = np.diff(timestamps[WARM_UP_RUNS:]) * 1000
        median, p95 = np.percentile(durations_ms.sum(axis=1), [50, 95]).tolist()
        latency = {"latency_ms": median, "p95_ms": p95}
        for stage, stage_durations_ms in zip(STAGES, durations_ms.T, strict=True):
            latency[f"{stage}_ms"] = float(np.median(stage_durations_ms))
            latency[f"{stage}_share"] = float(stage_durations_ms.sum() / durations_ms.sum())
        return latency


def get_usable_thread_count(requested_count: int) -> int:
    """Returns `requested_count`, or the number of cores that this process may use if that is smaller."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(requested_count, core_count)


def describe_machine(threads: int) -> dict[str, Any]:
    """Returns the CPU's name, `threads` and the runtime's version, to record with a timing."""
    cpu_info_path = Path("/proc/cpuinfo")
    cpu_info = cpu_info_path.read_text() if cpu_info_path.exists() else ""
    match = re.search(r"^(?:model name|Model)\s*: (.*)", cpu_info, re.MULTILINE)
    return {
        "cpu": match[1] if match else platform.processor() or platform.machine(),
        "threads": threads,
        "runtime": f"onnxruntime {onnxruntime.__version__}",
    }


def _predict_file(detector: Detector, path: str) -> dict[str, Any]:
    image = load_image(path, detector.settings.get("conversion"))
    height, width = image.shape[:2]
    detections = [
        {
            "class": detector.settings["classes"][int(row[5])],
            "score": round(float(row[4]), 4),
            "xyxy": (row[:4] * [width, height, width, height]).round(1).tolist(),
        }
        for row in detector.predict(image)
    ]
    return {"image": path, "detections": detections}


def main() -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser(description="Run or time the detector in this directory.")
    parser.add_argument("images", nargs="+", metavar="IMAGE")
    parser.add_argument("--time", action="store_true", help=f"time {TIMED_RUNS} runs after {WARM_UP_RUNS} warm-ups")
    parser.add_argument("--threads", type=int, default=4, help="default: 4, or as many as there are cores")
    parser.add_argument(
        "--confidence", type=float, help=f"the lowest score to report (default: as in {SETTINGS_FILE_NAME})"
    )
    arguments = parser.parse_args()
    if arguments.threads < 1 or not 0 <= (arguments.confidence or 0) <= 1:
        parser.error("--threads must be 1 or more, and --confidence between 0 and 1")
    threads = get_usable_thread_count(arguments.threads)
    cv2.setNumThreads(1)  # Its threads would still be spinning when the network needs the cores.
    try:
        detector = Detector.open(Path(__file__).parent, threads)
        if arguments.confidence is not None:
            detector.settings["confidence"] = arguments.confidence
        if arguments.time:
            print(json.dumps(detector.measure_latency(arguments.images) | describe_machine(threads), indent=1))
        else:
            for path in arguments.images:
                print(json.dumps(_predict_file(detector, path)))
    except OSError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
