"""Export of one run, and validation of each export by its mAP50 on the primary test set."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import onnx
import polars as pl
from google.protobuf.message import DecodeError

from synthtrial.core.boxes import to_cxcywh
from synthtrial.core.errors import UserError
from synthtrial.core.files import (
    atomic_write,
    compute_short_digest,
    copy_file,
    hash_file,
    require_unchanged,
    try_read_json,
    write_text,
)
from synthtrial.core.geometry import PADDING_GRAY
from synthtrial.core.progress import log, track_progress
from synthtrial.core.results import Results
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.store import DatasetStore
from synthtrial.deployment import detect
from synthtrial.deployment.calibration import select_calibration_images
from synthtrial.deployment.diagnosis import diagnose_fp32, diagnose_int8
from synthtrial.deployment.quantization import quantize_model
from synthtrial.design.model import Design, RunName
from synthtrial.evaluation.detections import (
    CONFIDENCE_FLOOR,
    DETECTIONS_SCHEMA,
    OPERATING_CONFIDENCE,
    limit_for_evaluation,
)
from synthtrial.evaluation.limits import get_max_detections
from synthtrial.evaluation.metrics import score_detections
from synthtrial.evaluation.runs import RUN_COLUMNS, read_run_detections
from synthtrial.run_store.plan import Plan, PlannedStage
from synthtrial.run_store.stages import StoredStage
from synthtrial.study.model import ALL_CLASSES

if TYPE_CHECKING:
    from synthtrial.deployment.conversion import ExportableModel

EXPORT_RECIPE = 1  # Increment it when a fix changes the exported graph, so that stored exports are rebuilt.
FP32_TOLERANCE = 0.002  # FP32 computes what PyTorch does, so any larger difference is an error, even a gain.
DIAGNOSIS_IMAGE_COUNT = 8
EXPORT_FORMATS = ("fp32", "int8")
METRICS = ("map50", "map50_95", "precision", "recall")
CHECKS_SCHEMA = pl.Schema(
    RUN_COLUMNS
    | {"format": pl.String, "size_mb": pl.Float64}
    | dict.fromkeys([*METRICS, "map50_change", "tolerance"], pl.Float64)
    | {"detections": pl.Int64, "valid": pl.Boolean, "calibration_images": pl.Int64}
    | dict.fromkeys(["problem", "diagnosis", "eval_set", "recipe", "calibration", "bundle"], pl.String)
    | dict.fromkeys(["model", "settings"], pl.String)  # for timing: the file in the store, and detector.json
)


def get_last_stage(run: RunName, plan: Plan) -> PlannedStage:
    """Returns the last stage of `run` in `plan`, with that run's `max_objects`: other detectors may share the stage."""
    planned_run = next(candidate for candidate in plan.runs if candidate.name == run)
    stage = plan.stages[planned_run.stages[-1]]
    settings = stage.settings.model_copy(update={"max_objects": planned_run.max_objects})
    return stage.model_copy(update={"settings": settings})


def _iter_verified_paths(images: pl.DataFrame) -> Iterator[str]:
    return map(require_unchanged, images["path"], images["sha256"])


def _is_complete_model(path: Path) -> bool:
    try:
        return bool(onnx.load(path).opset_import)  # This field comes last in the file.
    except (FileNotFoundError, DecodeError):
        return False


