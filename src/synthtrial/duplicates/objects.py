"""Decides whether two images with the same background also show the same labeled objects.

The labels select the regions, and the pixels decide, because a copy may have different labels or none.
"""

from typing import Literal, NamedTuple

import cv2
import numpy as np

from synthtrial.core.boxes import to_cxcywh
from synthtrial.core.overlaps import find_overlaps
from synthtrial.duplicates.changes import ChangeDetector, is_small_box
from synthtrial.duplicates.overlay import Overlay

ObjectComparison = Literal["same", "moved", "different", "out of view"]
MIN_IOU = 0.3  # of two boxes that may be one object
MAX_EXHAUSTIVE_COUNT = 100  # objects. In denser scenes, a sample of them is compared.
SAMPLE_SIZE = 60
MIN_OBJECT_CORRELATION = 0.5
MAX_CHANGED_FRACTION = 0.1  # of the objects, so that a crowded scene still matches after one object is removed
MIN_DISPLACEMENT = 0.6  # pixels
MAX_CHANCE_PROBABILITY = 1e-5
OBJECT_REGION_FRACTION = 0.25  # of an image, over which its objects are assumed to be distributed


class BoxPair(NamedTuple):
    """The xyxy boxes of one object in two images. In an overlay, `first` belongs to the moving image."""

    first: np.ndarray
    second: np.ndarray

    @property
    def displacement(self) -> float:
        """The distance between the centers of the boxes."""
        return float(np.hypot(*(self.first - self.second).reshape(2, 2).mean(0)))

    @property
    def size_ratio(self) -> float:
        """The ratio of the larger box's geometric mean side to that of the smaller."""
        smaller, larger = sorted(float(np.sqrt(np.prod(box[2:] - box[:2]))) for box in self)
        return larger / (smaller + 1e-9)


def compare_objects(change_detector: ChangeDetector, is_static_camera: bool) -> ObjectComparison:
    """Compares the labeled objects of the two images of `change_detector`.

    The result `moved` means the same objects at nearly the same positions, as after a small camera motion. With
    `is_static_camera`, displacements are judged more strictly.
    """
    overlay = change_detector.overlay
    matched_pairs, unmatched_boxes = _match_boxes(overlay.moving_objects, overlay.fixed_objects)
    all_pairs = [*(BoxPair(box, box) for box in unmatched_boxes), *matched_pairs]
    sampled_pairs, sampling_ratio = _sample_pairs(all_pairs, change_detector)
    are_both_labeled = len(overlay.moving_objects) > 0 and len(overlay.fixed_objects) > 0
    # If both images have labels and none match, the pixels must agree more closely.
    tolerance_scale = 0.5 if are_both_labeled and not matched_pairs else 1
    same_pairs = []
    moved_pairs = []
    changed_count = 0
    for pair in sampled_pairs:
        is_changed = change_detector.detect_change(pair.second, tolerance_scale)
        if is_changed is None:
            continue
        is_matched = pair.first is not pair.second
        if not is_changed and not (is_static_camera and _has_subtle_motion(overlay, pair)):
            same_pairs.append(pair)
        elif is_matched and (
            compute_object_correlation(overlay.moving_gray, overlay.fixed_gray, pair) >= MIN_OBJECT_CORRELATION
        ):
            moved_pairs.append(pair)
        else:
            changed_count += 1
            if changed_count > MAX_CHANGED_FRACTION * len(sampled_pairs):
                return "different"
    unchanged_pairs = [*same_pairs, *moved_pairs]
    if changed_count > MAX_CHANGED_FRACTION * (len(unchanged_pairs) + changed_count):
        return "different"
    if not moved_pairs:
        return "out of view" if not same_pairs and are_both_labeled else "same"
    object_count = round(len(unchanged_pairs) * sampling_ratio)
    area = OBJECT_REGION_FRACTION * overlay.fixed_gray.size
    if compute_chance_probability(unchanged_pairs, area, object_count) ** sampling_ratio < MAX_CHANCE_PROBABILITY:
        return "moved"
    # With a static camera, an object at a slightly different position is a different object.
    if not is_static_camera and any(_is_large_and_aligned(overlay, pair) for pair in moved_pairs):
        return "moved"
    return "different"


def compute_chance_probability(pairs: list[BoxPair], area: float, object_count: int) -> float:
    """Returns the probability of displacements as small as those of `pairs`, for `object_count` uniform in `area`."""
    displacements = np.array([pair.displacement for pair in pairs])
    return float(np.minimum(object_count * np.pi * (displacements + 1) ** 2 / area, 1).prod())


