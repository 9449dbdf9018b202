"""Allocates indivisible units of images to splits, so that each class is distributed by the requested fractions.

`unit_counts` has a row for each unit. It has a column for each class, with the number of the unit's images that show
that class, then a column for its images without objects, and a last column for all its images.
"""

from fractions import Fraction
from math import floor

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]
MAX_SWAP_CANDIDATES = 200  # distinct units tried for a swap, which bounds the work when nearly all units differ


def allocate_units(unit_counts: Counts, fractions: list[float]) -> Counts:
    """Returns, for each row of `unit_counts`, an index into `fractions`. Among equal units, the row order decides."""
    targets = _compute_targets(unit_counts, fractions)
    totals = unit_counts.sum(0).clip(1)
    # An empty split outweighs any missing class, and a missing class any error in the counts.
    penalties = np.array([100.0 * totals[-1]] * (len(totals) - 2) + [0, 1e4 * totals[-1] * len(totals)])
    penalties = penalties * np.array([2] + [1] * (len(fractions) - 1))[:, None]

    def compute_cost(counts: Counts, split: int | slice = slice(None)) -> NDArray[np.float64]:
        return ((counts - targets[split]) ** 2 / totals + (counts == 0) * penalties[split]).sum(-1)

    # Greedy start: the largest units first, each to the split with the most capacity left for its classes.
    assignment = np.zeros(len(unit_counts), np.int64)
    split_counts = np.zeros_like(targets)
    for unit in np.argsort(-unit_counts[:, -1], kind="stable"):
        fill_levels = (split_counts + unit_counts[unit] / 2) / (targets + 1e-3)
        assignment[unit] = (fill_levels * unit_counts[unit] / totals).sum(1).argmin()
        split_counts[assignment[unit]] += unit_counts[unit]

    # Local search: move or swap units while that lowers the cost. Equal units are tried once.
    distinct_rows, row_ids = np.unique(unit_counts, axis=0, return_inverse=True)
    has_improved = True
    while has_improved:
        has_improved = False
        for source, target in np.argwhere(~np.eye(len(fractions), dtype=bool)).tolist():
            source_units = _select_distinct_units(np.flatnonzero(assignment == source), row_ids)
            target_units = _select_distinct_units(np.flatnonzero(assignment == target), row_ids)
            if not len(source_units):
                continue
            # The first row is a move, in which the target returns no unit.
            returned_counts = np.vstack([np.zeros_like(distinct_rows[:1]), unit_counts[target_units]])
            flow = unit_counts[source_units][:, None] - returned_counts[None]
            costs = compute_cost(split_counts[source] - flow, source) + compute_cost(
                split_counts[target] + flow, target
            )
            sent, returned = np.unravel_index(costs.argmin(), costs.shape)
            if costs[sent, returned] < compute_cost(split_counts)[[source, target]].sum() * (1 - 1e-12):
                assignment[source_units[sent]] = target
                if returned:
                    assignment[target_units[returned - 1]] = source
                split_counts[source] -= flow[sent, returned]
                split_counts[target] += flow[sent, returned]
                has_improved = True
    return assignment


def _compute_targets(unit_counts: Counts, fractions: list[float]) -> Counts:
    """Returns the target counts, of shape (split, column).

    Later splits are rounded to the nearest integer and get at least one image. The first split takes the remainder.
    """
    targets = np.zeros((len(fractions), unit_counts.shape[1]), np.int64)
    for column, total in enumerate(unit_counts.sum(0).tolist()):
        minimum = int(total >= len(fractions) and column != unit_counts.shape[1] - 2)
        # Exact fractions, because 0.35 * 90 is less than 31.5 in floating point.
        counts = [max(minimum, floor(Fraction(str(fraction)) * total + Fraction(1, 2))) for fraction in fractions[1:]]
        while counts and total - sum(counts) < min(total, 1):
            counts[counts.index(max(counts))] -= 1
        targets[:, column] = [total - sum(counts), *counts]
    # With one class in each image, the counts of the classes determine the total.
    if unit_counts[:, :-1].sum() == unit_counts[:, -1].sum():
        targets[:, -1] = targets[:, :-1].sum(1)
    return targets


def _select_distinct_units(units: Counts, row_ids: Counts) -> Counts:
    """Returns the first of `units` for each distinct value of `row_ids`, up to `MAX_SWAP_CANDIDATES`."""
    _, first_indices = np.unique(row_ids[units], return_index=True)
    return units[np.sort(first_indices)[:MAX_SWAP_CANDIDATES]]
