"""The factor `classes`: the class distribution of the objects. The repair oversamples some images and drops others."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from synthtrial.core.boxes import Floats
from synthtrial.datasets.imaging.labeled_image import LabeledImage
from synthtrial.datasets.repairs.factor import Factor, Measure, RepairStep, Sample, SampleSet, describe_direction

MAX_CLASS_WEIGHT = 30
MAX_SET_GROWTH = 2
ITERATION_COUNT = 200


def extract_features(image: LabeledImage, classes: list[str]) -> Floats:
    """Returns the number of objects in `image` for each of `classes`."""
    return np.bincount([classes.index(label.name) for label in image.objects], minlength=len(classes)).astype(float)


def build_measures(synthetic_sums: Floats, real_sums: Floats, classes: list[str]) -> Iterator[Measure]:
    """Yields the percentage of each of `classes` in `synthetic_sums` or `real_sums`, if there are several classes."""
    if len(classes) <= 1:
        return
    for index in np.flatnonzero(synthetic_sums + real_sums).tolist():
        larger_percentage = max(_compute_percentage(index, synthetic_sums), _compute_percentage(index, real_sums))
        # At half the larger percentage, the class is twice as frequent in one set. A very rare class needs more.
        threshold = max(min(larger_percentage / 2, 25), 25 / len(classes))
        name = classes[index]
        yield Measure(
            f"share of “{name}” (%)", partial(_compute_percentage, index), threshold, partial(_describe_gap, name)
        )


def fit_repair(synthetic: SampleSet, real: SampleSet) -> RepairStep:
    """Returns a step that repeats or drops a sample, so that the class distribution of `synthetic` matches `real`.

    A log weight is fitted for each class. The log weight of an image is the mean over its objects.
    """
    classes = synthetic.classes
    counts = synthetic.get_features(FACTOR)
    target_counts = (real.get_features(FACTOR).sum(0) + 0.5) * counts.any(0)
    log_weights = np.zeros(len(classes))

    def compute_image_weights(image_counts: Floats) -> Floats:
        return np.exp(image_counts @ log_weights / np.maximum(image_counts.sum(-1), 1))

    for _ in range(ITERATION_COUNT if counts.any() else 0):
        current_counts = compute_image_weights(counts) @ counts
        log_weights += 0.3 * np.log(
            (target_counts / target_counts.sum() + 1e-9) / (current_counts / current_counts.sum() + 1e-9)
        )
        log_weights = log_weights - np.log(compute_image_weights(counts).mean())
        log_weights = log_weights.clip(-np.log(MAX_CLASS_WEIGHT), np.log(MAX_CLASS_WEIGHT))
    # Every image is retained, unless the set would grow by more than `MAX_SET_GROWTH`.
    image_weights = compute_image_weights(counts)
    scale = min(1 / image_weights.min(), MAX_SET_GROWTH / image_weights.mean())

    def repair_sample(sample: Sample, rng: np.random.Generator) -> list[Sample]:
        expected_count = scale * compute_image_weights(extract_features(sample.image, classes))
        return [sample] * int(expected_count + rng.random())

    return repair_sample


def _compute_percentage(class_index: int, counts: Floats) -> float:
    return 100 * counts[class_index] / counts.sum()


def _describe_gap(class_name: str, synthetic: float, real: float) -> str:
    if not synthetic:
        return f"No synthetic image shows “{class_name}”, which is {real:.0f}% of the real objects."
    direction = describe_direction(synthetic, real, "common", "rare")
    return f"“{class_name}” is too {direction} ({synthetic:.0f}% of the synthetic objects, against {real:.0f}%)."


FACTOR = Factor("classes", extract_features, build_measures, fit_repair, needs_pixels=False)
