"""Classifies two aligned images as the same image, as overlapping views of one scene, or as sharing a pasted region.

Keypoint matches alone are weak evidence: a fixed camera repeats its background, and one object looks similar in
independent images.
"""

from itertools import islice
from typing import Literal, NamedTuple, get_args

import cv2
import numpy as np

from synthtrial.duplicates.align import RELIABLE_INLIER_COUNT, Alignment, project_boxes, refine_alignment
from synthtrial.duplicates.changes import ChangeDetector
from synthtrial.duplicates.features import Features
from synthtrial.duplicates.objects import MAX_EXHAUSTIVE_COUNT, compare_objects
from synthtrial.duplicates.overlay import CELL_SIZE, MIN_CONTRAST, Overlay

MatchKind = Literal["same_picture", "overlap", "pasted"]
MATCH_KINDS: tuple[MatchKind, ...] = get_args(MatchKind)  # in descending order of severity
MIN_REGION_CELL_COUNT = 120  # about 1% of an image of the full working size
MIN_CELL_CORRELATION = 0.7  # for a cell to count as matching
STATIC_CAMERA_CORRELATION = 0.97  # the typical local correlation of two images from a camera that did not move
# The matching cells that a scene needs without reliable inliers. In a tiny image, one shape's contour is much of it.
MIN_SCENE_CELL_COUNT = 300


class Verdict(NamedTuple):
    """The classification of a pair of images."""

    kind: MatchKind | None  # None for a shared background with different objects, which is no match
    evidence: str
    is_copy: bool = False  # whether the entire images agree in every region

    @property
    def rank(self) -> int:
        """The sort key by severity: 0 for the most severe kind."""
        return (*MATCH_KINDS, None).index(self.kind)


SHARED_BACKGROUND = Verdict(None, "a shared background")


class Agreement(NamedTuple):
    """How well two images agree in a set of cells."""

    correlation: float
    matching_fraction: float  # the matching cells, as a fraction of that set
    coverage: float  # the matching cells, as a fraction of the smaller image


def classify_pair(
    query: Features, reference: Features, alignment: Alignment, has_shared_background: bool = False
) -> Verdict | None:
    """Returns the verdict on `query` and `reference` under `alignment`, or None if they have nothing in common.

    `has_shared_background` is True if another alignment has shown that. Only an object can then be a pasted region.
    """
    if min(*query.gray.shape, *reference.gray.shape) < 4 * CELL_SIZE:
        return None
    overlay = Overlay(query, reference, alignment.homography)
    if not overlay.textured_mask.any():
        return None
    global_verdict = _classify_globally(overlay, alignment)
    if (global_verdict and global_verdict.kind) or not alignment.inlier_count:
        return global_verdict

    has_shared_background = has_shared_background or global_verdict is not None
    region = _find_largest_matching_region(overlay)
    region_verdict = _classify_region(overlay, region, query, reference, has_shared_background)
    if not region_verdict and MIN_REGION_CELL_COUNT / 2 < region.sum() < 0.2 * region.size:
        # A small region has few keypoints, whose fit may be too inaccurate to show that its pixels are copied.
        cells = np.argwhere(region)[:, ::-1]
        box_xyxy = CELL_SIZE * np.concatenate([np.quantile(cells, 0.1, axis=0), np.quantile(cells, 0.9, axis=0) + 1])
        reference_xyxy = project_boxes(overlay.to_reference, box_xyxy[None])[0]
        refined = refine_alignment(alignment, query, reference, reference_xyxy)
        if refined:
            overlay = Overlay(query, reference, refined.homography)
            region = _find_largest_matching_region(overlay)
            region_verdict = _classify_region(overlay, region, query, reference, has_shared_background)
    if region_verdict and region_verdict.kind:
        return region_verdict
    return global_verdict or region_verdict


def _measure_agreement(overlay: Overlay, mask: np.ndarray) -> Agreement:
    matching_count = int((mask & (overlay.local_correlation > MIN_CELL_CORRELATION)).sum())
    return Agreement(
        correlation=overlay.compute_correlation(mask),
        matching_fraction=matching_count / max(1, mask.sum()),
        coverage=matching_count / overlay.smaller_cell_count,
    )


def _classify_globally(overlay: Overlay, alignment: Alignment) -> Verdict | None:
    """Returns the verdict on the entire common region of `overlay`, or None if it does not agree."""
    overall = _measure_agreement(overlay, overlay.textured_mask)
    if overall.correlation < 0.5:
        return None
    # Noise and strong compression mask faint texture, so a copy is judged by the cells above the noise level.
    noise = min(float(np.quantile(overlay.max_contrast[overlay.common_mask], 0.25)), 3 * MIN_CONTRAST)
    salient_mask = overlay.textured_mask & (overlay.max_contrast > max(2 * noise, 2 * MIN_CONTRAST))
    salient = _measure_agreement(overlay, salient_mask)
    is_reliable = alignment.inlier_count >= RELIABLE_INLIER_COUNT
    if is_reliable or salient.coverage >= 0.3:
        has_copied_pixels = salient.correlation >= 0.85 and salient.matching_fraction >= 0.75
    else:
        has_copied_pixels = (
            not alignment.inlier_count and salient.correlation >= 0.97 and salient.matching_fraction >= 0.9
        )
    is_contained = overlay.overlap_fraction >= 0.8
    has_copied_pixels = has_copied_pixels and salient.coverage >= (0.02 if is_contained else 0.05)
    min_coverage = 0.15 if is_reliable else max(0.3, MIN_SCENE_CELL_COUNT / overlay.smaller_cell_count)
    is_same_scene = overall.correlation >= 0.6 and overall.matching_fraction >= 0.4 and overall.coverage >= min_coverage
    if not has_copied_pixels and not is_same_scene:
        return None

    change_detector = ChangeDetector(overlay, overlay.common_mask & (overlay.local_correlation > MIN_CELL_CORRELATION))
    is_static_camera = bool(
        salient_mask.any() and np.median(overlay.local_correlation[salient_mask]) >= STATIC_CAMERA_CORRELATION
    )
    comparison = compare_objects(change_detector, is_static_camera)
    if comparison == "different" or (comparison == "out of view" and not has_copied_pixels):
        return SHARED_BACKGROUND
    evidence = f"{overlay.overlap_fraction:.0%} in common, with correlation {overall.correlation:.2f}"
    if has_copied_pixels and is_contained and comparison != "moved":
        is_copy = overlay.is_full_overlap and not change_detector.has_any_change()
        return Verdict("same_picture", evidence, is_copy)
    return Verdict("overlap", evidence)


