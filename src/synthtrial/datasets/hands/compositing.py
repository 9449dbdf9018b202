"""Composites a hand cutout into an image, so that it reaches in from the border and holds an object."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator

from synthtrial.core.boxes import Floats
from synthtrial.core.homography import project_points
from synthtrial.core.pixels import Pixels
from synthtrial.datasets.hands.cutout import FINGERS, PALM_LENGTH, SAMPLE_STRIDE, THUMB, WRIST, HandCutout
from synthtrial.datasets.imaging.labeled_image import (
    LabeledImage,
    blend_pixels,
    build_similarity,
    compute_soft_alpha,
    fill_polygons,
    warp_pixels,
)
from synthtrial.datasets.imaging.segmentation import Mask, segment_objects

CUTOUT_CANDIDATE_COUNT = 4  # for each image
DIRECTION_COUNT = 16  # for each cutout
SCORING_SIZE = 128  # pixels along the longer side, at which grips are scored
CONTACT_LANDMARKS = [THUMB[-1], *FINGERS[0][1::2], *FINGERS[1][1::2]]  # These should touch the object.
MAX_OCCLUDED_FRACTION = 0.25  # of any object


@dataclass(frozen=True, eq=False)
class Grip:
    """A placement of a cutout in an image."""

    cutout: HandCutout
    homography: Floats  # from the cutout to the image
    is_pinch: bool  # If True, the object occludes the fingers but not the thumb. Otherwise the hand is in front.

    @property
    def scale(self) -> float:
        """The scale factor of `homography`."""
        return float(np.hypot(*self.homography[0, :2]))


def add_hand(image: LabeledImage, cutouts: Sequence[HandCutout], rng: Generator) -> tuple[Pixels, int]:
    """Returns the pixels of `image` with a hand on its largest object, and the index of that hand in `cutouts`.

    `rng` samples the candidate grips, of which the one with the lowest cost is composited.
    """
    objects = segment_objects(image)
    image_size = np.array(image.size)
    polygons = [_build_inscribed_ellipse(label.xyxy) if polygon is None else polygon for label, polygon, _ in objects]
    if not polygons:
        # An image without objects gets an empty hand. Otherwise a hand would always indicate an object.
        polygons = [_build_inscribed_ellipse(np.tile(image_size, 2) * (0.35, 0.35, 0.65, 0.65))]
    pinch_options = [True, False] if objects and objects[0].polygon is not None else [False]

    candidates = []
    for cutout_index in rng.permutation(len(cutouts))[:CUTOUT_CANDIDATE_COUNT].tolist():
        cutout = cutouts[cutout_index]
        for homography in _sample_placements(cutout, polygons[0], image_size, rng):
            candidates += [(Grip(cutout, homography, is_pinch), cutout_index) for is_pinch in pinch_options]

    scale = SCORING_SIZE / image_size.max()
    downscale = np.diag([scale, scale, 1])
    mask_size = tuple(np.ceil(image_size * scale).astype(int).tolist())
    object_masks = np.array([fill_polygons([project_points(polygon, downscale)], mask_size) for polygon in polygons])
    costs = [
        _compute_cost(replace(grip, homography=downscale @ grip.homography), object_masks) for grip, _ in candidates
    ]
    grip, cutout_index = candidates[np.argmin(costs + rng.uniform(0, 0.1, len(costs)))]
    occluders = [polygon for _, polygon, is_part in objects if polygon is not None and not is_part]
    return _composite_hand(image, grip, occluders, rng), cutout_index


def _build_inscribed_ellipse(xyxy: Floats) -> Floats:
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    top_left, bottom_right = xyxy.reshape(2, 2)
    unit_circle = np.column_stack([np.cos(angles), np.sin(angles)])
    return (top_left + bottom_right) / 2 + (bottom_right - top_left) / 2 * unit_circle


def _sample_placements(cutout: HandCutout, target: Floats, image_size: Floats, rng: Generator) -> list[Floats]:
    """Returns homographies that put the thumb tip of `cutout` just inside the polygon `target`, from all directions.

    Each is flipped at random, which gives both left and right hands.
    """
    contour = target.astype(np.float32)
    object_size = np.sqrt(cv2.contourArea(contour))
    mean_side = np.sqrt(image_size.prod())
    min_palm_length = np.clip(1.3 * object_size, 0.05 * mean_side, 0.15 * mean_side)
    palm_length = np.clip(0.6 * object_size, min_palm_length, 0.27 * mean_side) * rng.uniform(0.9, 1.1)
    box_size = np.ptp(target, axis=0)
    center = target.min(0) + box_size / 2
    homographies = []
    for angle in (np.arange(DIRECTION_COUNT) + rng.random()) * 2 * np.pi / DIRECTION_COUNT:
        outward = np.array([-np.sin(angle), np.cos(angle)])
        ray = center + np.outer(np.linspace(np.hypot(*box_size) / 2, 0, 40), outward)
        entry = next((point for point in ray if cv2.pointPolygonTest(contour, point.tolist(), False) >= 0), center)
        contact_point = entry - outward * min(rng.uniform(0.2, 0.5) * palm_length, 0.3 * object_size)
        flip = np.diag([rng.choice([-1, 1]), 1, 1])
        thumb_tip = project_points(cutout.landmarks, flip)[THUMB[-1]]
        homographies.append(build_similarity(thumb_tip, contact_point, palm_length / PALM_LENGTH, angle) @ flip)
    return homographies


def _compute_cost(grip: Grip, object_masks: Mask) -> float:
    """Returns the cost of `grip`. `object_masks` has one mask for each object, of which the first is to be held.

    The cost is low if the hand and the wrist are visible, the fingers touch the first object, the objects are mostly
    unoccluded, and the visible arm is short.
    """
    _, height, width = object_masks.shape
    landmarks = grip.cutout.landmarks

    def locate_points(points: Floats) -> tuple[np.ndarray, np.ndarray]:
        """Returns whether each of the cutout's `points` is in the image, and whether it is on each object."""
        x, y = np.floor(project_points(points, grip.homography)).astype(int).T
        is_in_image = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        return is_in_image, object_masks[:, y % height, x % width] * is_in_image

    def compute_contact_fraction(points: Floats) -> float:
        _, is_on_object = locate_points(points)
        return is_on_object[0].mean()

    hand_points, is_on_thumb = grip.cutout.sample_points
    hand_in_image, hand_on_object = locate_points(hand_points)
    is_in_front = is_on_thumb if grip.is_pinch else np.ones_like(hand_in_image)
    arm_xs = np.linspace(-0.45, 0.45, 7) * PALM_LENGTH
    arm_ys = np.linspace(0, SCORING_SIZE / grip.scale, 48)
    arm_points = landmarks[WRIST] + np.stack(np.meshgrid(arm_xs, arm_ys), -1).reshape(-1, 2)
    arm_in_image, arm_on_object = locate_points(arm_points)
    wrist_in_image, _ = locate_points(landmarks[WRIST] + np.outer([0, 0.3, 0.6], (0, PALM_LENGTH)))

    hand_areas = hand_on_object[:, is_in_front].sum(1) * SAMPLE_STRIDE**2
    arm_areas = arm_on_object.sum(1) * arm_ys[1] * (arm_xs[1] - arm_xs[0])
    occluded_fractions = (hand_areas + arm_areas) * grip.scale**2 / object_masks.sum((1, 2)).clip(1)
    visible_fraction = (hand_in_image & (is_in_front | ~hand_on_object.any(0))).mean()
    # A thumb whose base is behind the object would appear detached from the hand.
    thumb_base_contact = compute_contact_fraction(landmarks[THUMB[:2]]) if grip.is_pinch else 0
    return float(
        10 * (occluded_fractions - MAX_OCCLUDED_FRACTION).clip(0).sum()
        + 3 * max(0.55 - visible_fraction, 0)
        + 0.8 * (1 - compute_contact_fraction(landmarks[CONTACT_LANDMARKS]))
        + 0.5 * (1 - wrist_in_image.mean())
        + 0.5 * arm_in_image.mean()
        + 5 * arm_on_object.any(0).mean()
        + 0.6 * thumb_base_contact
        + (0 if grip.is_pinch else 0.5)
    )


