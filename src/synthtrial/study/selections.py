"""Defines the study keys of the operations that select images or replace labels."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from synthtrial.study.fields import Box, Count, NestedKeyError, Positive, Reference, Seed, UniqueList, UserPath
from synthtrial.study.operation import Operation


class Merge(Operation):
    """Concatenates the images of several datasets."""

    reference_fields: ClassVar = ("merge",)
    heavy: ClassVar = True
    finds_units: ClassVar = True

    merge: UniqueList[Reference]
    """The datasets to concatenate."""


class Sample(Operation):
    """Selects a subset of a dataset's images. Give one of `n`, `fraction`, `ratio` and `per_stratum`."""

    reference_fields: ClassVar = ("sample", "of")

    sample: Reference
    """The dataset to sample from."""
    n: Count | None = None
    """The sample size, as a number of images."""
    fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """The sample size, as a fraction of the sampled dataset."""
    ratio: Positive | None = None
    """The sample size, as a multiple of the number of images in `of`."""
    of: Reference | None = None
    """The dataset that `ratio` refers to."""
    per_stratum: Count | None = None
    """The number of images from each stratum of `strata`, taken in SHA-256 order."""
    strata: UniqueList[str] | None = None
    """The metadata columns for stratified sampling. Each combination of their values is a stratum."""
    seed: Seed = 0
    """The random seed of the sample."""
    freeze: bool | None = None
    """Whether to export the images for annotation, and to stop later runs if the sample changes. Default: true with
    `per_stratum`."""
    manifest: UserPath | None = None
    """Your own copy of a frozen manifest, which is verified instead of the one in the results directory."""

    @model_validator(mode="after")
    def _validate_size(self) -> Self:
        size_keys = [key for key in ("n", "fraction", "ratio", "per_stratum") if getattr(self, key) is not None]
        if len(size_keys) != 1:
            raise ValueError("give exactly one of n, fraction, ratio and per_stratum")
        for key, required_key in (("ratio", "of"), ("per_stratum", "strata")):
            if (getattr(self, key) is None) != (getattr(self, required_key) is None):
                raise ValueError(f"give both {key} and {required_key}, or neither")
        if self.per_stratum and "seed" in self.model_fields_set:
            raise NestedKeyError({("seed",): "per_stratum takes the first images by SHA-256, so a seed has no effect"})
        return self

    @property
    def frozen(self) -> bool:
        """Whether the sample is verified against a manifest."""
        if self.manifest is not None:
            return True
        return self.per_stratum is not None if self.freeze is None else self.freeze


class Template(Operation):
    """Replaces the labels of every image with one fixed bounding box."""

    reference_fields: ClassVar = ("template",)

    template: Reference
    """The dataset whose images get the box."""
    box: Box
    """The bounding box as `[cx, cy, w, h]`, normalized by the image size."""


class Largest(Operation):
    """Keeps only the largest bounding box of each image."""

    reference_fields: ClassVar = ("largest",)

    largest: Reference
    """The dataset whose boxes are filtered."""


class Permute(Operation):
    """Gives each image the labels of another image."""

    reference_fields: ClassVar = ("permute",)

    permute: Reference
    """The dataset whose labels are permuted."""
    offset: Count = 137
    """The cyclic shift. With the images in SHA-256 order, image i gets the labels of image i + `offset`."""