@dataclass
class RunModels:
    """A run's model files. The ONNX files are built on demand, and cached with `stage` under a hash of their inputs."""

    stage: PlannedStage
    results: Results
    threads: int

    @property
    def imgsz(self) -> int:
        return self.stage.settings.model_dump()["imgsz"]

    @cached_property
    def weights_path(self) -> Path:
        stored_stage = StoredStage(self.results, self.stage.key)
        path = stored_stage.weights if self.stage.train else self.stage.start
        if not path or not path.exists():
            raise UserError(
                f"edge: the weights of {self.stage.label} ({path}) are missing. Restore them, or delete "
                f"{stored_stage.directory} to train that run again."
            )
        return path

    @cached_property
    def pytorch_model(self) -> "ExportableModel":
        # Importing torch is slow, and cached exports are validated without it.
        from synthtrial.deployment.conversion import ExportableModel

        return ExportableModel(self.stage, self.results, self.threads)

    @cached_property
    def fp32_path(self) -> Path:
        key = compute_short_digest(EXPORT_RECIPE, hash_file(self.weights_path))
        path = StoredStage(self.results, self.stage.key).directory / "edge" / key / "fp32.onnx"
        head_path = path.with_name("head.json")
        if not _is_complete_model(path) or not try_read_json(head_path):
            log.info("exporting to ONNX")
            head = {"classes": self.pytorch_model.classes, "needs_nms": self.pytorch_model.needs_nms}
            write_text(head_path, json.dumps(head))
            with atomic_write(path) as temporary_path:
                self.pytorch_model.export_onnx(temporary_path)
        return path

    def get_int8_path(self, images: pl.DataFrame, recipe: str) -> Path:
        """Returns the INT8 model that is calibrated on `images` with `recipe`, and builds it if it is not cached."""
        key = compute_short_digest(recipe, images["sha256"].to_list(), version("onnxruntime"))
        path = self.fp32_path.with_name(f"int8-{key}.onnx")
        if not _is_complete_model(path):
            log.info("calibrating INT8 on %d images", images.height)
            with atomic_write(path) as temporary_path:
                quantize_model(self.fp32_path, temporary_path, self.iter_inputs(images), recipe, self.threads)
        return path

    def iter_inputs(self, images: pl.DataFrame) -> Iterator[np.ndarray]:
        """Yields the network's input tensor for each row of the table `images`."""
        settings = {"imgsz": self.imgsz, "padding": PADDING_GRAY}
        for path in track_progress(_iter_verified_paths(images), images.height, "calibration image"):
            yield detect.preprocess_image(detect.load_image(path), settings)[0]

    def build_settings(self, detector: Any) -> dict[str, Any]:
        """Returns the content of a bundle's detector.json, with the NMS settings of the study's `detector`."""
        head = json.loads(self.fp32_path.with_name("head.json").read_bytes())
        return {
            "classes": head["classes"],
            "input": "images: float32 (1, 3, imgsz, imgsz), RGB / 255. The EXIF-transposed image, its longer side "
            "resized to imgsz by bilinear interpolation, centered on the gray value `padding`.",
            "output": "output0: float32 (1, 4 + classes, positions). cx, cy, w, h in input pixels, then class scores.",
            "imgsz": self.imgsz,
            "padding": PADDING_GRAY,
            "confidence": OPERATING_CONFIDENCE,
            "iou": detector.iou if head["needs_nms"] else None,
            "multi_label": detector.multi_label or not head["needs_nms"],
            "most_detections": get_max_detections(self.stage.settings.model_dump()["max_objects"]),
        }


def export_run(
    design: Design,
    run: RunName,
    models: RunModels,
    dataset_store: DatasetStore,
    leaks: pl.DataFrame,
    runs_directory: Path,
) -> pl.DataFrame:
    """Exports a run in FP32 and INT8, validates both, and writes a bundle for each valid one.

    Args:
        design: A design with the key `edge`.
        run: The run to export.
        models: Its model files.
        dataset_store: The built datasets.
        leaks: The table audit/leaks.
        runs_directory: The directory with the PyTorch model's detections.

    Returns:
        A table of `CHECKS_SCHEMA`, with a row for the PyTorch model and one for each export.
    """
    edge = design.edge
    assert edge
    results = models.results
    output_directory = results.directory / "edge" / str(run)
    cv2.setNumThreads(models.threads)
    results.files.delete_files([results.get_table_path("edge")])
    for model_format in EXPORT_FORMATS:
        results.files.clear_directory(output_directory / model_format)

    test_name = design.tests[0]
    test_set = dataset_store[design.folds.resolve_reference(test_name, run.fold)]
    images = select_calibration_images(design, run, dataset_store, leaks)
    model_paths = {
        "torch": models.weights_path,
        "fp32": models.fp32_path,
        "int8": models.get_int8_path(images, edge.recipe),
    }
    settings = models.build_settings(design.detectors[run.detector]) | _get_conversion_settings(design, test_set)
    pytorch_scores = _compute_scores(test_set, read_run_detections(runs_directory, run, test_name))
    has_pytorch_detections = pytorch_scores["detections"] > 0
    rows = []
    for model_format, path in model_paths.items():
        row = run._asdict() | {"format": model_format, "size_mb": path.stat().st_size / 1e6, "eval_set": test_name}
        if model_format == "torch":
            rows.append(row | pytorch_scores | {"valid": has_pytorch_detections, "settings": json.dumps(settings)})
            continue
        is_int8 = model_format == "int8"
        detector = detect.Detector(detect.load_onnx_network(path, models.threads), settings)
        tolerance = edge.tolerance if is_int8 else FP32_TOLERANCE
        row |= validate_export(detector, test_set, pytorch_scores["map50"], tolerance, is_two_sided=not is_int8)
        if is_int8:
            row |= {"recipe": edge.recipe, "calibration": edge.calibration, "calibration_images": images.height}
        if row["valid"]:
            bundle_directory = output_directory / model_format
            _write_bundle(bundle_directory, path, settings | {"checked": row})
            row["bundle"] = str(bundle_directory.relative_to(results.directory))
        elif not has_pytorch_detections:
            row["diagnosis"] = "The PyTorch model detects nothing either, so the export is not the cause."
        else:
            inputs = list(models.iter_inputs(images.head(DIAGNOSIS_IMAGE_COUNT)))
            if is_int8:
                row["diagnosis"] = diagnose_int8(models.fp32_path, path, inputs, models.threads)
            else:
                row["diagnosis"] = diagnose_fp32(models.pytorch_model.build_network(), detector.network, inputs)
        outcome = "is valid" if row["valid"] else f"is invalid. {row['problem']} {row['diagnosis']}"
        log.info("%s %s", model_format.upper(), outcome)
        rows.append(row | {"model": str(path.relative_to(results.directory)), "settings": json.dumps(settings)})
    return pl.DataFrame(rows, schema=CHECKS_SCHEMA)


