"""Defines the study keys of conditions: subsets of the evaluation images that are evaluated separately."""

from typing import Self

from pydantic import model_validator

from synthtrial.study.fields import Count, Model, Reference, UniqueList


class Condition(Model):
    """A condition is a subset of the evaluation images. Give one of `darkest`, `most_reflective` and `by`."""

    darkest: Count | None = None
    """The number of images to select, in ascending order of mean brightness."""
    most_reflective: Count | None = None
    """The number of images to select, in descending order of the fraction of pixels in specular highlights."""
    by: str | None = None
    """A metadata column. Each of its values defines a subset."""
    of: UniqueList[Reference] | None = None
    """The test sets to select from, optionally with the validation set. Default: the primary test set."""

    @model_validator(mode="after")
    def _validate_exclusive_keys(self) -> Self:
        if sum(value is not None for value in (self.darkest, self.most_reflective, self.by)) != 1:
            raise ValueError("give exactly one of darkest, most_reflective and by")
        return self
