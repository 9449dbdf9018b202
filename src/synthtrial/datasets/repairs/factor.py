"""The interface of a domain gap factor, and the types and helpers that its implementations share."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from synthtrial.core.boxes import Floats
from synthtrial.core.pixels import Pixels
from synthtrial.core.threads import map_in_threads
from synthtrial.datasets.imaging.foreground import inpaint_objects
from synthtrial.datasets.imaging.labeled_image import Label, LabeledImage, Row

T = TypeVar("T")
MAX_OBJECT_COUNT = 12  # objects of one image whose pixels are examined
MIN_CLASS_OBJECT_COUNT = 5  # objects of a class in each set, for the class to be measured separately


@dataclass(frozen=True, eq=False)
class Sample:
    """An image at the network's input size, before or after some repairs."""

    image: LabeledImage
    source_row: Row
    parents: tuple[str, ...] = ()  # in addition to those of the source
    has_new_pixels: bool = False  # whether the pixels differ from those of the source's file

    def with_pixels(
        self, pixels: Pixels, labels: Sequence[Label] | None = None, parents: Iterable[str] = ()
    ) -> "Sample":
        """Returns a copy with `pixels`, with `labels` unless they are None, and with `parents` added."""
        image = LabeledImage(pixels, self.image.labels if labels is None else labels)
        return replace(self, image=image, parents=(*self.parents, *parents), has_new_pixels=True)


RepairStep = Callable[[Sample, np.random.Generator], list[Sample]]
StepFitter = Callable[["SampleSet", "SampleSet"], RepairStep]


class Measure(NamedTuple):
    """A statistic in which the synthetic and the real set are compared.

    Attributes:
        name: The value of the `measure` column in the table of gaps.
        compute_value: Computes the statistic from the mean features of a set.
        threshold: The smallest difference, or the smallest ratio, that justifies a training run.
        describe_gap: Formats a sentence from the synthetic and the real value.
        is_ratio: Whether the values are compared by their ratio instead of their difference.
    """

    name: str
    compute_value: Callable[[Floats], float]
    threshold: float
    describe_gap: Callable[[float, float], str]
    is_ratio: bool = False


class Quality(NamedTuple):
    """The threshold of a `Measure`, and the adjectives that describe a value above and below the real one."""

    threshold: float
    higher: str
    lower: str


@dataclass(frozen=True)
class Factor:
    """One respect in which a synthetic set can differ from real images, with its measurement and its repair.

    Attributes:
        name: The name in the study file. It also seeds the random generator of the repair.
        extract_features: Computes an array from an image and the class names. Measures use only its mean over images.
        build_measures: Yields what to compare, from the synthetic and the real sum of features and the class names.
        fit_repair: Fits a step that moves a sample of the synthetic set, the first argument, toward the real set.
        needs_pixels: Whether `extract_features` reads pixels. If not, it runs on a larger sample of annotations.
    """

    name: str
    extract_features: Callable[[LabeledImage, list[str]], Floats]
    build_measures: Callable[[Floats, Floats, list[str]], Iterable[Measure]]
    fit_repair: StepFitter
    needs_pixels: bool


@dataclass(eq=False)
class SampleSet:
    """A subset of one dataset. `label_only_images` may be a larger subset, with labels and with blank pixels."""

    samples: list[Sample]
    classes: list[str]
    threads: int
    label_only_images: list[LabeledImage] | None = None
    _features: dict[str, Floats] = field(default_factory=dict)

    def map_images(self, function: Callable[[LabeledImage], T]) -> list[T]:
        """Returns the result of `function` for the image of each sample, computed in threads."""
        return map_in_threads(function, [sample.image for sample in self.samples], self.threads)

    @property
    def layouts(self) -> list[LabeledImage]:
        """The images on which labels are measured. Their pixels may be blank."""
        return self.label_only_images or [sample.image for sample in self.samples]

    def get_features(self, factor: Factor) -> Floats:
        """Returns the features of `factor`, with one row for each image. The result is cached."""
        if factor.name not in self._features:
            if factor.needs_pixels:
                rows = self.map_images(lambda image: factor.extract_features(image, self.classes))
            else:
                rows = [factor.extract_features(image, self.classes) for image in self.layouts]
            self._features[factor.name] = np.array(rows, float)
        return self._features[factor.name]

    def transform_images(self, transform: Callable[[LabeledImage], LabeledImage]) -> "SampleSet":
        """Returns a new set in which `transform` is applied to the image of each sample."""
        images = self.map_images(transform)
        samples = [replace(sample, image=image) for sample, image in zip(self.samples, images, strict=True)]
        return SampleSet(samples, self.classes, self.threads)

    @cached_property
    def backgrounds(self) -> list[tuple[Pixels, list[str]]]:
        """The pixels of each sample with its objects inpainted, and the parents of that sample."""
        inpainted = self.map_images(lambda image: inpaint_objects(image.pixels, image.labels))
        return [(pixels, sample.source_row["parents"]) for pixels, sample in zip(inpainted, self.samples, strict=True)]


def select_evenly(items: list[T], max_count: int) -> list[T]:
    """Returns at most `max_count` of `items`, at a constant stride from the first."""
    return items[:: math.ceil(len(items) / max_count) or 1]


def select_objects(image: LabeledImage) -> list[Label]:
    """Returns at most `MAX_OBJECT_COUNT` objects of `image`, evenly spaced from the largest to the smallest."""
    return select_evenly(image.objects, MAX_OBJECT_COUNT)


def compute_class_weights(synthetic_counts: Floats, real_counts: Floats) -> Floats:
    """Returns class weights from the object counts by class, `synthetic_counts` and `real_counts`.

    A mean with these weights is not confounded by the class distributions of the two sets.
    """
    common_fractions = np.minimum(
        synthetic_counts / max(synthetic_counts.sum(), 1), real_counts / max(real_counts.sum(), 1)
    )
    return common_fractions / (common_fractions.sum() or np.nan)


def compute_class_mean(values: Floats, weights: Floats) -> Any:
    """Returns the mean of `values` along the first axis with `weights`, over the classes whose value is finite."""
    valid_weights = weights.reshape(-1, *[1] * (values.ndim - 1)) * np.isfinite(values)
    return (np.nan_to_num(values, posinf=0, neginf=0) * valid_weights).sum(0) / valid_weights.sum(0)


def find_frequent_classes(synthetic_counts: Floats, real_counts: Floats) -> list[int]:
    """Returns the indices of the classes that have enough objects in `synthetic_counts` and in `real_counts`.

    The result is empty unless there are at least two such classes.
    """
    indices = np.flatnonzero(np.minimum(synthetic_counts, real_counts) >= MIN_CLASS_OBJECT_COUNT).tolist()
    return indices if len(indices) > 1 else []


def describe_direction(synthetic: float, real: float, higher: str, lower: str) -> str:
    """Returns the text `higher` if `synthetic` exceeds `real`, and otherwise `lower`."""
    return higher if synthetic > real else lower


def format_ratio(synthetic: float, real: float) -> str:
    """Returns the ratio of the larger of `synthetic` and `real` to the smaller, such as "1.8 times"."""
    return f"{max(synthetic / real, real / synthetic):.1f} times"
