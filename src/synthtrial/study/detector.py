"""Defines the interface that a study needs from any detector. The detector types are in `synthtrial.detectors`."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

from synthtrial.study.fields import Box, Model
from synthtrial.study.regimes import Stage


class DetectorUsage(NamedTuple):
    """Describes how a study uses one of its detectors."""

    classes: Sequence[str]
    stages: list[list[Stage]]  # one list for each regime of the detector
    has_validation: bool
    varying: set[str]  # those of `regime`, `seed`, `fold` and `dataset` that have more than one value


class Detector(Model):
    """Holds the settings of one detector of a study."""

    can_export: ClassVar[bool] = False  # whether its runs can be exported to ONNX

    type: str
    """The detector type, which determines the other keys."""

    @property
    def trains(self) -> bool:
        """Whether the study trains this detector."""
        return False

    @property
    def fixed_box(self) -> Box | None:
        """The box that the detector predicts on every image, if it is a constant baseline with an explicit box."""
        return None

    def resolve_steps(self, requested_steps: int | None, image_count: int, class_count: int) -> int | None:
        """Returns the number of optimizer steps that gives all runs of an experiment the same budget.

        Without `requested_steps`, epochs are converted to steps on `image_count` images of `class_count` classes. The
        result is None if the detector has no step budget.
        """
        return None

    def find_errors(self, usage: DetectorUsage) -> Iterator[tuple[str, str]]:
        """Yields (key, message) for each setting that conflicts with `usage`."""
        yield from ()

    def is_duplicate_of(self, other: "Detector", class_count: int) -> bool:
        """Returns whether `other` gives the same runs on `class_count` classes, although its device differs."""
        return False
