"""Draws the construction site around the piles: ground, sky, machinery and clutter."""

from itertools import pairwise

import cv2
import numpy as np
from numpy.random import Generator

from synthtrial.datasets.simulation.canvas import Canvas, build_ellipse, generate_smooth_noise
from synthtrial.datasets.simulation.piles import Pile

CLEAR_SKY_COLORS = ((92, 150, 222), (132, 180, 230), (76, 132, 204))
OVERCAST_SKY_COLORS = ((142, 152, 166), (176, 180, 186), (112, 144, 184), (190, 166, 146))
SOIL_COLORS = ((150, 132, 108), (136, 128, 116), (122, 106, 88), (126, 130, 96), (160, 146, 124))
EQUIPMENT_COLORS = ((232, 180, 30), (226, 120, 30), (40, 130, 96), (40, 104, 170), (214, 214, 208))
DARK_GRAY = (44, 44, 48)
TEXTURE_SIZE = 192  # pixels a side, at which the sky and the ground are generated


def draw_landscape(canvas: Canvas, horizon: float, is_field: bool, rng: Generator) -> None:
    """Fills `canvas` with a sky, a skyline at the y coordinate `horizon`, and the ground, all drawn from `rng`.

    With `is_field`, the sky is overcast, there are more buildings, and the ground is rougher.
    """
    sky_color = _draw_sky_and_ground(canvas, horizon, is_field, rng)
    ridge = np.column_stack([np.linspace(0, 1, 14), horizon - np.abs(rng.normal(0, 0.016, 14).cumsum()) - 0.01])
    canvas.draw_polygon([(0, horizon), *ridge, (1, horizon)], sky_color * 0.4 + (50, 66, 40))
    for _ in range(rng.integers(4, 9) if is_field else rng.integers(1, 4)):
        _draw_building(canvas, rng.uniform(-0.1, 1), horizon, sky_color * 0.3 + rng.uniform(80, 150), is_field, rng)
    for _ in range(rng.integers(1, 3) if is_field else rng.integers(0, 2)):
        _draw_tower_crane(canvas, rng.uniform(0, 1), horizon, rng)
    for _ in range(rng.integers(2, 5) if is_field else 1):
        _draw_tire_tracks(canvas, horizon, rng)
    if is_field:
        for _ in range(rng.integers(0, 3)):
            puddle = build_ellipse(rng.uniform(0, 1), rng.uniform(horizon + 0.1, 1), rng.uniform(0.05, 0.14), 0.018)
            canvas.blend_polygon(puddle + rng.normal(0, 0.004, puddle.shape), sky_color, 0.6)
        _draw_panel_fence(canvas, horizon + 0.02, rng)


def draw_pile_driver(canvas: Canvas, pile: Pile, rng: Generator) -> None:
    """Draws a pile driver on `canvas`, with its hammer on the head of `pile`. `rng` draws its color."""
    direction = 1 if pile.x < 0.5 else -1  # toward the center of the image
    color = rng.choice(EQUIPMENT_COLORS[:3])
    mast_x = pile.x + direction * (pile.width / 2 + 0.035)
    ground_y = pile.y - 0.05
    head_x, head_y = pile.to_canvas((0, 1))
    canvas.draw_line([(mast_x, head_y), (mast_x + direction * 0.2, ground_y - 0.08)], 0.008, DARK_GRAY)
    _draw_crawler(canvas, mast_x + direction * 0.15, ground_y, pile.length * 0.42, color)
    _draw_truss(canvas, (mast_x, ground_y), (mast_x, head_y - 0.2), 0.035, color)
    canvas.draw_line([(mast_x, head_y - 0.2), (head_x, head_y - 0.19), (head_x, head_y)], 0.005, DARK_GRAY)
    canvas.draw_rectangle(head_x - pile.width * 0.25, head_y - 0.09, head_x + pile.width * 0.25, head_y + 0.02, color)


def draw_crawler_crane(canvas: Canvas, pile: Pile, horizon: float, rng: Generator) -> None:
    """Draws a crawler crane on `canvas`, with `pile` on its hook. `rng` draws its position below `horizon`."""
    head_x, head_y = pile.to_canvas((0, 1))
    direction = 1 if head_x < 0.5 else -1  # toward the center of the image
    x = head_x + direction * rng.uniform(0.3, 0.45)
    y = horizon + rng.uniform(0.1, 0.2)
    boom_tip = (head_x, head_y - rng.uniform(0.12, 0.2))
    color = rng.choice(EQUIPMENT_COLORS[:2])
    hook = (head_x, head_y - 0.06)
    _draw_truss(canvas, (x, y - 0.06), boom_tip, 0.026, color)
    _draw_crawler(canvas, x, y, 0.18, color)
    canvas.draw_line([boom_tip, hook], 0.005, DARK_GRAY)
    canvas.draw_line(np.array([pile.to_canvas((-0.4, 0.95)), hook, pile.to_canvas((0.4, 0.95))]), 0.005, DARK_GRAY)