def _find_largest_matching_region(overlay: Overlay) -> np.ndarray:
    """Returns the mask of the largest connected component of highly correlated cells."""
    is_matching = overlay.common_mask & (overlay.local_correlation > 0.9) & (overlay.min_contrast > MIN_CONTRAST / 2)
    closed = cv2.morphologyEx(is_matching.astype(np.uint8), cv2.MORPH_CLOSE, np.ones((3, 3)))
    component_count, components, statistics, _ = cv2.connectedComponentsWithStats(closed, connectivity=4)
    largest = 1 + statistics[1:, cv2.CC_STAT_AREA].argmax() if component_count > 1 else 1
    return components == largest


def _classify_region(
    overlay: Overlay, region: np.ndarray, query: Features, reference: Features, has_shared_background: bool
) -> Verdict | None:
    """Returns a verdict if the mask `region` is a copy, and otherwise None.

    A copy is a solid region that agrees more closely than two real images of an object do, in a context that differs.
    """
    if region.sum() < MIN_REGION_CELL_COUNT:
        return None
    correlation = float(np.median(overlay.local_correlation[region]))
    if correlation < 0.97:
        return None
    hull = np.zeros(region.shape, np.uint8)
    cv2.fillConvexPoly(hull, cv2.convexHull(np.argwhere(region)[:, ::-1].astype(np.int32)), 1)
    context_mask = overlay.common_mask & (cv2.dilate(hull, np.ones((5, 5))) == 0)
    core_mask = cv2.erode(region.astype(np.uint8), np.ones((3, 3))) > 0
    hull_correlations = overlay.local_correlation[overlay.textured_mask & (hull > 0)]
    context_correlations = overlay.local_correlation[overlay.textured_mask & context_mask]
    if core_mask.sum() < MIN_REGION_CELL_COUNT / 4 or not len(hull_correlations) or not len(context_correlations):
        return None
    if (hull_correlations > 0.8).mean() < 0.88 or (context_correlations > 0.5).mean() > 0.15:
        return None

    # Copied pixels differ by one tone curve. In a second image of a flat printed surface, the illumination differs.
    moving = overlay.to_cells(overlay.moving_gray)
    fixed = overlay.to_cells(overlay.fixed_gray)
    powers = np.stack([np.ones_like(moving), moving / 255, (moving / 255) ** 2], axis=-1).astype(float)
    residual = np.abs(powers @ np.linalg.lstsq(powers[core_mask], fixed[core_mask])[0] - fixed)
    if residual[core_mask].mean() > 1 + 0.02 * fixed[core_mask].std():
        return None
    moving_energy, fixed_energy, cross_energy = (
        energy[core_mask].sum() for energy in overlay.compute_band_energies(0.6, 1.2)
    )
    if cross_energy < 0.89 * np.sqrt(moving_energy * fixed_energy):
        return None

    is_unlabeled = overlay.mask_boxes(overlay.reference_objects)[region].mean() < 0.5
    if is_unlabeled and (has_shared_background or not _has_unchanged_object(overlay, region, hull)):
        # The region may be a background that both share, or a caption that a camera adds to every image.
        is_same_scene = (
            has_shared_background or np.median(residual[context_mask]) < 15 or _has_same_coarse_pixels(query, reference)
        )
        if is_same_scene or region.mean() < 0.03 or overlay.is_at_both_borders(region):
            return Verdict(None, "a part of the background")
    return Verdict("pasted", f"a part of {region.mean():.0%} in common, with correlation {correlation:.2f}")


def _has_unchanged_object(overlay: Overlay, region: np.ndarray, hull: np.ndarray) -> bool:
    """Returns whether an object of the reference image lies mostly in `hull` and is the same in both images."""

    def is_in_hull(box_xyxy: np.ndarray) -> bool:
        cells = hull[overlay.get_cell_slices(box_xyxy)] > 0
        return bool(cells.size and cells.mean() > 0.7)

    change_detector = ChangeDetector(overlay, region)
    boxes = islice(filter(is_in_hull, overlay.reference_objects), MAX_EXHAUSTIVE_COUNT)
    # None means that a box is not comparable, which is no evidence.
    return any(change_detector.detect_change(box_xyxy) is False for box_xyxy in boxes)


def _has_same_coarse_pixels(query: Features, reference: Features) -> bool:
    query_pixels = cv2.resize(query.gray, (32, 32), interpolation=cv2.INTER_AREA)
    reference_pixels = cv2.resize(reference.gray, (32, 32), interpolation=cv2.INTER_AREA)
    return bool(np.median(cv2.absdiff(query_pixels, reference_pixels)) < 5)
