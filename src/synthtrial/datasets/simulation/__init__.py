"""Simulates construction sites with piles. Each bounding box is computed from the visible pixels of its pile."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from synthtrial.core.boxes import Floats, to_cxcywh
from synthtrial.core.pixels import Pixels
from synthtrial.datasets.simulation import site
from synthtrial.datasets.simulation.canvas import Canvas, build_ellipse, generate_smooth_noise
from synthtrial.datasets.simulation.layouts import LAYOUTS, sample_piles
from synthtrial.datasets.simulation.piles import MATERIALS, Pile, draw_pile

OVERSAMPLING = 2
FIELD_SCALE_RANGE = (0.6, 0.85)
MIN_VISIBLE_FRACTION = 0.7
MIN_MAIN_AREA_RATIO = 1.3


@dataclass(frozen=True)
class Scene:
    """A simulated image with its ground truth."""

    layout: str
    material: str
    pixels: Pixels
    instance_map: NDArray[np.uint8]  # oversampled: 0 for the background, otherwise 1 + the row of `cxcywh`
    cxcywh: Floats  # The first box is the largest.


def simulate_scene(domain: str, seed: int, index: int, size: int) -> Scene:
    """Returns one scene of an infinite sequence. Each block of 32 has every layout in every material once.

    Args:
        domain: `render`, or `field` for smaller piles, more clutter and the artifacts of a real camera.
        seed: The seed of the sequence.
        index: The position in the sequence.
        size: The width and height of the image in pixels.
    """
    layout = list(LAYOUTS)[index % len(LAYOUTS)]
    material = MATERIALS[(index + index // len(LAYOUTS)) % len(MATERIALS)]
    is_field = domain == "field"
    rng = np.random.default_rng([seed, index, is_field])
    while True:
        canvas = Canvas(size * OVERSAMPLING)
        piles = _draw_scene(canvas, layout, material, is_field, rng)
        cxcywh = _compute_visible_boxes(canvas, piles)
        if cxcywh is not None:
            downscaled = cv2.resize(canvas.pixels, (size, size), interpolation=cv2.INTER_AREA)
            pixels = _apply_camera_effects(downscaled, layout == "weather", is_field, rng)
            return Scene(layout, material, pixels, canvas.instance_map, cxcywh)


def _draw_scene(canvas: Canvas, layout: str, material: str, is_field: bool, rng: Generator) -> list[Pile]:
    horizon = rng.uniform(0.26, 0.52)
    sun_direction = int(rng.choice([-1, 1]))
    scale = rng.uniform(*FIELD_SCALE_RANGE) if is_field else 1
    piles = sample_piles(LAYOUTS[layout], horizon, scale, rng)
    site.draw_landscape(canvas, horizon, is_field, rng)
    lift_height = LAYOUTS[layout].lift_height
    for index, pile in enumerate(piles):
        _draw_shadow(canvas, pile, lift_height if index == 0 else 0, sun_direction)
    if layout == "pile_driver":
        site.draw_pile_driver(canvas, piles[0], rng)
    elif layout == "crane_lift":
        site.draw_crawler_crane(canvas, piles[0], horizon, rng)

    clutter_count = rng.integers(7, 13) if is_field else 0
    if layout == "busy_site":
        clutter_count += 4
    proximities = rng.uniform(0.05, 1 if is_field else 0.2, clutter_count)
    ground_ys = [pile.xyxy[3] for pile in piles] + list(horizon + proximities * (1 - horizon))
    ground_ys[0] += lift_height
    # Piles and clutter are drawn from back to front.
    for index in np.argsort(ground_ys, kind="stable").tolist():
        if index < len(piles):
            draw_pile(canvas, piles[index], index + 1, material, sun_direction, rng)
        else:
            y = ground_ys[index]
            site.draw_clutter(canvas, rng.uniform(0, 1), y, 0.06 + 0.16 * (y - horizon), rng)
    return piles


def _draw_shadow(canvas: Canvas, pile: Pile, lift_height: float, sun_direction: int) -> None:
    if pile.is_lying:
        offset = np.array([-sun_direction * 0.015, pile.width * 0.25])
        canvas.blend_polygon(pile.get_strip(-0.5, 0.5) + offset, site.DARK_GRAY, 0.4)
        return
    left, _, right, bottom = pile.xyxy
    y = bottom + lift_height - 0.01
    canvas.blend_polygon(build_ellipse(pile.x, y, pile.width * 0.75, pile.width * 0.2), site.DARK_GRAY, 0.3)
    if not lift_height:
        half_width = (right - left) / 2
        length = -sun_direction * pile.length * 0.4
        cast_shadow = [(-half_width, 0), (half_width, 0), (length + half_width, -0.05), (length - half_width, -0.05)]
        canvas.blend_polygon(np.add(cast_shadow, (pile.x, y)), site.DARK_GRAY, 0.25)


def _compute_visible_boxes(canvas: Canvas, piles: list[Pile]) -> Floats | None:
    """Returns the cxcywh boxes of the visible pixels of `piles`.

    The result is None if a pile is too occluded, or if the first is not clearly the largest.
    """
    masks = [canvas.get_mask(instance_id) for instance_id in range(1, len(piles) + 1)]
    full_areas = np.array([pile.length * pile.width for pile in piles]) * canvas.size**2
    visible_areas = np.array([cv2.countNonZero(mask) for mask in masks])
    if (visible_areas < MIN_VISIBLE_FRACTION * full_areas).any():
        return None
    xywh = np.array([cv2.boundingRect(mask) for mask in masks]) / canvas.size
    box_areas = xywh[:, 2:].prod(1)
    if (box_areas[1:] * MIN_MAIN_AREA_RATIO > box_areas[0]).any():
        return None
    return to_cxcywh(np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]))


def _apply_camera_effects(pixels: np.ndarray, has_bad_weather: bool, is_field: bool, rng: Generator) -> Pixels:
    """Adds weather and noise to `pixels`, and in the field domain also a color cast, uneven light and blur."""
    size = len(pixels)
    if has_bad_weather:
        pixels = _add_precipitation(pixels, rng)
    channels = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)
    if has_bad_weather:
        fog_density = np.linspace(rng.uniform(0.25, 0.45), 0.08, size, dtype=np.float32)[:, None]
        channels += (196 - channels) * fog_density
    if is_field:
        exposure = rng.uniform(0.76, 1.05)
        gains = exposure * (1 + rng.uniform(-0.08, 0.08) * np.array([1, 0.1, -1], np.float32))
        channels += (150 - channels) * rng.uniform(0, 0.2)
        coarse_noise = generate_smooth_noise(rng, size, 4, 4)
        fine_noise = generate_smooth_noise(rng, size, 48, 48)
        channels *= gains[:, None, None] * (1 + 0.07 * coarse_noise + 0.012 * fine_noise)
        blur_sigma = rng.uniform(0.4, 0.8) * size / 256
        channels = np.array([cv2.GaussianBlur(channel, (0, 0), blur_sigma) for channel in channels])
    sensor_noise = rng.standard_normal((size, size), dtype=np.float32)
    channels += sensor_noise * (rng.uniform(3, 6) if is_field else 1.2)
    return np.asarray(cv2.merge(list(channels.clip(0, 255).astype(np.uint8))), np.uint8)


def _add_precipitation(pixels: np.ndarray, rng: Generator) -> np.ndarray:
    size = len(pixels)
    streak_vector = np.array([rng.uniform(-0.015, 0.015), rng.choice([0.004, 0.05])])  # snow or rain
    streaks = ((rng.random((160, 1, 2)) + np.array([(0, 0), streak_vector])) * size).astype(np.int32)
    overlay = cv2.polylines(pixels.copy(), list(streaks), False, (236, 238, 242), max(1, size // 256), cv2.LINE_AA)
    return cv2.addWeighted(pixels, 0.6, overlay, 0.4, 0)
