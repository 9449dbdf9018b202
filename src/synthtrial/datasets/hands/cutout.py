"""Segments a hand and its forearm in a real image, guided by the 21 landmarks from MediaPipe."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

from synthtrial.core.boxes import Floats
from synthtrial.core.homography import project_points
from synthtrial.core.pixels import Pixels
from synthtrial.datasets.imaging.labeled_image import build_similarity, compute_soft_alpha, warp_pixels
from synthtrial.datasets.imaging.segmentation import Mask, create_disk_kernel, run_grabcut

# The indices of the landmarks.
WRIST = 0
THUMB = [1, 2, 3, 4]
KNUCKLES = [5, 9, 13, 17]
MIDDLE_KNUCKLE = 9
FINGERS = [list(range(knuckle, knuckle + 4)) for knuckle in KNUCKLES]

# A hand is segmented in a square crop, with the wrist at its center and the forearm pointing down.
PALM_LENGTH = 100  # pixels in the crop
CROP_SIZE = 460
CROP_CENTER = np.full(2, CROP_SIZE / 2)
SEGMENTATION_STRIDE = 2  # The mask is computed at half the resolution of the crop.
SAMPLE_STRIDE = 5
SIDE_MARGIN = 30  # pixels beside the hand, into which the extended forearm widens
MIN_SOURCE_PALM_LENGTH = 24  # pixels in the source image
MIN_FOREARM_LENGTH = 0.3  # in palm lengths
MAX_FOREARM_LENGTH = 1.5
MIN_SKIN_FRACTION = 0.8  # of the skeleton. A held object may occlude the rest, and must not be pasted without a label.
MAX_OVERFLOW_FRACTION = 0.12  # of the mask's boundary, which reaches the limit of the region that a hand can occupy


@dataclass(frozen=True, eq=False)
class HandCutout:
    """A segmented hand, scaled to `PALM_LENGTH`, with its forearm pointing down."""

    rgba: Pixels  # The last row is a cross section of the forearm.
    landmarks: Floats  # shape (21, 2), in the coordinates of `rgba`
    source_brightness: float  # the mean intensity of the source image

    @cached_property
    def thumb_mask(self) -> Mask:
        """The mask of the thumb, including its base down to the wrist."""
        shape = self.rgba.shape
        return (
            _draw_polylines(shape, [self.landmarks[THUMB[1:]]], 0.27 * PALM_LENGTH)
            | _draw_polylines(shape, [self.landmarks[THUMB[1:3]]], 0.32 * PALM_LENGTH)
            | _draw_polylines(shape, [self.landmarks[[WRIST, *THUMB[:2]]]], 0.45 * PALM_LENGTH)
        )

    @cached_property
    def sample_points(self) -> tuple[Floats, NDArray[np.bool_]]:
        """A grid of points on the hand above the wrist, and whether each is on the thumb."""
        wrist_row = int(self.landmarks[WRIST, 1])
        rows, columns = np.nonzero(self.rgba[:wrist_row:SAMPLE_STRIDE, ::SAMPLE_STRIDE, 3] > 127)
        points = np.column_stack([columns, rows]) * SAMPLE_STRIDE
        return points.astype(float), self.thumb_mask[points[:, 1], points[:, 0]] > 0


def extract_hand(source_pixels: Pixels, normalized_landmarks: Floats) -> HandCutout | None:
    """Returns the cutout of the hand at `normalized_landmarks`, which have shape (21, 2), in `source_pixels`.

    The result is None unless the hand and a part of the forearm separate cleanly from the background.
    """
    source_landmarks = normalized_landmarks * source_pixels.shape[1::-1]
    palm_axis = source_landmarks[MIDDLE_KNUCKLE] - source_landmarks[WRIST]
    palm_width = np.hypot(*source_landmarks[KNUCKLES[0]] - source_landmarks[KNUCKLES[-1]])
    # A palm that points at the camera is foreshortened, but its width is not.
    palm_length = max(np.hypot(*palm_axis), 1.35 * palm_width)
    if palm_length < MIN_SOURCE_PALM_LENGTH:
        return None

    def crop_hand(radians: float) -> tuple[np.ndarray, Mask, Floats]:
        """Returns the crop rotated by `radians`, the mask of its pixels inside the source, and its landmarks."""
        size = (CROP_SIZE, CROP_SIZE)
        homography = build_similarity(source_landmarks[WRIST], CROP_CENTER, PALM_LENGTH / palm_length, radians)
        valid_mask = warp_pixels(np.ones(source_pixels.shape[:2], np.uint8), homography, size, cv2.BORDER_CONSTANT)
        return warp_pixels(source_pixels, homography, size), valid_mask, project_points(source_landmarks, homography)

    palm_angle = -np.arctan2(palm_axis[0], -palm_axis[1])
    wrist_angle = _estimate_wrist_angle(*crop_hand(palm_angle))
    pixels, valid_mask, landmarks = crop_hand(palm_angle + wrist_angle)
    mask = _segment_hand(pixels, valid_mask, landmarks)
    if mask is None:
        return None
    end_row = _find_forearm_end(mask, valid_mask)
    if end_row is None:
        return None
    mask[end_row:] = mask[end_row - 1]
    rgba = np.dstack([pixels, np.rint(compute_soft_alpha(mask, 2.5) * 255).astype(np.uint8)])
    mask_left, mask_top, mask_width, _ = cv2.boundingRect(mask)
    left = max(mask_left - SIDE_MARGIN, 0)
    top = max(mask_top - 2, 0)
    right = mask_left + mask_width + SIDE_MARGIN
    return HandCutout(rgba[top:end_row, left:right].copy(), landmarks - (left, top), float(source_pixels.mean()))


def _draw_polylines(shape: tuple[int, ...], polylines: list[Floats], width: float) -> Mask:
    mask = np.zeros(shape[:2], np.uint8)
    cv2.polylines(mask, [np.rint(points).astype(np.int32) for points in polylines], False, (1,), max(1, round(width)))
    return mask


def _draw_skeleton(shape: tuple[int, ...], landmarks: Floats, width: float) -> Mask:
    mask = _draw_polylines(shape, [landmarks[[WRIST, *digit]] for digit in (THUMB, *FINGERS)], width)
    palm = cv2.convexHull(np.rint(landmarks[[WRIST, THUMB[0], *KNUCKLES]]).astype(np.int32))
    return np.asarray(cv2.fillConvexPoly(mask, palm, (1,)), np.uint8)


def _draw_palm_base(shape: tuple[int, ...], landmarks: Floats, palm_length: float) -> Mask:
    """Returns the mask of the lower half of the palm's axis, from which the skin color is sampled."""
    lower_half = np.linspace(landmarks[WRIST], landmarks[MIDDLE_KNUCKLE], 3)[:2]
    return _draw_polylines(shape, [lower_half], 0.25 * palm_length)


