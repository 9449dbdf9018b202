"""The registry of detector types, by their `type` in the study file. Other packages add types by entry point."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import cast

from synthtrial.core.registry import Registry
from synthtrial.design.model import Design
from synthtrial.detectors.kind import Kind

BUILT_IN_TYPES = {
    "ultralytics": "synthtrial.detectors.yolo:Ultralytics",
    "faster_rcnn": "synthtrial.detectors.faster_rcnn:FasterRcnn",
    "transformers": "synthtrial.detectors.transformers:Transformers",
    "command": "synthtrial.detectors.command:Command",
    "predictions": "synthtrial.detectors.predictions:Predictions",
    "constant": "synthtrial.detectors.constant:Constant",
}
DETECTOR_TYPES = Registry(
    {entry_point.name: entry_point.value for entry_point in entry_points(group="synthtrial.detectors")} | BUILT_IN_TYPES
)


def get_detectors(design: Design) -> Mapping[str, Kind]:
    """Returns the detectors of `design` by name, typed as `Kind`, which the `design` package cannot import."""
    return cast(Mapping[str, Kind], design.detectors)
