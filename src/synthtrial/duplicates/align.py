"""Estimates homographies from the pixels of a query image to those of a reference image."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from synthtrial.core.homography import project_points
from synthtrial.duplicates.features import Features

MIN_INLIER_COUNT = 6
MIN_REGION_INLIER_COUNT = 3
RELIABLE_INLIER_COUNT = 15  # Fewer inliers can be the corners of any two simple shapes.
REFINEMENT_MARGIN = 6  # pixels
INLIER_THRESHOLD = 2.0  # pixels of reprojection error


class Alignment(NamedTuple):
    """A 3 x 3 homography from the query to the reference, and the number of keypoint matches that support it."""

    homography: np.ndarray
    inlier_count: int = 0

    @property
    def is_flipped(self) -> bool:
        """Whether the homography includes a reflection."""
        return bool(np.linalg.det(self.homography) < 0)


def align_by_pose(query: Features, reference: Features, pose: int) -> Alignment:
    """Returns the alignment of all of `query` with all of `reference`, after `shortlist.apply_pose` with `pose`."""
    pose_matrix = np.diag([-1.0 if pose & 2 else 1.0, -1.0 if pose & 1 else 1.0, 1.0])
    if pose & 4:
        pose_matrix = pose_matrix[[1, 0, 2]]
    return Alignment(_map_from_unit_square(reference) @ pose_matrix @ np.linalg.inv(_map_from_unit_square(query)))


def align_by_keypoints(query: Features, reference: Features, is_flipped: bool) -> Iterator[Alignment]:
    """Yields alignments of `query`, flipped if `is_flipped`, with `reference`.

    The best fit of the keypoint matches comes first. Fits of its outliers follow, because a shared background can
    dominate the matches of a pasted region.
    """
    if min(len(query.keypoints), len(reference.keypoints)) < MIN_INLIER_COUNT:
        return
    source, target, is_distinctive = _match_keypoints(query, reference, is_flipped)
    is_outlier = np.ones(len(source), bool)
    for alignment in _align_by_ransac(source[is_distinctive, :2], target[is_distinctive, :2], query, is_flipped):
        yield alignment
        if alignment.inlier_count >= RELIABLE_INLIER_COUNT:
            errors = _compute_reprojection_errors(alignment.homography, source[:, :2], target[:, :2])
            is_outlier &= errors > 3 * INLIER_THRESHOLD
    region_alignment = _align_small_region(source[is_outlier], target[is_outlier], query, reference, is_flipped)
    if region_alignment:
        yield region_alignment


def is_same_alignment(first: Alignment, second: Alignment, query: Features) -> bool:
    """Returns whether `first` and `second` map each corner of `query` to within half a pixel of each other."""
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * query.gray.shape[::-1]
    errors = _compute_reprojection_errors(first.homography, corners, project_points(corners, second.homography))
    return bool(errors.max() < 0.5)


def refine_alignment(
    alignment: Alignment, query: Features, reference: Features, reference_xyxy: np.ndarray
) -> Alignment | None:
    """Refines `alignment` of `query` by maximizing the correlation (ECC) in the box `reference_xyxy` of `reference`.

    Returns None if the optimization does not converge, the correlation stays low, or the result is implausible.
    """
    left, top, right, bottom = reference_xyxy.astype(int).clip(0)
    template = reference.gray[top:bottom, left:right]
    reference_to_template = np.array([[1, 0, -left], [0, 1, -top], [0, 0, 1]])
    template_to_window = np.array([[1, 0, REFINEMENT_MARGIN], [0, 1, REFINEMENT_MARGIN], [0, 0, 1]])
    query_to_window = template_to_window @ reference_to_template @ alignment.homography
    window_size = [length + 2 * REFINEMENT_MARGIN for length in template.shape[::-1]]
    window = warp_gray(query.gray, query_to_window, compute_scale(alignment.homography, query), window_size)
    initial_warp = template_to_window[:2].astype(np.float32)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 1e-4)
    try:
        correlation, refined_warp = cv2.findTransformECC(
            template.astype(np.float32), window, initial_warp, cv2.MOTION_AFFINE, criteria
        )
    except cv2.error:  # OpenCV raises if the optimization does not converge.
        return None
    homography = np.linalg.inv(np.vstack([refined_warp, [0, 0, 1]]) @ reference_to_template) @ query_to_window
    if correlation > 0.9 and _is_plausible(homography, query, alignment.is_flipped):
        return Alignment(homography, alignment.inlier_count)
    return None


def warp_gray(gray: np.ndarray, homography: np.ndarray, scale: float, size: Sequence[int]) -> np.ndarray:
    """Returns `gray` warped by `homography` into a float image of `size`, anti-aliased for its `scale`."""
    source: np.ndarray = gray.astype(np.float32)
    if scale < 0.8:
        source = cv2.GaussianBlur(source, (0, 0), 0.45 * np.sqrt(scale**-2 - 1))
    return cv2.warpPerspective(source, homography, size, borderMode=cv2.BORDER_REPLICATE)


def compute_scale(homography: np.ndarray, features: Features) -> float:
    """Returns the linear scale factor of `homography` at the center of the image `features`."""
    return float(np.sqrt(abs(np.linalg.det(_compute_jacobian(homography, features)))))


def project_boxes(homography: np.ndarray, boxes_xyxy: np.ndarray) -> np.ndarray:
    """Returns the xyxy bounding boxes of `boxes_xyxy` after `homography`."""
    corners = boxes_xyxy[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2)
    quadrilaterals = project_points(corners, homography).reshape(-1, 4, 2)
    return np.hstack([quadrilaterals.min(1), quadrilaterals.max(1)])


def _map_from_unit_square(features: Features) -> np.ndarray:
    """Returns the homography from the unit square around the origin to the pixels of `features`."""
    height, width = features.gray.shape
    return np.array([[width, 0, (width - 1) / 2], [0, height, (height - 1) / 2], [0, 0, 1]])


def _match_keypoints(
    query: Features, reference: Features, is_flipped: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the matched keypoints of `query` and of `reference`, and whether each match passes the ratio test."""
    query_descriptors = query.get_descriptors(is_flipped).astype(np.float32)
    reference_descriptors = reference.descriptors.astype(np.float32)
    # These are integers below 2**24, so the float32 sums are exact in any order.
    partial_squares = query_descriptors @ (-2 * reference_descriptors.T)
    partial_squares += (reference_descriptors**2).sum(1)
    rows = np.arange(len(query_descriptors))
    nearest_indices = partial_squares.argmin(1)
    nearest_squares = partial_squares[rows, nearest_indices]
    partial_squares[rows, nearest_indices] = np.inf
    query_squares = (query_descriptors**2).sum(1)
    nearest_distances = np.sqrt(nearest_squares + query_squares)
    second_distances = np.sqrt(partial_squares.min(1) + query_squares)
    # Of the query keypoints that have the same nearest neighbor, only the closest is retained.
    min_distances = np.full(len(reference_descriptors), np.inf)
    np.minimum.at(min_distances, nearest_indices, nearest_distances)
    is_match = (nearest_distances == min_distances[nearest_indices]) & (nearest_distances < 0.95 * second_distances)
    is_distinctive = nearest_distances < 0.8 * second_distances
    return query.keypoints[is_match], reference.keypoints[nearest_indices[is_match]], is_distinctive[is_match]


