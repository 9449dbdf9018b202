"""Defines the study keys of the operations that derive new images from a dataset's images."""

from typing import Annotated, ClassVar, Literal, get_args

from pydantic import AfterValidator, Field

from synthtrial.study.fields import Reference, Seed, UniqueList, UserPath
from synthtrial.study.operation import Operation

Effect = Literal["lighting", "noise", "rotate", "warp", "low_light", "handheld"]
Scale = Annotated[float, Field(ge=0.1, le=1)]


def _validate_bounds(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"{bounds[0]:g} is greater than {bounds[1]:g}. Give the smaller number first")
    return bounds


class ReplaceBackground(Operation):
    """Cuts out each image's objects and pastes them onto another background (copy-paste augmentation)."""

    reference_fields: ClassVar = ("replace_background", "backgrounds")
    heavy: ClassVar = True

    replace_background: Reference
    """The dataset whose objects are cut out."""
    backgrounds: UniqueList[Reference]
    """The datasets that provide backgrounds. Only regions without a labeled object are used."""
    scale: Annotated[tuple[Scale, Scale], AfterValidator(_validate_bounds)] = (0.6, 1.0)
    """The minimum and maximum size of the pasted objects, relative to their size in the source image."""
    seed: Seed = 0
    """The random seed of the compositing."""


class Transform(Operation):
    """Creates one augmented copy of each image for each effect."""

    reference_fields: ClassVar = ("transform",)
    heavy: ClassVar = True

    transform: Reference
    """The dataset to augment."""
    effects: UniqueList[Effect] = list(get_args(Effect))
    """The augmentations to apply. `low_light` combines dim lighting, blur and noise. `handheld` combines rotation,
    warp, lighting, camera shake and noise."""
    seed: Seed = 0
    """The random seed of the augmentations."""


class AddHands(Operation):
    """Composites a hand into each image. The hand reaches in from the border and holds the largest object."""

    reference_fields: ClassVar = ("add_hands", "cutouts_from")
    heavy: ClassVar = True

    add_hands: Reference
    """The dataset to add hands to."""
    cutouts_from: UniqueList[Reference]
    """The real images in which MediaPipe detects the hands to cut out. Never use validation or test images."""
    seed: Seed = 0
    """The random seed of the compositing."""
    python: UserPath | None = None
    """A Python interpreter that has MediaPipe, instead of the environment that the workflow creates."""
    model: UserPath | None = None
    """A `hand_landmarker.task` file, instead of the model that the workflow downloads."""

    @property
    def needs_mediapipe(self) -> bool:
        """Whether the workflow must provide MediaPipe or its model."""
        return not (self.python and self.model)