def _compute_skin_distance(pixels: np.ndarray, skin_mask: Mask) -> np.ndarray:
    """Returns the CIELAB distance of `pixels` from the median color in `skin_mask`, with lightness down-weighted."""
    lab = cv2.cvtColor(pixels, cv2.COLOR_RGB2LAB).astype(np.float32)
    return np.asarray(np.linalg.norm((lab - np.median(lab[skin_mask > 0], axis=0)) * (0.25, 1, 1), axis=2))


def _find_pale_pixels(pixels: np.ndarray, skin_mask: Mask) -> NDArray[np.bool_]:
    """Returns where `pixels` are lighter and much less saturated than in `skin_mask`, like a wall between fingers."""
    lab = cv2.cvtColor(pixels, cv2.COLOR_RGB2LAB).astype(np.float32)
    lightness = lab[..., 0]
    chroma = np.hypot(lab[..., 1] - 128, lab[..., 2] - 128)
    return (lightness > np.median(lightness[skin_mask > 0])) & (chroma < 0.35 * np.median(chroma[skin_mask > 0]))


def _estimate_wrist_angle(pixels: np.ndarray, valid_mask: Mask, landmarks: Floats) -> float:
    """Returns the rotation in radians that makes the forearm point down.

    The forearm is the band of skin color that starts at the wrist and has other colors on both sides.
    """
    skin_distance = _compute_skin_distance(pixels, _draw_palm_base(pixels.shape, landmarks, PALM_LENGTH)).clip(0, 25)

    def compute_band_distance(radians: float, offsets: list[float], default: float) -> float:
        grid = np.stack(np.meshgrid(offsets, np.linspace(0.25, 1.3, 22)), -1).reshape(-1, 2)
        x, y = project_points(grid, build_similarity(np.zeros(2), CROP_CENTER, PALM_LENGTH, -radians)).astype(int).T
        return float(np.average(np.append(skin_distance[y, x], default), weights=np.append(valid_mask[y, x], 1)))

    def compute_cost(radians: float) -> float:
        side_distance = compute_band_distance(radians, [-0.6, -0.5, 0.5, 0.6], 0)
        center_distance = compute_band_distance(radians, [-0.2, -0.1, 0, 0.1, 0.2], 25)
        return center_distance - 0.5 * side_distance + 2 * radians**2

    return float(min(np.radians(np.arange(-80, 81, 4)), key=compute_cost))


