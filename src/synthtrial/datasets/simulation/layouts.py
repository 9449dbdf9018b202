"""Samples the positions of the piles for each type of scene."""

from dataclasses import dataclass, replace

import numpy as np

from synthtrial.core.boxes import compute_iou_matrix, to_cxcywh
from synthtrial.datasets.simulation.piles import Pile


@dataclass(frozen=True)
class Layout:
    """The distribution of the piles in one type of scene."""

    count_range: tuple[int, int]  # inclusive. A scene has fewer piles if no more fit.
    length_range: tuple[float, float] = (0.48, 0.68)  # of the main pile
    max_tilt: float = 0.03  # of a standing pile, in radians
    lying_probability: float = 0
    lift_height: float = 0  # of the main pile above the ground


LAYOUTS = {
    "pile_driver": Layout((1, 3), length_range=(0.45, 0.6)),
    "installed": Layout((3, 6), max_tilt=0.01),
    "crane_lift": Layout((1, 4), length_range=(0.42, 0.56), max_tilt=0.2, lift_height=0.15),
    "partly_installed": Layout((2, 5), max_tilt=0.12, lying_probability=0.2),
    "stack": Layout((2, 4), lying_probability=1),
    "weather": Layout((2, 4)),
    "busy_site": Layout((3, 5), max_tilt=0.07, lying_probability=0.25),
    "panorama": Layout((4, 6), length_range=(0.34, 0.44)),
}
MAIN_AREA_RATIO = 1.5  # the minimum ratio of the main pile's box area to that of any other pile
MAX_OVERLAP_FRACTION = 0.03
MAX_ATTEMPT_COUNT = 60


def sample_piles(layout: Layout, horizon: float, scale: float, rng: np.random.Generator) -> list[Pile]:
    """Returns the main pile, and then smaller, more distant ones. All are inside the image, and they barely overlap.

    Args:
        layout: The distribution to sample from.
        horizon: The y coordinate of the horizon.
        scale: A factor for the size of all piles.
        rng: The random generator.
    """
    length = rng.uniform(*layout.length_range) * scale
    width = rng.uniform(0.135, 0.185) * scale
    main_pile = _sample_pile(layout, length, width, rng.uniform(0.8, 0.96), rng)
    if main_pile.is_lying:
        piles = [main_pile]
    else:
        piles = [replace(main_pile, y=max(main_pile.y - layout.lift_height, length + 0.1))]
    pile_count = rng.integers(*layout.count_range, endpoint=True)
    for _ in range(MAX_ATTEMPT_COUNT):
        if len(piles) == pile_count:
            break
        proximity = rng.uniform(0, 1)
        candidate = _sample_pile(
            layout,
            length * (0.45 + 0.3 * proximity),
            max(width * (0.55 + 0.2 * proximity), 0.088 * scale),
            horizon + 0.12 + proximity * (main_pile.y - horizon - 0.12),
            rng,
        )
        if _can_add_pile(candidate, piles):
            piles.append(candidate)
    return piles


def _can_add_pile(candidate: Pile, piles: list[Pile]) -> bool:
    box = to_cxcywh(candidate.xyxy[None])
    other_boxes = to_cxcywh(np.array([pile.xyxy for pile in piles]))
    is_smaller = box[0, 2:].prod() * MAIN_AREA_RATIO < other_boxes[0, 2:].prod()
    if not is_smaller or candidate.xyxy[1] <= 0.02:
        return False
    return bool(compute_iou_matrix(box, other_boxes, np.ones(len(other_boxes), bool)).max() < MAX_OVERLAP_FRACTION)


def _sample_pile(layout: Layout, length: float, width: float, ground_y: float, rng: np.random.Generator) -> Pile:
    if rng.random() < layout.lying_probability:
        tilt = rng.choice([-1, 1]) * np.pi / 2 + rng.uniform(-0.06, 0.06)
    else:
        tilt = rng.uniform(-1, 1) * layout.max_tilt
    left, _, right, bottom = Pile(0, 0, length, width, tilt).xyxy
    return Pile(rng.uniform(0.02 - left, 0.98 - right), ground_y - bottom, length, width, tilt)
