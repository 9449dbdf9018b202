"""Defines the study keys of the built-in scene generator."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from synthtrial.study.fields import Count, Seed
from synthtrial.study.operation import Operation


class Simulate(Operation):
    """Generates seeded, simulated scenes with exact bounding boxes."""

    heavy: ClassVar = True

    simulate: Literal["piles"]
    """The type of scene. `piles` is a construction site with piles of material."""
    domain: Literal["render", "field"] = "render"
    """The image domain. `render` is clean, with large piles. `field` has smaller piles, clutter, other lighting and
    noise."""
    n: Count
    """The number of images. Every 32 cover the eight layouts in the four materials. A larger `n` only adds images."""
    seed: Seed = 0
    """The random seed. Datasets with the same domain and seed hold the same images."""
    size: Annotated[int, Field(ge=64, le=2048)] = 256
    """The width and height of each image, in pixels."""
