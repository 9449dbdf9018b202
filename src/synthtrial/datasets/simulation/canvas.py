"""A square drawing surface with an instance map. Coordinates and widths are fractions of its side."""

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from synthtrial.core.boxes import Floats


class Canvas:
    """An RGB image of `size` pixels a side that records which pile is visible at each pixel."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.pixels = np.zeros((size, size, 3), np.uint8)
        self.instance_map = np.zeros((size, size), np.uint8)  # 0, or the ID of the visible pile

    def draw_polygon(self, points: ArrayLike, color: ArrayLike, instance_id: int = 0) -> None:
        """Fills the polygon `points` with `color`, and assigns its pixels to `instance_id`."""
        polygons = [self._to_pixel_coordinates(points)]
        cv2.fillPoly(self.pixels, polygons, np.asarray(color).tolist())
        cv2.fillPoly(self.instance_map, polygons, (instance_id,))

    def draw_rectangle(self, left: float, top: float, right: float, bottom: float, color: ArrayLike) -> None:
        """Fills the rectangle from (`left`, `top`) to (`right`, `bottom`) with `color`. It occludes piles."""
        self.draw_polygon([(left, top), (right, top), (right, bottom), (left, bottom)], color)

    def draw_line(self, points: ArrayLike, width: float, color: ArrayLike) -> None:
        """Draws the polyline `points` with `width` and `color`. It occludes piles."""
        polylines = [self._to_pixel_coordinates(points)]
        thickness = max(1, round(width * self.size))
        cv2.polylines(self.pixels, polylines, False, np.asarray(color).tolist(), thickness)
        cv2.polylines(self.instance_map, polylines, False, (0,), thickness)

    def blend_polygon(self, points: ArrayLike, color: ArrayLike, alpha: float) -> None:
        """Composites `color` with `alpha` over the polygon `points`, as for a shadow. It does not occlude piles."""
        polygon = self._to_pixel_coordinates(points)
        top, bottom = np.clip([polygon[:, 1].min(), polygon[:, 1].max() + 1], 0, self.size).tolist()
        if top < bottom:
            rows = self.pixels[top:bottom]
            filled = cv2.fillPoly(rows.copy(), [polygon], np.asarray(color).tolist(), offset=(0, -top))
            cv2.addWeighted(filled, alpha, rows, 1 - alpha, 0, dst=rows)

    def get_mask(self, instance_id: int) -> NDArray[np.uint8]:
        """Returns a mask that is 1 where the pile `instance_id` is visible."""
        return (self.instance_map == instance_id).view(np.uint8)

    def _to_pixel_coordinates(self, points: ArrayLike) -> NDArray[np.int32]:
        return np.rint(np.multiply(points, self.size)).astype(np.int32)


def build_ellipse(x: float, y: float, half_width: float, half_height: float) -> Floats:
    """Returns a polygon for the ellipse with center (`x`, `y`) and the semi-axes `half_width` and `half_height`."""
    angles = np.linspace(0, 2 * np.pi, 20, endpoint=False)
    return np.column_stack([x + half_width * np.cos(angles), y + half_height * np.sin(angles)])


def generate_smooth_noise(
    rng: np.random.Generator, size: int, column_count: int, row_count: int
) -> NDArray[np.float32]:
    """Returns value noise of `size` pixels a side, with a standard deviation of about 1.

    It interpolates a grid of `column_count` by `row_count` values that `rng` draws.
    """
    grid = rng.standard_normal((row_count, column_count), dtype=np.float32)
    return np.asarray(cv2.resize(grid, (size, size), interpolation=cv2.INTER_CUBIC), np.float32)