def draw_clutter(canvas: Canvas, x: float, y: float, size: float, rng: Generator) -> None:
    """Draws one distractor that `rng` selects on `canvas`. Its base is at (`x`, `y`), and it is about `size` tall."""
    color = rng.choice(EQUIPMENT_COLORS) * rng.uniform(0.75, 1)

    def draw_block(left: float, bottom: float, right: float, top: float, fill: np.ndarray | tuple[int, ...]) -> None:
        canvas.draw_rectangle(x + left * size, y - top * size, x + right * size, y - bottom * size, fill)

    def to_canvas(*points: tuple[float, float]) -> np.ndarray:
        return np.array(points) * (size, -size) + (x, y)

    match rng.choice(["worker", "cone", "drum", "cabin", "heap", "excavator", "fence", "lamp", "scaffold"]):
        case "worker":
            canvas.draw_line(to_canvas((-0.08, 0), (0, 0.45), (0.09, 0)), size * 0.09, (40, 50, 76))
            draw_block(-0.13, 0.42, 0.13, 0.76, (244, 124, 24) if rng.random() < 0.5 else (200, 230, 40))
            canvas.draw_polygon(build_ellipse(x, y - size * 0.84, size * 0.07, size * 0.08), (196, 150, 120))
            canvas.draw_polygon(build_ellipse(x, y - size * 0.92, size * 0.09, size * 0.05), (240, 240, 232))
        case "cone":
            canvas.draw_polygon(to_canvas((-0.16, 0), (0, 0.5), (0.16, 0)), (236, 96, 28))
            draw_block(-0.07, 0.2, 0.07, 0.28, (236, 236, 236))
        case "drum":
            draw_block(-0.18, 0, 0.18, 0.52, color)
            draw_block(0.07, 0, 0.18, 0.52, color * 0.7)
            for hoop_height in (0.16, 0.34, 0.5):
                draw_block(-0.18, hoop_height, 0.18, hoop_height + 0.02, color * 0.5)
        case "cabin":
            draw_block(-0.8, 0, 0.8, 0.8, color)
            draw_block(-0.84, 0.76, 0.84, 0.82, color * 0.6)
            draw_block(-0.6, 0.36, -0.1, 0.62, (62, 80, 96))
            draw_block(0.26, 0, 0.56, 0.64, color * 0.6)
        case "heap":
            peak = (rng.uniform(-0.2, 0.2), rng.uniform(0.4, 0.6))
            heap = to_canvas((-0.9, 0), (-0.45, 0.3), peak, (0.5, 0.25), (1, 0))
            soil_color = rng.choice(SOIL_COLORS)
            canvas.draw_polygon(heap, soil_color * 0.95)
            canvas.draw_polygon([*heap[2:], (x + 0.2 * size, y)], soil_color * 0.7)
        case "excavator":
            direction = rng.choice([-1, 1])
            boom = to_canvas((0, 0.45), (0.7 * direction, 1.1), (1.15 * direction, 0.35))
            bucket = to_canvas((1.25 * direction, 0.4), (1.2 * direction, 0.1), (0.9 * direction, 0.2))
            canvas.draw_line(boom, size * 0.09, EQUIPMENT_COLORS[0])
            canvas.draw_polygon(bucket, DARK_GRAY)
            _draw_crawler(canvas, x, y, size, np.array(EQUIPMENT_COLORS[0]))
        case "fence":
            for rail_height in (0.15, 0.4):
                canvas.draw_line(to_canvas((-0.8, rail_height), (0.8, rail_height)), size * 0.05, (228, 92, 40))
            for post_x in (-0.8, 0, 0.8):
                canvas.draw_line(to_canvas((post_x, 0), (post_x, 0.5)), size * 0.04, (220, 220, 216))
        case "lamp":
            canvas.draw_line(to_canvas((0, 0), (0, 2.2), (0.25, 2.25)), size * 0.06, (110, 112, 116))
        case "scaffold":
            _draw_truss(canvas, (x, y), (x, y - size * 1.6), size * 0.35, np.array((150, 154, 160)))