def _align_by_ransac(source: np.ndarray, target: np.ndarray, query: Features, is_flipped: bool) -> Iterator[Alignment]:
    """Yields the plausible RANSAC fits from the points `source` to `target`, and then those of their outliers."""
    # SIFT repeats a keypoint for each of its orientations, which is no additional evidence.
    unique_matches = np.unique(np.hstack([source, target]), axis=0)
    source = unique_matches[:, :2].copy()
    target = unique_matches[:, 2:].copy()
    for _ in range(2):
        if len(source) < MIN_INLIER_COUNT:
            return
        affine_rows, _ = cv2.estimateAffine2D(source, target, ransacReprojThreshold=INLIER_THRESHOLD, maxIters=1000)
        if affine_rows is None:
            return
        affine = np.vstack([affine_rows, [0, 0, 1]])
        errors = _compute_reprojection_errors(affine, source, target)
        inlier_count = int((errors < INLIER_THRESHOLD).sum())
        if inlier_count < MIN_INLIER_COUNT:
            return
        if _is_plausible(affine, query, is_flipped):
            yield Alignment(affine, inlier_count)
            # Camera motion needs a perspective transform.
            perspective = None
            if inlier_count >= 2 * MIN_INLIER_COUNT:
                perspective, _ = cv2.findHomography(source, target, cv2.RANSAC, INLIER_THRESHOLD, maxIters=300)
            if perspective is not None and _is_plausible(perspective, query, is_flipped):
                perspective_errors = _compute_reprojection_errors(perspective, source, target)
                perspective_inlier_count = int((perspective_errors < INLIER_THRESHOLD).sum())
                if perspective_inlier_count > 1.05 * inlier_count:
                    yield Alignment(perspective, perspective_inlier_count)
                    errors = np.minimum(errors, perspective_errors)
        is_outlier = errors > 3 * INLIER_THRESHOLD
        source = source[is_outlier]
        target = target[is_outlier]