def compute_object_correlation(first_gray: np.ndarray, second_gray: np.ndarray, pair: BoxPair) -> float:
    """Returns the maximum correlation of the object `pair` in `second_gray` with `first_gray` near its box there."""
    template_size = pair.second[2:] - pair.second[:2] + 2
    search_window = _crop_blurred(first_gray, pair.first, template_size + 2 * int(2 + 0.1 * template_size.min()))
    template = _crop_blurred(second_gray, pair.second, template_size)
    if template.std() > 1:
        return float(cv2.matchTemplate(search_window, template, cv2.TM_CCOEFF_NORMED).max())
    # The correlation with a uniform template is undefined, so it matches any uniform window.
    return float(search_window.std() < 3)


def _match_boxes(first_xyxy: np.ndarray, second_xyxy: np.ndarray) -> tuple[list[BoxPair], list[np.ndarray]]:
    """Matches boxes one to one, greedily in descending order of IoU. Returns the pairs and the unmatched boxes."""
    overlaps = find_overlaps(to_cxcywh(first_xyxy), to_cxcywh(second_xyxy))
    order = np.argsort(-overlaps.ious, kind="stable")[: np.count_nonzero(overlaps.ious >= MIN_IOU)]
    unmatched_first = set(range(len(first_xyxy)))
    unmatched_second = set(range(len(second_xyxy)))
    pairs = []
    for first_index, second_index in np.column_stack(overlaps[:2])[order].tolist():
        if first_index in unmatched_first and second_index in unmatched_second:
            unmatched_first.remove(first_index)
            unmatched_second.remove(second_index)
            pairs.append(BoxPair(first_xyxy[first_index], second_xyxy[second_index]))
    return pairs, [*second_xyxy[sorted(unmatched_second)], *first_xyxy[sorted(unmatched_first)]]


def _sample_pairs(pairs: list[BoxPair], change_detector: ChangeDetector) -> tuple[list[BoxPair], float]:
    """Returns the pairs whose pixels are compared, and the number of pairs that each represents.

    `pairs` are ordered by overlap, so evenly spaced ones are a stratified sample.
    """
    if len(pairs) <= MAX_EXHAUSTIVE_COUNT:
        return pairs, 1
    comparable_mask = change_detector.comparable_mask
    centers = np.array([pair.second for pair in pairs]).reshape(-1, 2, 2).mean(1)
    indices = np.flatnonzero(((centers >= 0) & (centers < comparable_mask.shape[::-1])).all(1))
    columns, rows = centers[indices].astype(int).T
    visible = indices[comparable_mask[rows, columns]]
    sample = visible[np.linspace(0, len(visible) - 1, min(SAMPLE_SIZE, len(visible))).astype(int)]
    return [pairs[index] for index in sample], len(visible) / max(len(sample), 1)


def _has_subtle_motion(overlay: Overlay, pair: BoxPair) -> bool:
    """Returns whether the pixels confirm a displacement of `pair` that is too small for the change detector."""
    if pair.displacement < MIN_DISPLACEMENT or not is_small_box(pair.second, overlay):
        return False
    size = pair.second[2:] - pair.second[:2]
    template = _crop_blurred(overlay.fixed_gray, pair.second, size)

    def compute_error(box_xyxy: np.ndarray) -> float:
        crop = _crop_blurred(overlay.moving_gray, box_xyxy, size)
        return 1 - cv2.matchTemplate(crop, template, cv2.TM_CCOEFF_NORMED)[0, 0]

    return bool(compute_error(pair.first) < 0.5 * compute_error(pair.second))


def _crop_blurred(pixels: np.ndarray, box_xyxy: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Returns a blurred crop of `pixels` with `size`, around the center of `box_xyxy`."""
    center = box_xyxy.reshape(2, 2).mean(0) - 0.5
    crop = cv2.getRectSubPix(pixels, np.ceil(size).astype(int).clip(3).tolist(), center.tolist())
    return cv2.GaussianBlur(crop.astype(np.float32), (0, 0), 1)


def _is_large_and_aligned(overlay: Overlay, pair: BoxPair) -> bool:
    if is_small_box(pair.second, overlay):
        return False
    box_mask = np.zeros(overlay.shape, bool)
    box_mask[overlay.get_cell_slices(pair.second)] = True
    return overlay.compute_correlation(box_mask & overlay.common_mask) >= 0.45
