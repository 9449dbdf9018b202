"""The `constant` detector type, which predicts one fixed bounding box in every image."""

from typing import Any, Literal

from synthtrial.detectors.kind import Evaluation, Json, Kind
from synthtrial.study.fields import Box


class Constant(Kind):
    """An analytic baseline that predicts one fixed bounding box for each image and class, at confidence 1."""

    type: Literal["constant"]
    """The detector type."""
    box: Box
    """The predicted bounding box: center x, center y, width and height, as fractions of the image size."""

    @property
    def fixed_box(self) -> Box:
        return self.box

    def detections(self, evaluation: Evaluation) -> Any:
        from synthtrial.evaluation.detections import build_constant_detections

        return build_constant_detections(self.box, evaluation.dataset, evaluation.classes)

    @classmethod
    def describe_methods(cls, name: str, spec: Json, records: list[list[Json]]) -> str:
        return f"The detector {name} predicted the box {tuple(spec['box'])} in every image."
