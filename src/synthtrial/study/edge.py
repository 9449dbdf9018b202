"""Defines the study keys that select runs to export for edge devices, and that validate the exports."""

from typing import Annotated, Literal

from pydantic import Field

from synthtrial.study.fields import Count, Model, Seed, UniqueList, make_case_insensitive

QuantizationRecipe = Annotated[Literal["float_head", "everything"], make_case_insensitive("float_head", "everything")]
CalibrationSource = Annotated[Literal["train", "validation"], make_case_insensitive("train", "validation")]


class Edge(Model):
    """Exports YOLO runs to ONNX in FP32 and INT8, evaluates them on the primary test set, and measures latency."""

    regimes: UniqueList[str]
    """The regimes whose runs are exported."""
    seeds: UniqueList[Seed] | None = None
    """The seeds whose runs are exported. Default: each regime's first seed."""
    detectors: UniqueList[str] | None = None
    """The detectors whose runs are exported. Default: all of type `ultralytics`."""
    tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.02
    """The maximum drop in mAP50 from the PyTorch model at which an export is still valid."""
    recipe: QuantizationRecipe = "float_head"
    """The INT8 quantization recipe. `everything` also quantizes the output, which rounds the class scores to zero. It
    exists to demonstrate that failure."""
    calibration: CalibrationSource = "train"
    """The INT8 calibration set: the training images of the regime's last stage, or the study's `validation` set."""
    calibration_images: Count = 128
    """The maximum number of calibration images."""
    threads: Count = 4
    """The number of CPU threads for the latency measurement, limited to the job's cores."""