def _draw_sky_and_ground(canvas: Canvas, horizon: float, is_field: bool, rng: Generator) -> np.ndarray:
    """Fills `canvas` with the textures of the sky and the ground, and returns the color of the sky."""

    def generate_noise(column_count: int, row_count: int) -> np.ndarray:
        return generate_smooth_noise(rng, TEXTURE_SIZE, column_count, row_count)

    y = np.linspace(0, 1, TEXTURE_SIZE, dtype=np.float32)[:, None]
    sky_color = rng.choice(OVERCAST_SKY_COLORS if is_field else CLEAR_SKY_COLORS) + rng.uniform(-12, 12, 3)
    clouds = (generate_noise(5, 12) * 0.25 + generate_noise(16, 36) * 0.08).clip(0, 0.6)
    whiteness = (y / horizon * 0.55 + clouds).clip(0, 1)
    soil_color = rng.choice(SOIL_COLORS) + rng.uniform(-5, 5, 3)
    relief = generate_noise(6, 20) + 0.6 * generate_noise(30, 70) + 0.5 * generate_noise(80, 110)
    brightness = 1.12 - 0.25 * y + relief * (0.075 if is_field else 0.03)
    horizon_row = round(horizon * TEXTURE_SIZE)
    sky = [cv2.convertScaleAbs(whiteness[:horizon_row], alpha=238 - level, beta=level) for level in sky_color]
    ground = [cv2.convertScaleAbs(brightness[horizon_row:], alpha=level) for level in soil_color]
    cv2.resize(np.vstack([cv2.merge(sky), cv2.merge(ground)]), canvas.pixels.shape[:2], dst=canvas.pixels)
    return sky_color


def _draw_building(canvas: Canvas, x: float, y: float, color: np.ndarray, is_tall: bool, rng: Generator) -> None:
    width = rng.uniform(0.1, 0.24)
    height = rng.uniform(0.05, 0.26 if is_tall else 0.12)
    canvas.draw_rectangle(x, y - height, x + width, y, color)
    for window_y in np.arange(y - height + 0.012, y - 0.015, rng.uniform(0.022, 0.036)):
        canvas.draw_rectangle(x + 0.008, window_y, x + width - 0.008, window_y + 0.009, color * 0.74)
    for column_x in np.arange(x, x + width, rng.uniform(0.02, 0.045)):
        canvas.draw_line([(column_x, y - height), (column_x, y)], 0.004, color)


def _draw_truss(
    canvas: Canvas, start: tuple[float, float], end: tuple[float, float], width: float, color: np.ndarray
) -> None:
    axis = np.subtract(end, start)
    chord_offset = np.array([-axis[1], axis[0]]) / np.hypot(*axis) * width / 2
    nodes = np.linspace(start, end, int(np.hypot(*axis) / width) + 2)
    canvas.draw_line(nodes + chord_offset * (-1) ** np.arange(len(nodes))[:, None], width / 9, color)
    for offset in (chord_offset, -chord_offset):
        canvas.draw_line(nodes[[0, -1]] + offset, width / 6, color)


def _draw_tower_crane(canvas: Canvas, x: float, y: float, rng: Generator) -> None:
    top = y - rng.uniform(0.16, 0.3)
    jib_length = rng.choice([-1, 1]) * rng.uniform(0.15, 0.3)
    color = rng.choice(EQUIPMENT_COLORS[:2])
    _draw_truss(canvas, (x, y), (x, top - 0.03), 0.014, color)
    _draw_truss(canvas, (x - jib_length / 3, top), (x + jib_length, top), 0.011, color)
    trolley_x = x + jib_length * 0.7
    canvas.draw_line([(x, top - 0.03), (trolley_x, top), (trolley_x, top + 0.08)], 0.002, DARK_GRAY)


def _draw_tire_tracks(canvas: Canvas, horizon: float, rng: Generator) -> None:
    proximity = np.linspace(0, 1, 12)
    center_x = rng.uniform(0, 1) + rng.uniform(-0.9, 0.9) * proximity**2
    for wheel_offset in (-0.1, 0.1):
        left_edge = np.column_stack([center_x + wheel_offset * proximity, horizon + proximity * (1 - horizon)])
        right_edge = left_edge + np.outer(proximity, (0.04, 0))
        canvas.blend_polygon([*left_edge, *right_edge[::-1]], DARK_GRAY, 0.14)


def _draw_panel_fence(canvas: Canvas, y: float, rng: Generator) -> None:
    start_x = rng.uniform(-0.3, 0.6)
    height = rng.uniform(0.03, 0.05)
    color = rng.choice(EQUIPMENT_COLORS[2:])
    end_x = start_x + rng.uniform(0.4, 0.9)
    for left, right in pairwise(np.arange(start_x, end_x, rng.uniform(0.04, 0.07))):
        canvas.draw_rectangle(left, y - height, right - 0.004, y, color * rng.uniform(0.7, 0.95))


def _draw_crawler(canvas: Canvas, x: float, y: float, size: float, color: np.ndarray) -> None:
    canvas.draw_line([(x - size * 0.45, y - size * 0.1), (x + size * 0.45, y - size * 0.1)], size * 0.2, DARK_GRAY)
    canvas.draw_rectangle(x - size * 0.5, y - size * 0.5, x + size * 0.45, y - size * 0.22, color)
    canvas.draw_rectangle(x - size * 0.1, y - size * 0.8, x + size * 0.3, y - size * 0.5, color * 0.9)
    canvas.draw_rectangle(x - size * 0.04, y - size * 0.74, x + size * 0.24, y - size * 0.48, (70, 96, 116))