def _align_small_region(
    source: np.ndarray, target: np.ndarray, query: Features, reference: Features, is_flipped: bool
) -> Alignment | None:
    """Fits a similarity to a few nearby matches from the keypoints `source` to `target`, and refines it on the pixels.

    The matches must agree in position, scale and orientation. Points are complex numbers here, so that a scaling with
    a rotation is one complex factor.
    """
    if not len(source):
        return None
    source_basis = np.array([-1 if is_flipped else 1, 1j])
    source_points = source[:, :2] @ source_basis
    target_points = target[:, :2] @ [1, 1j]
    source_angles = 180 - source[:, 3] if is_flipped else source[:, 3]
    factors = target[:, 2] / source[:, 2] * np.exp(1j * np.radians(target[:, 3] - source_angles))
    # Row i has the offsets from target point i to the others, as predicted by match i.
    offsets = (source_points[None] - source_points[:, None]) * factors[:, None]
    is_consistent = np.abs(target_points[:, None] + offsets - target_points[None]) < 2 + 0.2 * np.abs(offsets)
    is_consistent &= np.abs(factors[None] / factors[:, None] - 1) < 0.4
    is_consistent &= np.abs(offsets) < 0.3 * max(reference.gray.shape)
    is_inlier = is_consistent[is_consistent.sum(1).argmax()]
    source_points = source_points[is_inlier]
    target_points = target_points[is_inlier]
    if len(np.unique(source_points)) < MIN_REGION_INLIER_COUNT:
        return None
    centered_source = source_points - source_points.mean()
    centered_target = target_points - target_points.mean()
    factor = np.vdot(centered_source, centered_target) / np.vdot(centered_source, centered_source)
    if not 1 / 8 < abs(factor) < 8:
        return None
    columns = np.array([*(factor * source_basis), target_points.mean() - factor * source_points.mean()])
    homography = np.array([columns.real, columns.imag, [0, 0, 1]])
    alignment = Alignment(homography, min(len(source_points), RELIABLE_INLIER_COUNT - 1))

    # The refinement is limited to the box around the inliers, because the region may end just beyond them.
    inlier_positions = target[is_inlier, :2]
    box_xyxy = np.concatenate([inlier_positions.min(0) - 3, inlier_positions.max(0) + 4])
    return refine_alignment(alignment, query, reference, box_xyxy)


def _compute_reprojection_errors(homography: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    return np.linalg.norm(project_points(source, homography) - target, axis=1)


def _compute_jacobian(homography: np.ndarray, features: Features) -> np.ndarray:
    """Returns the 2 x 2 linear approximation of `homography` at the center of the image `features`."""
    points = np.array(features.gray.shape[::-1]) / 2 + [[0, 0], [1, 0], [0, 1]]
    center, *neighbors = project_points(points, homography)
    return np.array(neighbors).T - center[:, None]


def _is_plausible(homography: np.ndarray, query: Features, is_flipped: bool) -> bool:
    """Returns whether `homography` has moderate perspective, scale and anisotropy, and flips only if `is_flipped`."""
    height, width = query.gray.shape
    corner_depths = np.array([[0, 0, 1], [width, 0, 1], [0, height, 1], [width, height, 1]]) @ homography[2]
    if not np.isfinite(homography).all() or corner_depths.min() < corner_depths.max() / 3:
        return False
    jacobian = _compute_jacobian(homography, query)
    max_scale, min_scale = np.linalg.svd(jacobian, compute_uv=False)
    has_plausible_scale = 1 / 8 < min_scale <= max_scale < min(8, 2.5 * min_scale)
    return bool(has_plausible_scale and (np.linalg.det(jacobian) < 0) == is_flipped)
