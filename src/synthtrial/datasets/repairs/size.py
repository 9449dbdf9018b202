"""The factor `size`: the size of objects in the network's input. The repair zooms each image in or out.

The size of an object is the square root of the area of its bounding box.
"""

from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np

from synthtrial.core.boxes import Floats
from synthtrial.core.pixels import load_rgb
from synthtrial.datasets.dataset import get_pixel_path
from synthtrial.datasets.imaging.foreground import inpaint_objects
from synthtrial.datasets.imaging.labeled_image import LabeledImage, build_similarity, clip_labels, stack_boxes
from synthtrial.datasets.repairs.factor import (
    Factor,
    Measure,
    RepairStep,
    Sample,
    SampleSet,
    compute_class_mean,
    compute_class_weights,
    describe_direction,
    find_frequent_classes,
    format_ratio,
)

SIZE_RATIO_THRESHOLD = 1.2
MIN_ZOOM = 1.08  # An image that needs a smaller factor, in or out, is not changed.
MAX_ZOOM = 8
MAX_CROP_COUNT = 3
CROP_CANDIDATE_COUNT = 24
PRIOR_OBJECT_COUNT = 5  # objects, at which a class's own ratio has the same weight as that of all classes


def extract_features(image: LabeledImage, classes: list[str]) -> Floats:
    """Returns a row for each of `classes`: its object count in `image`, and the sums of log sizes and their squares."""
    features = np.zeros((len(classes), 3))
    for label in image.objects:
        features[classes.index(label.name)] += (np.log(max(label.area, 1)) / 2) ** np.arange(3)
    return features


def build_measures(synthetic_sums: Floats, real_sums: Floats, classes: list[str]) -> Iterator[Measure]:
    """Yields the geometric mean of the object sizes, and their geometric standard deviation.

    One of `classes` gets its own measure if its gap from `synthetic_sums` to `real_sums` deviates from the overall gap.
    """
    weights = compute_class_weights(synthetic_sums[:, 0], real_sums[:, 0])
    yield _build_size_measure("objects", weights)
    shifts = _compute_mean_log_size(real_sums) - _compute_mean_log_size(synthetic_sums)
    for index in find_frequent_classes(synthetic_sums[:, 0], real_sums[:, 0]):
        if abs(shifts[index] - compute_class_mean(shifts, weights)) > np.log(SIZE_RATIO_THRESHOLD):
            yield _build_size_measure(f"“{classes[index]}” objects", np.eye(len(classes))[index])
    yield Measure("spread of sizes (factor)", partial(_compute_spread, weights), 1.25, _describe_spread, is_ratio=True)


def fit_repair(synthetic: SampleSet, real: SampleSet) -> RepairStep:
    """Returns a step that zooms a sample of `synthetic`, so that it has the same quantile of object size in `real`.

    The zoom also depends on the classes in the image.
    """
    classes = synthetic.classes
    synthetic_features = synthetic.get_features(FACTOR)
    real_features = real.get_features(FACTOR)
    synthetic_sums = synthetic_features.sum(0)
    real_sums = real_features.sum(0)
    counts = np.minimum(synthetic_sums[:, 0], real_sums[:, 0])
    with np.errstate(all="ignore"):
        synthetic_means = _compute_mean_log_size(synthetic_sums)
        real_means = _compute_mean_log_size(real_sums)
        overall_shift = np.nan_to_num(compute_class_mean(real_means - synthetic_means, counts))
    class_deviations = np.nan_to_num(real_means - synthetic_means - overall_shift)
    class_shifts = overall_shift + class_deviations * counts / (counts + PRIOR_OBJECT_COUNT)
    synthetic_residuals = _sort_residuals(synthetic_features, synthetic_means)
    real_residuals = _sort_residuals(real_features, real_means)

    def repair_sample(sample: Sample, rng: np.random.Generator) -> list[Sample]:
        log_zoom = overall_shift
        if sample.image.objects and len(synthetic_residuals) and len(real_residuals):
            features = extract_features(sample.image, classes)
            residual = _compute_residuals(features, synthetic_means)
            rank_range = np.searchsorted(synthetic_residuals, residual + np.array([-0.02, 0.02]))
            quantile = rng.uniform(*rank_range) / len(synthetic_residuals)
            target_residual = np.quantile(real_residuals, np.clip(quantile, 0.03, 0.97))
            log_zoom = features[:, 0] @ class_shifts / features[:, 0].sum() + target_residual - residual
        if abs(log_zoom) < np.log(MIN_ZOOM):
            return [sample]
        zoom = float(np.clip(np.exp(log_zoom), 1 / MAX_ZOOM, MAX_ZOOM))
        return [_zoom_out(sample, zoom, rng)] if zoom < 1 else _zoom_in(sample, zoom, rng)

    return repair_sample


def _compute_mean_log_size(sums: Floats) -> Floats:
    return sums[..., 1] / sums[..., 0]


def _build_size_measure(subject: str, weights: Floats) -> Measure:
    def compute_value(mean: Floats) -> float:
        return np.exp(compute_class_mean(_compute_mean_log_size(mean), weights))

    def describe_gap(synthetic: float, real: float) -> str:
        direction = describe_direction(synthetic, real, "large", "small")
        return (
            f"Synthetic {subject} are {format_ratio(synthetic, real)} too {direction} ({synthetic:.0f} px in the "
            f"network's input, against {real:.0f})."
        )

    return Measure(f"size of {subject} (px)", compute_value, SIZE_RATIO_THRESHOLD, describe_gap, is_ratio=True)


