"""The geometry of a pile, and its rendering in each material."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from synthtrial.core.boxes import Floats
from synthtrial.datasets.simulation.canvas import Canvas, build_ellipse

COLORS = {
    "steel": (66, 84, 112),
    "concrete": (206, 206, 200),
    "h_beam": (164, 62, 44),
    "timber": (196, 142, 70),
}
MATERIALS = tuple(COLORS)
# The brightness of equally wide strips across the pile, from the lit side to the shaded side.
ROUND_SHADING = (0.72, 0.95, 1.15, 1.22, 1.12, 1.0, 0.88, 0.76, 0.62, 0.48)
SQUARE_SHADING = (1.05, 1.05, 0.68)
FLANGED_SHADING = (1.2, 1.2, 0.45, 0.6, 0.72, 0.72, 0.72, 1.05, 1.05)
SHADING = {"steel": ROUND_SHADING, "concrete": SQUARE_SHADING, "h_beam": FLANGED_SHADING, "timber": ROUND_SHADING}


@dataclass(frozen=True)
class Pile:
    """A rectangle in canvas coordinates.

    Its local coordinates run from -0.5 to 0.5 across its width, and from 0 at its base to 1 at its head.
    """

    x: float  # of the center of its base
    y: float
    length: float
    width: float
    tilt: float  # radians clockwise from vertical

    def to_canvas(self, points: ArrayLike) -> Floats:
        """Converts `points` from local coordinates to canvas coordinates."""
        cos = np.cos(self.tilt)
        sin = np.sin(self.tilt)
        axes = np.array([[self.width * cos, self.width * sin], [self.length * sin, -self.length * cos]])
        return np.asarray(points) @ axes + (self.x, self.y)

    def get_strip(self, left: float, right: float, bottom: float = 0, top: float = 1) -> Floats:
        """Returns the canvas polygon of the rectangle `left`, `right`, `bottom`, `top` in local coordinates."""
        return self.to_canvas([(left, bottom), (right, bottom), (right, top), (left, top)])

    @property
    def xyxy(self) -> Floats:
        """The bounding box of the entire pile."""
        corners = self.get_strip(-0.5, 0.5)
        return np.concatenate([corners.min(0), corners.max(0)])

    @property
    def is_lying(self) -> bool:
        """Whether the pile lies on the ground."""
        return abs(self.tilt) > 1


def draw_pile(
    canvas: Canvas, pile: Pile, instance_id: int, material: str, sun_direction: int, rng: np.random.Generator
) -> None:
    """Draws a pile with shading, surface marks and its end face.

    Args:
        canvas: The canvas to draw on.
        pile: The geometry of the pile.
        instance_id: The value of its pixels in the instance map.
        material: One of `MATERIALS`.
        sun_direction: -1 for light from the left, and 1 for light from the right.
        rng: The random generator.
    """
    color = np.array(COLORS[material]) * rng.uniform(0.88, 1.1) + rng.uniform(-8, 8, 3)
    shading_order = int(np.sign(pile.tilt)) if pile.is_lying else -sun_direction
    shading = SHADING[material][::shading_order]
    face_radius = 0.17 * pile.width / pile.length  # half the foreshortened depth of the end face
    head = 1 - face_radius

    def draw_polygon(points: ArrayLike, fill_color: ArrayLike) -> None:
        canvas.draw_polygon(pile.to_canvas(points), fill_color, instance_id)

    def draw_strip(left: float, right: float, bottom: float, top: float, fill_color: ArrayLike) -> None:
        canvas.draw_polygon(pile.get_strip(left, right, bottom, top), fill_color, instance_id)

    is_round = SHADING[material] is ROUND_SHADING
    streak_color = np.array([128, 78, 48]) if material == "steel" else color * 0.76
    for (left, right), brightness in zip(pairwise(np.linspace(-0.5, 0.5, len(shading) + 1)), shading, strict=True):
        base = face_radius * (1 - np.sqrt(1 - 4 * np.square([left, right]))) if is_round else (0, 0)
        draw_polygon([(left, base[0]), (right, base[1]), (right, head), (left, head)], color * brightness)
        for _ in range(2 if material == "concrete" else 1):
            streak_bottom = rng.uniform(0.08, 0.55)
            streak_left = rng.uniform(left, right - 0.06)
            streak_right = streak_left + rng.uniform(0.02, 0.06)
            streak_top = streak_bottom + rng.uniform(0.08, 0.35)
            draw_strip(streak_left, streak_right, streak_bottom, streak_top, streak_color * brightness)

    if material == "steel":
        weld_height = rng.uniform(0.3, 0.6)
        draw_strip(-0.5, 0.5, weld_height, weld_height + 0.012, color * 0.55)
        draw_polygon(build_ellipse(0, head, 0.5, face_radius), color * 1.6)
        draw_polygon(build_ellipse(0, head, 0.41, face_radius * 0.72), (22, 22, 26))
    elif material == "timber":
        knot = build_ellipse(rng.uniform(-0.25, 0.25), rng.uniform(0.2, 0.7), 0.08, face_radius * 0.6)
        draw_polygon(knot, color * 0.5)
        for ring_scale, brightness in ((1, 1.3), (0.7, 1.05), (0.55, 1.3), (0.2, 0.9)):
            draw_polygon(build_ellipse(0, head, 0.5 * ring_scale, face_radius * ring_scale), color * brightness + 12)
    elif material == "concrete":
        draw_strip(-0.5, 0.5, head - 0.05, head, (70, 68, 66))
        draw_polygon([(-0.5, head), (0.1, head - face_radius * 0.6), (0.5, head), (0, 1)], color * 1.15)
        for mark_height in np.arange(rng.uniform(0.08, 0.2), head - 0.1, rng.uniform(0.1, 0.22)):
            draw_strip(rng.uniform(-0.25, -0.1), rng.uniform(0, 0.15), mark_height, mark_height + 0.012, (160, 60, 50))
    else:
        draw_strip(-0.3, 0.3, head - face_radius * 0.4, head, color * 1.5)
        draw_strip(-0.5, -0.28, head - face_radius, 1, color * 1.5)
        draw_strip(0.28, 0.5, head - face_radius, 1, color * 1.5)