def _get_conversion_settings(design: Design, test_set: Dataset) -> dict[str, Any]:
    """Returns the keys of detector.json by which `detect.load_image` converts files as the study did `test_set`."""
    ranges = test_set.images["pixel_range"].drop_nulls().unique().to_list()
    if not ranges and test_set.images["converted_path"].is_null().all():
        return {}
    selects_bands = any(getattr(spec, "bands", None) for spec in design.datasets.values())
    if len(ranges) == 1 and ";" not in ranges[0] and not selects_bands:
        return {"conversion": {"pixel_range": json.loads(ranges[0])}}
    return {"conversion": {"pixel_range": None}}


def validate_export(
    detector: detect.Detector, test_set: Dataset, expected_map50: float, tolerance: float, is_two_sided: bool
) -> dict[str, Any]:
    """Scores an export, and decides whether it is valid.

    Args:
        detector: The export.
        test_set: The images to score it on.
        expected_map50: The PyTorch model's mAP50.
        tolerance: The largest loss of mAP50 that is valid.
        is_two_sided: Whether a gain above `tolerance` is invalid too.

    Returns:
        The columns of `CHECKS_SCHEMA` that hold the scores and the decision.
    """
    try:
        scores = _compute_scores(test_set, _predict_dataset(detector, test_set))
    except FloatingPointError:
        return {"tolerance": tolerance, "valid": False, "problem": "It gives values that are not finite."}
    change = scores["map50"] - expected_map50
    deviation = abs(change) if is_two_sided else -change
    error = None
    if not scores["detections"]:
        error = f"It detects nothing, even at a confidence of {CONFIDENCE_FLOOR}."
    elif deviation > tolerance:
        error = (
            f"Its mAP50 is {scores['map50']:.4f} against PyTorch's {expected_map50:.4f}, and the tolerance is "
            f"{tolerance}."
        )
    return scores | {"map50_change": change, "tolerance": tolerance, "valid": error is None, "problem": error}


def _predict_dataset(detector: detect.Detector, test_set: Dataset) -> pl.DataFrame:
    paths = track_progress(_iter_verified_paths(test_set.converted.images), len(test_set), "predicting image")
    predictions = [detector.predict(detect.load_image(path), CONFIDENCE_FLOOR) for path in paths]
    image_indices = np.repeat(np.arange(len(predictions)), [len(image_rows) for image_rows in predictions])
    rows = np.concatenate(predictions)
    columns = [
        test_set.images["image_id"].gather(image_indices),
        pl.Series(detector.settings["classes"]).gather(rows[:, 5].astype(np.int64)),
        rows[:, 4],
        *to_cxcywh(rows[:, :4]).T,
    ]
    detections = pl.DataFrame(dict(zip(DETECTIONS_SCHEMA, columns, strict=True)), schema=DETECTIONS_SCHEMA)
    return limit_for_evaluation(detections, test_set)


def _compute_scores(test_set: Dataset, detections: pl.DataFrame) -> dict[str, Any]:
    scores = score_detections(test_set, detections).filter(pl.col("class") == ALL_CLASSES)
    values = dict(scores.select("metric", "value").iter_rows())
    return {metric: values[metric] for metric in METRICS} | {"detections": detections.height}


def _write_bundle(output_directory: Path, model_path: Path, settings: dict[str, Any]) -> None:
    write_text(output_directory / detect.SETTINGS_FILE_NAME, json.dumps(settings, indent=1))
    write_text(output_directory / "requirements.txt", "numpy\nonnxruntime\nopencv-python-headless\n")
    copy_file(Path(detect.__file__), output_directory / "detect.py")
    copy_file(model_path, output_directory / detect.MODEL_FILE_NAME)
