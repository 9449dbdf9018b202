"""The factor `boxes`: how tightly the bounding boxes fit their objects.

Averaged over many boxes, the contrast with the context shows where the objects end. The repair moves the edges of the
synthetic boxes until their objects end where the real ones do. It changes no pixel.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from synthtrial.core.boxes import Floats
from synthtrial.datasets.imaging.foreground import PATCH_SIZE, Patch
from synthtrial.datasets.imaging.labeled_image import LabeledImage
from synthtrial.datasets.repairs.factor import (
    Factor,
    Measure,
    Quality,
    RepairStep,
    Sample,
    SampleSet,
    compute_class_mean,
    compute_class_weights,
    describe_direction,
    format_ratio,
    select_objects,
)

PATCH_EXTENT = 2.4  # in box sizes
TOP_CELL_COUNT = 3
ITERATION_COUNT = 3
POSITIONS = ((np.arange(PATCH_SIZE) + 0.5) / PATCH_SIZE - 0.5) * PATCH_EXTENT  # from the box's center, in box sizes
IS_BORDER = abs(POSITIONS) > POSITIONS[-3] + 1e-9
IS_INSIDE = abs(POSITIONS) < 0.5
# For the x axis and the y axis: the box's dimension, the fraction of it that objects fill, and their offset along it.
AXES = (
    ("width", Quality(1.15, "narrow", "wide"), Quality(10, "left", "right")),
    ("height", Quality(1.15, "short", "tall"), Quality(10, "up", "down")),
)


def extract_features(image: LabeledImage, classes: list[str]) -> Floats:
    """Returns the contrast profiles of the objects in `image`, with shape (len(classes), 2, 2, PATCH_SIZE).

    The axes are the class, the image axis, the weighted contrast or its weight, and the position. The weight grows with
    the number of free cells at that position.
    """
    features = np.zeros((len(classes), 2, 2, PATCH_SIZE))
    for label in select_objects(image):
        patch = Patch(image, label, PATCH_EXTENT)
        distance = patch.compute_color_distance(IS_BORDER | IS_BORDER[:, None])
        # Normalization gives each object the same weight, whatever its contrast.
        contrast = (distance / max(np.quantile(distance[patch.box_mask], 0.9), 2)).clip(max=1)
        is_free = np.array([patch.is_free[IS_INSIDE], patch.is_free.T[IS_INSIDE]])
        free_contrast = np.array([contrast[IS_INSIDE], contrast.T[IS_INSIDE]]) * is_free
        # Only the top cells of each column and row count, so that a dart's thin fins reach the edge as a brick does.
        profiles = np.sort(free_contrast, 1)[:, -TOP_CELL_COUNT:].mean(1)
        weights = is_free.mean(1) ** 2
        features[classes.index(label.name)] += np.stack([profiles * weights, weights], 1)
    return features


def build_measures(synthetic_sums: Floats, real_sums: Floats, classes: list[str]) -> Iterator[Measure]:
    """Yields the filled fraction and the offset for each axis. `synthetic_sums` and `real_sums` weight the classes."""
    weights = _compute_weights(synthetic_sums, real_sums)

    def compute_span(axis: int, mean: Floats) -> float:
        return 100 * np.ptp(_estimate_object_bounds(mean, weights)[axis::2])

    def compute_offset(axis: int, mean: Floats) -> float:
        return 100 * _estimate_object_bounds(mean, weights)[axis::2].mean()

    for axis, (dimension, span, offset) in enumerate(AXES):
        yield Measure(
            f"filled {dimension} (%)",
            partial(compute_span, axis),
            span.threshold,
            partial(_describe_span, dimension, span),
            is_ratio=True,
        )
        yield Measure(
            f"offset (% of the {dimension})",
            partial(compute_offset, axis),
            offset.threshold,
            partial(_describe_offset, dimension, offset),
        )


def fit_repair(synthetic: SampleSet, real: SampleSet) -> RepairStep:
    """Returns a step that applies one relative correction to all boxes, so that `synthetic` matches `real`.

    The fit is iterative, because a very inaccurate box also biases the estimate of its context.
    """
    real_sums = real.get_features(FACTOR).sum(0)
    correction = np.array([-0.5, -0.5, 0.5, 0.5])
    for iteration in range(ITERATION_COUNT):
        corrected = synthetic
        if iteration:
            corrected = synthetic.transform_images(partial(_adjust_boxes, correction=correction))
        synthetic_sums = corrected.get_features(FACTOR).sum(0)
        with np.errstate(all="ignore"):
            weights = _compute_weights(synthetic_sums, real_sums)
            current = _estimate_object_bounds(synthetic_sums, weights)
            target = _estimate_object_bounds(real_sums, weights)
            scale = ((current[2:] - current[:2]) / (target[2:] - target[:2])).clip(0.5, 2)
        top_left = current[:2] - (target[:2] + 0.5) * scale
        update = np.array([*top_left, *top_left + scale])
        if np.isfinite(update).all():
            correction = _resolve_relative_box(correction, update)

    def repair_sample(sample: Sample, rng: np.random.Generator) -> list[Sample]:
        return [replace(sample, image=_adjust_boxes(sample.image, correction))]

    return repair_sample


def _estimate_object_bounds(mean: Floats, weights: Floats) -> Floats:
    """Returns where the objects end, at half the height of their profile, as xyxy from the center of a unit box."""
    bounds = np.full((2, 2), np.nan)
    for axis, profile in enumerate(compute_class_mean(mean[:, :, 0] / mean[:, :, 1], weights)):
        is_finite = np.isfinite(profile)
        if is_finite.sum() > PATCH_SIZE / 2:
            contrast = profile[is_finite]
            floor, peak = np.quantile(contrast, [0.1, 0.95])
            # An integral over the slopes has less variance than the position of a single threshold crossing.
            occupancy = ((contrast - floor) / (peak - floor) * 2 - 0.5).clip(0, 1)
            center = occupancy @ POSITIONS[is_finite] / occupancy.sum()
            bounds[:, axis] = center + np.array([-0.5, 0.5]) * occupancy.sum() * PATCH_EXTENT / PATCH_SIZE
    return bounds.ravel()


def _compute_weights(synthetic_sums: Floats, real_sums: Floats) -> Floats:
    center = PATCH_SIZE // 2
    return compute_class_weights(synthetic_sums[:, 0, 1, center], real_sums[:, 0, 1, center])


def _describe_span(dimension: str, quality: Quality, synthetic: float, real: float) -> str:
    direction = describe_direction(synthetic, real, quality.higher, quality.lower)
    return (
        f"Synthetic boxes are {format_ratio(synthetic, real)} too {direction} (objects fill {synthetic:.0f}% "
        f"of their {dimension}, against {real:.0f}%)."
    )


def _describe_offset(dimension: str, quality: Quality, synthetic: float, real: float) -> str:
    direction = describe_direction(synthetic, real, quality.higher, quality.lower)
    return f"Synthetic boxes lie {abs(synthetic - real):.0f}% of their {dimension} too far {direction}."


def _resolve_relative_box(xyxy: Floats, relative_xyxy: Floats) -> Floats:
    """Returns `relative_xyxy`, which is measured from the center of `xyxy` in units of its size, in absolute units."""
    return np.tile((xyxy[:2] + xyxy[2:]) / 2, 2) + relative_xyxy * np.tile(xyxy[2:] - xyxy[:2], 2)


def _adjust_boxes(image: LabeledImage, correction: Floats) -> LabeledImage:
    """Returns `image` with the relative box `correction` applied to each object."""
    image_bounds = np.array([0, 0, *image.size])
    labels = []
    for label in image.labels:
        # An edge on the image border stays there, because the object may be truncated.
        is_on_border = abs(label.xyxy - image_bounds) < 0.5
        xyxy = np.where(is_on_border, label.xyxy, _resolve_relative_box(label.xyxy, correction))
        xyxy = xyxy.clip(0, np.tile(image.size, 2))
        is_empty = (xyxy[2:] <= xyxy[:2]).any()
        labels.append(label if label.crowd or is_empty else replace(label, xyxy=xyxy))
    return LabeledImage(image.pixels, labels)


FACTOR = Factor("boxes", extract_features, build_measures, fit_repair, needs_pixels=True)