def _segment_hand(pixels: np.ndarray, valid_mask: Mask, landmarks: Floats) -> Mask | None:
    """Returns the GrabCut mask of the hand and forearm in the crop `pixels`, or None if the mask is unreliable."""
    reduced_size = (CROP_SIZE // SEGMENTATION_STRIDE,) * 2
    pixels = cv2.resize(pixels, reduced_size, interpolation=cv2.INTER_AREA)
    valid_mask = cv2.resize(valid_mask, reduced_size, interpolation=cv2.INTER_AREA)
    landmarks = landmarks / SEGMENTATION_STRIDE
    palm_length = PALM_LENGTH / SEGMENTATION_STRIDE
    shape = pixels.shape

    def draw_region(finger_width: float, arm_width: float, arm_length: float) -> Mask:
        """Returns the mask of the skeleton and a straight forearm. The arguments are in palm lengths."""
        arm_axis = landmarks[WRIST] + np.array([(0, 0), (0, arm_length * palm_length)])
        arm_mask = _draw_polylines(shape, [arm_axis], arm_width * palm_length)
        return _draw_skeleton(shape, landmarks, finger_width * palm_length) | arm_mask

    palm_base = _draw_palm_base(shape, landmarks, palm_length)
    is_pale = _find_pale_pixels(pixels, palm_base)
    is_skin = (_compute_skin_distance(pixels, palm_base) < 22) & ~is_pale
    is_skeleton = draw_region(0.04, 0.1, 0.3) > 0
    if (is_skin & (valid_mask > 0))[is_skeleton].mean() < MIN_SKIN_FRACTION:
        return None
    probable_region = draw_region(0.2, 0.5, MAX_FOREARM_LENGTH + 0.6)
    possible_region = draw_region(0.7, 1.25, MAX_FOREARM_LENGTH + 0.6)
    trimap = np.select(
        [valid_mask == 0, is_skeleton & is_skin, probable_region > 0, possible_region > 0],
        [cv2.GC_PR_BGD, cv2.GC_FGD, cv2.GC_PR_FGD, cv2.GC_PR_BGD],
        cv2.GC_BGD,
    )
    trimap[(possible_region == 0) | is_pale] = cv2.GC_BGD
    foreground = run_grabcut(pixels, trimap.astype(np.uint8), 3)
    mask: Mask = cv2.morphologyEx(foreground, cv2.MORPH_OPEN, create_disk_kernel(2))
    # Creases and shadows between the fingers are dark, but they belong to the hand.
    mask |= cv2.morphologyEx(mask, cv2.MORPH_CLOSE, create_disk_kernel(5)) * draw_region(0.16, 0.2, 0.3)
    _, components = cv2.connectedComponents(mask, connectivity=4)
    mask &= components == components[shape[0] // 2, shape[1] // 2]
    if mask[is_skeleton].mean() < 0.93:
        return None

    row_count = round(shape[0] / 2 + MIN_FOREARM_LENGTH * palm_length)
    is_boundary = (mask - cv2.erode(mask, create_disk_kernel(1)))[:row_count] > 0
    is_at_limit = cv2.erode(possible_region, create_disk_kernel(2))[:row_count] == 0
    if is_at_limit[is_boundary].mean() > MAX_OVERFLOW_FRACTION:
        return None
    return (cv2.GaussianBlur(cv2.resize(mask * 255, (CROP_SIZE, CROP_SIZE)), (0, 0), 2) > 127).astype(np.uint8)


def _find_forearm_end(mask: Mask, valid_mask: Mask) -> int | None:
    """Returns the row down to which `mask` is one smooth band of a forearm's width, inside `valid_mask`.

    The result is None if that band is shorter than `MIN_FOREARM_LENGTH`.
    """
    first_row = round(CROP_SIZE / 2 + 0.15 * PALM_LENGTH)
    rows = range(first_row, round(CROP_SIZE / 2 + MAX_FOREARM_LENGTH * PALM_LENGTH), 5)
    end_row = first_row
    for previous_row, row in pairwise(rows):
        previous_columns = np.flatnonzero(mask[previous_row])
        columns = np.flatnonzero(mask[row])
        has_forearm_width = 0.35 * PALM_LENGTH < len(columns) < 0.92 * PALM_LENGTH
        if not (len(previous_columns) and has_forearm_width and valid_mask[row + 3, columns].all()):
            break
        has_gap = np.ptp(columns) >= len(columns)
        if has_gap or np.abs(columns[[0, -1]] - previous_columns[[0, -1]]).max() > 5:
            break
        end_row = row
    return end_row - 3 if end_row >= CROP_SIZE / 2 + MIN_FOREARM_LENGTH * PALM_LENGTH else None