def _compute_spread(weights: Floats, mean: Floats) -> float:
    variances = (mean[:, 2] / mean[:, 0] - _compute_mean_log_size(mean) ** 2).clip(0)
    return np.exp(np.sqrt(compute_class_mean(variances, weights)))


def _describe_spread(synthetic: float, real: float) -> str:
    direction = describe_direction(synthetic, real, "much", "little")
    return f"Synthetic objects vary too {direction} in size (by a factor of {synthetic:.1f}, against {real:.1f})."


def _compute_residuals(features: Floats, class_means: Floats) -> Floats:
    """Returns, for each image in `features`, the mean excess of its objects' log sizes over their `class_means`."""
    excess = np.nan_to_num(features[..., 1] - features[..., 0] * class_means)
    return excess.sum(-1) / features[..., 0].sum(-1)


def _sort_residuals(features: Floats, class_means: Floats) -> Floats:
    has_objects = features[..., 0].any(1)
    return np.sort(_compute_residuals(features[has_objects], class_means))


def _zoom_out(sample: Sample, zoom: float, rng: np.random.Generator) -> Sample:
    """Returns `sample` downscaled by `zoom`, at a random position.

    The padding reflects the image with its objects inpainted, which preserves the object count and the background.
    """
    image = sample.image
    image_size = np.array(image.size)
    reduced_size = np.maximum(np.rint(image_size * zoom), 1).astype(int)
    downscale = partial(cv2.resize, dsize=reduced_size.tolist(), interpolation=cv2.INTER_AREA)
    origin = rng.integers(image_size - reduced_size + 1)
    left, top = origin
    padding = np.column_stack([origin, image_size - reduced_size - origin])[::-1]
    pixels = np.pad(downscale(inpaint_objects(image.pixels, image.labels)), [*padding, (0, 0)], "symmetric")
    pixels[top : top + reduced_size[1], left : left + reduced_size[0]] = downscale(image.pixels)
    homography = build_similarity(np.zeros(2), origin) @ np.diag([*reduced_size / image_size, 1])
    labels = [label.apply_homography(homography, label.corners) for label in image.labels]
    return sample.with_pixels(pixels.astype(np.uint8), labels)


def _zoom_in(sample: Sample, zoom: float, rng: np.random.Generator) -> list[Sample]:
    """Returns up to `MAX_CROP_COUNT` crops of `sample`, upscaled by `zoom`, that contain many objects untruncated.

    They are cropped from the source file where possible, because it may have a higher resolution.
    """
    image = sample.image
    image_size = np.array(image.size)
    source_pixels = image.pixels if sample.has_new_pixels else load_rgb(get_pixel_path(sample.source_row))
    source_size = np.array(source_pixels.shape[1::-1])
    source_scale = source_size / image_size
    crop_size = np.maximum(np.rint(image_size / zoom * source_scale), 1).astype(int)
    crops = []
    for origin in _select_crop_origins(stack_boxes(image.objects), image_size, image_size / zoom, rng):
        source_origin = np.minimum(np.rint(origin * source_scale).astype(int), source_size - crop_size)
        left, top = source_origin
        pixels = cv2.resize(source_pixels[top : top + crop_size[1], left : left + crop_size[0]], image.size)
        homography = (
            np.diag([*image_size / crop_size, 1])
            @ build_similarity(source_origin, np.zeros(2))
            @ np.diag([*source_scale, 1])
        )
        labels = [label.apply_homography(homography, label.corners) for label in image.labels]
        crops.append(sample.with_pixels(pixels.astype(np.uint8), clip_labels(labels, image.size)))
    return crops


def _select_crop_origins(
    boxes_xyxy: Floats, image_size: Floats, crop_size: Floats, rng: np.random.Generator
) -> Iterator[Floats]:
    """Yields the top left corners of crops that greedily cover `boxes_xyxy`, or of one random crop if it is empty."""
    if not len(boxes_xyxy):
        yield rng.uniform(0, image_size - crop_size)
        return
    uncovered = boxes_xyxy
    for _ in range(MAX_CROP_COUNT):
        anchors = uncovered[rng.integers(len(uncovered), size=CROP_CANDIDATE_COUNT)]
        slack = crop_size - anchors[:, 2:] + anchors[:, :2]
        origins = anchors[:, :2] - rng.random((CROP_CANDIDATE_COUNT, 2)) * slack
        origins = origins.clip(0, image_size - crop_size)[:, None]
        intersection_sizes = np.minimum(uncovered[:, 2:], origins + crop_size) - np.maximum(uncovered[:, :2], origins)
        max_areas = np.minimum(uncovered[:, 2:] - uncovered[:, :2], crop_size).prod(-1)
        is_covered = intersection_sizes.clip(0).prod(-1) >= 0.9 * max_areas
        best_index = is_covered.sum(1).argmax()
        yield origins[best_index, 0]
        uncovered = uncovered[~is_covered[best_index]]
        if not len(uncovered):
            return


FACTOR = Factor("size", extract_features, build_measures, fit_repair, needs_pixels=False)
