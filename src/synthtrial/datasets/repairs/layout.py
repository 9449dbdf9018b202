"""The factor `layout`: the number and positions of objects, and how often they overlap or are truncated.

The repair gives each image the layout of a real image. It shifts the image, and removes objects or pastes more from
other synthetic images. It copies no real pixel.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from synthtrial.core.boxes import Floats, compute_iou_matrix, to_cxcywh
from synthtrial.core.overlaps import find_overlaps
from synthtrial.core.pixels import Pixels
from synthtrial.datasets.imaging.foreground import compute_polygon_alpha, estimate_polygon, inpaint_objects
from synthtrial.datasets.imaging.labeled_image import (
    Alpha,
    Label,
    LabeledImage,
    blend_pixels,
    build_similarity,
    clip_labels,
    stack_boxes,
)
from synthtrial.datasets.repairs.factor import (
    Factor,
    Measure,
    RepairStep,
    Sample,
    SampleSet,
    describe_direction,
    select_evenly,
    select_objects,
)
from synthtrial.datasets.repairs.gaps import measure_gaps

BORDER_FRACTION = 0.01  # of the image. A box this close to the border counts as truncated.
MIN_OVERLAP_FRACTION = 0.1  # of a box, for it to count as overlapping
MAX_OCCLUDED_FRACTION = 0.45  # of a box, by a pasted object
MAX_CUTOUT_COUNT = 400
PASTE_ATTEMPT_COUNT = 4
# The indices in the feature vector.
OBJECT_COUNT, IS_EMPTY, X_SUM, Y_SUM, SQUARE_SUM, TRUNCATED_COUNT, OVERLAPPING_COUNT = range(7)
# The measures that are repaired by removing or pasting objects.
COUNT_MEASURE = "objects in a picture"
EMPTY_MEASURE = "pictures without objects (%)"
OVERLAP_MEASURE = "objects that overlap another (%)"
DENSITY_MEASURES = {COUNT_MEASURE, EMPTY_MEASURE, OVERLAP_MEASURE}


class Cutout(NamedTuple):
    """An object that can be pasted into another image."""

    pixels: Pixels
    alpha: Alpha
    label: Label  # in the coordinates of `pixels`
    parents: list[str]


def extract_features(image: LabeledImage, classes: list[str]) -> Floats:
    """Returns the counts and the sums of normalized box centers of `image`, indexed by `OBJECT_COUNT` and so on."""
    centers = _get_centers(image) / image.size
    return np.array(
        [
            len(centers),
            not len(centers),
            *centers.sum(0),
            (centers**2).sum(),
            _find_truncated(image).sum(),
            _find_overlapping(image).sum(),
        ]
    )


def build_measures(synthetic_sums: Floats, real_sums: Floats, classes: list[str]) -> Iterator[Measure]:
    """Yields the measures of density, truncation and position. They do not depend on the arguments."""
    yield Measure(COUNT_MEASURE, lambda mean: mean[OBJECT_COUNT], 1.5, _describe_count, is_ratio=True)
    yield Measure(
        EMPTY_MEASURE,
        lambda mean: 100 * mean[IS_EMPTY],
        20,
        _build_description("Too {} synthetic images are empty", "many", "few"),
    )
    yield Measure(
        OVERLAP_MEASURE,
        partial(_compute_percentage, OVERLAPPING_COUNT),
        20,
        _build_description("Too {} synthetic objects overlap another", "many", "few"),
    )
    yield Measure(
        "objects cut by the frame (%)",
        partial(_compute_percentage, TRUNCATED_COUNT),
        20,
        _build_description("Too {} synthetic objects are truncated by the image border", "many", "few"),
    )
    for index, dimension, higher, lower in ((X_SUM, "width", "right", "left"), (Y_SUM, "height", "down", "up")):
        yield Measure(
            f"position (% of the {dimension})",
            partial(_compute_percentage, index),
            12,
            _build_description("Synthetic objects lie too far {}", higher, lower, f"% of the {dimension}"),
        )
    yield Measure(
        "spread of positions (% of the frame)",
        _compute_spread,
        9,
        _build_description("Synthetic objects are too {}", "scattered", "concentrated", "% of the image"),
    )


def fit_repair(synthetic: SampleSet, real: SampleSet) -> RepairStep:
    """Returns a step that gives a sample of `synthetic` the layout of an image of `real`.

    It changes only what differs: the positions, the object count, or both. If no measure differs, it changes both.
    """
    differing_measures = {gap.measure for gap in measure_gaps(FACTOR, synthetic, real) if gap.differs}
    should_shift = not differing_measures or bool(differing_measures - DENSITY_MEASURES)
    should_adjust_count = not differing_measures or bool(differing_measures & DENSITY_MEASURES)
    sorted_counts = np.sort(synthetic.get_features(FACTOR)[:, OBJECT_COUNT])
    real_layouts = sorted((_get_centers(image) / image.size for image in real.layouts), key=len)
    cutouts = _collect_cutouts(synthetic) if should_adjust_count else []

    def repair_sample(sample: Sample, rng: np.random.Generator) -> list[Sample]:
        # The layout has the same quantile of object count as the image, so that few objects have to change.
        rank_range = np.searchsorted(sorted_counts, len(sample.image.objects) + np.array([-0.5, 0.5]))
        quantile = rng.uniform(*rank_range) / len(sorted_counts)
        positions = real_layouts[min(int(quantile * len(real_layouts)), len(real_layouts) - 1)] * sample.image.size
        if should_shift and len(positions) and sample.image.objects:
            sample = _shift_sample(sample, rng.choice(positions), rng)
        if should_adjust_count:
            sample = _adjust_object_count(sample, positions, cutouts, rng)
        return [sample]

    return repair_sample


def _get_cxcywh(labels: list[Label]) -> Floats:
    return to_cxcywh(stack_boxes(labels))


def _get_centers(image: LabeledImage) -> Floats:
    return _get_cxcywh(image.objects)[:, :2]


def _find_truncated(image: LabeledImage) -> np.ndarray:
    """Returns whether each object of `image` touches the image border."""
    xyxy = stack_boxes(image.objects) / np.tile(image.size, 2)
    return np.asarray((abs(xyxy - 0.5) > 0.5 - BORDER_FRACTION).any(1))


def _find_overlapping(image: LabeledImage) -> np.ndarray:
    """Returns whether each object of `image` overlaps another."""
    boxes = _get_cxcywh(image.objects)
    overlaps = find_overlaps(boxes, boxes, second_is_crowd=True)
    covered_indices = overlaps.first_indices[overlaps.ious > MIN_OVERLAP_FRACTION]
    return np.bincount(covered_indices, minlength=len(boxes)) > 1  # Each box covers itself.


def _compute_percentage(feature_index: int, mean: Floats) -> float:
    return 100 * mean[feature_index] / mean[OBJECT_COUNT]


def _compute_spread(mean: Floats) -> float:
    mean_center = mean[[X_SUM, Y_SUM]] / mean[OBJECT_COUNT]
    return 100 * np.sqrt(max(mean[SQUARE_SUM] / mean[OBJECT_COUNT] - (mean_center**2).sum(), 0))


def _describe_count(synthetic: float, real: float) -> str:
    direction = describe_direction(synthetic, real, "many", "few")
    return f"Synthetic images have too {direction} objects ({synthetic:.1f}, against {real:.1f})."


def _build_description(template: str, higher: str, lower: str, unit: str = "%") -> Callable[[float, float], str]:
    """Returns the `describe_gap` of a percentage. `template` has one field, for `higher` or `lower`."""

    def describe_gap(synthetic: float, real: float) -> str:
        statement = template.format(describe_direction(synthetic, real, higher, lower))
        return f"{statement} ({synthetic:.0f}{unit}, against {real:.0f}%)."

    return describe_gap


def _shift_sample(sample: Sample, position: Floats, rng: np.random.Generator) -> Sample:
    """Shifts `sample` so that a random object moves toward `position`, as far as all box centers stay in the image."""
    image = sample.image
    width, height = image.size
    centers = _get_centers(image)
    shift = np.trunc(np.clip(position - rng.choice(centers), -centers.min(0), image.size - centers.max(0)))
    left, top = shift.clip(0).astype(int).tolist()
    right, bottom = (-shift).clip(0).astype(int).tolist()
    padded = np.pad(inpaint_objects(image.pixels, image.labels), [(top, bottom), (left, right), (0, 0)], "symmetric")
    padded[top : top + height, left : left + width] = image.pixels
    translation = build_similarity(np.zeros(2), shift)
    labels = [label.apply_homography(translation, label.corners) for label in image.labels]
    return sample.with_pixels(padded[bottom : bottom + height, right : right + width], clip_labels(labels, image.size))


def _adjust_object_count(sample: Sample, positions: Floats, cutouts: list[Cutout], rng: np.random.Generator) -> Sample:
    """Assigns the objects of `sample` to `positions`. Removes the surplus, or pastes `cutouts` at the vacant ones."""
    image = sample.image
    object_indices, position_indices = linear_sum_assignment(cdist(_get_centers(image), positions))
    surplus = [image.objects[index] for index in np.delete(np.arange(len(image.objects)), object_indices)]
    if surplus:
        removed = set(surplus)
        retained = [label for label in image.labels if label not in removed]
        alpha = compute_polygon_alpha([estimate_polygon(image, label) for label in retained], image.size)
        pixels = blend_pixels(inpaint_objects(image.pixels, surplus, retained), image.pixels, alpha)
        return sample.with_pixels(pixels, retained)
    if not cutouts:
        return sample
    for position in np.delete(positions, position_indices, axis=0):
        for cutout_index in rng.integers(len(cutouts), size=PASTE_ATTEMPT_COUNT):
            pasted = _paste_cutout(sample, cutouts[cutout_index], position)
            if pasted is not None:
                sample = pasted
                break
    return sample


def _paste_cutout(sample: Sample, cutout: Cutout, position: Floats) -> Sample | None:
    """Returns `sample` with `cutout` centered at `position`, or None if it would occlude too much of an object."""
    image = sample.image
    cutout_size = np.array(cutout.alpha.shape[::-1])
    origin = np.rint(position - cutout_size / 2).astype(int)
    label = cutout.label.apply_homography(build_similarity(np.zeros(2), origin), cutout.label.corners)
    labels = clip_labels([label], image.size)
    if not labels:
        return None
    # Against a crowd region, the IoU is the covered fraction of the first box.
    is_crowd = np.ones(len(labels), bool)
    if (compute_iou_matrix(_get_cxcywh(image.objects), _get_cxcywh(labels), is_crowd) > MAX_OCCLUDED_FRACTION).any():
        return None
    top_left = origin.clip(0)
    bottom_right = np.minimum(origin + cutout_size, image.size)
    target = _to_slices(top_left, bottom_right)
    source = _to_slices(top_left - origin, bottom_right - origin)
    pixels = image.pixels.copy()
    pixels[target] = blend_pixels(pixels[target], cutout.pixels[source], cutout.alpha[source])
    return sample.with_pixels(pixels, [*image.labels, *labels], cutout.parents)


def _to_slices(top_left: np.ndarray, bottom_right: np.ndarray) -> tuple[slice, slice]:
    return slice(top_left[1], bottom_right[1]), slice(top_left[0], bottom_right[0])


def _collect_cutouts(sample_set: SampleSet) -> list[Cutout]:
    """Returns cutouts of the objects of `sample_set` that are neither truncated nor overlapping, or else of any."""
    all_objects = []
    isolated_objects = []
    for sample in sample_set.samples:
        image = sample.image
        is_incomplete = dict(zip(image.objects, _find_truncated(image) | _find_overlapping(image), strict=True))
        for label in select_objects(image):
            all_objects.append((sample, label))
            if not is_incomplete[label]:
                isolated_objects.append((sample, label))
    selected_objects = select_evenly(isolated_objects or all_objects, MAX_CUTOUT_COUNT)
    return [_extract_cutout(sample, label) for sample, label in selected_objects]


def _extract_cutout(sample: Sample, label: Label) -> Cutout:
    top_left = np.floor(label.xyxy[:2] - 2).clip(0).astype(int)
    bottom_right = np.ceil(label.xyxy[2:] + 2).astype(int)
    pixels = sample.image.pixels[_to_slices(top_left, bottom_right)].copy()
    polygon = estimate_polygon(sample.image, label) - top_left
    alpha = compute_polygon_alpha([polygon], (pixels.shape[1], pixels.shape[0]))
    cutout_label = label.apply_homography(build_similarity(top_left, np.zeros(2)), label.corners)
    return Cutout(pixels, alpha, cutout_label, sample.source_row["parents"])


FACTOR = Factor("layout", extract_features, build_measures, fit_repair, needs_pixels=False)
