"""The sets that the leakage audit compares, and the leaks that it finds between them."""

from typing import NamedTuple

from synthtrial.datasets.lineage import ImagesBySource, Source
from synthtrial.study.leakage import LeakKind
from synthtrial.study.references import DatasetReference


class ImageSet(NamedTuple):
    """The images of one training, validation or test set."""

    name: DatasetReference
    images_by_source: ImagesBySource
    units: dict[str | None, str]  # the independent group of each image that is not derived, by image id


class Comparison(NamedTuple):
    """Two sets that should be disjoint. As in the table audit/leaks, `train` may also be a validation or a test set."""

    train: ImageSet
    evaluation: ImageSet
    is_blocking: bool  # False between two test sets


class Leak(NamedTuple):
    """An image of a training set that shares content with an image of an evaluation set."""

    image: Source
    source: Source  # the source image through which `image` leaks; `image` itself unless it is derived
    eval_image: Source
    kind: LeakKind
    evidence: str
    is_allowed: bool