def _composite_hand(image: LabeledImage, grip: Grip, occluders: list[Floats], rng: Generator) -> Pixels:
    """Returns the pixels of `image` with `grip`. In a pinch, the polygons `occluders` are in front of the fingers."""
    rgba = _extend_forearm(grip.cutout.rgba, int(np.hypot(*image.size) / grip.scale), rng)
    colors = warp_pixels(rgba[..., :3], grip.homography, image.size).astype(np.float32)
    colors *= np.clip(np.sqrt(image.pixels.mean() / max(grip.cutout.source_brightness, 1)), 0.6, 1.3)
    alpha = warp_pixels(rgba[..., 3] / np.float32(255), grip.homography, image.size, cv2.BORDER_CONSTANT)
    if grip.is_pinch:
        thumb_alpha = compute_soft_alpha(grip.cutout.thumb_mask, 2.5)
        thumb_alpha = warp_pixels(thumb_alpha, grip.homography, image.size, cv2.BORDER_CONSTANT)
        object_alpha = compute_soft_alpha(fill_polygons(occluders, image.size), 1)
        alpha *= 1 - object_alpha * (1 - thumb_alpha)
        # The object's contact shadow on the fingers makes it appear to lie in the hand.
        shadow = cv2.GaussianBlur(object_alpha, (0, 0), 0.07 * PALM_LENGTH * grip.scale)
        colors *= (1 - 0.6 * shadow * (1 - thumb_alpha))[..., None]
    return blend_pixels(image.pixels, colors, alpha)


def _extend_forearm(rgba: Pixels, row_count: int, rng: Generator) -> Pixels:
    """Returns the cutout `rgba` with its forearm extrapolated by `row_count` rows, widening toward the elbow."""
    cross_section = rgba[-3:].mean(0, dtype=np.float32)[None]
    columns = np.arange(rgba.shape[1], dtype=np.float32)
    center = np.average(columns, weights=cross_section[0, :, 3])
    distance = np.arange(row_count, dtype=np.float32)[:, None] / PALM_LENGTH
    source_x = (center + (columns - center) / (1 + 0.5 * np.tanh(distance / 2))).astype(np.float32)
    arm = cv2.remap(cross_section, source_x, np.zeros_like(source_x), cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    blurred_alpha = cv2.GaussianBlur(arm[..., 3:], (21, 1), 0)[..., None]
    blurred_colors = cv2.GaussianBlur(arm[..., :3] * arm[..., 3:], (21, 1), 0) / (blurred_alpha + 1e-3)
    blur_weight = (distance * 4).clip(0, 1)[..., None]  # Without the blur, each mark on the wrist becomes a stripe.
    texture = cv2.GaussianBlur(rng.standard_normal(source_x.shape, dtype=np.float32), (0, 0), 1.2)[..., None]
    arm[..., :3] = (arm[..., :3] * (1 - blur_weight) + blurred_colors * blur_weight) * (1 + 0.04 * texture)
    return np.vstack([rgba, arm.clip(0, 255).astype(np.uint8)])
