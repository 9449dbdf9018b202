"""Estimates a real-image equivalent: the training set size at which a measured learning curve reaches a score."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from operator import add

import numpy as np
from scipy.optimize import isotonic_regression

from synthtrial.core.boxes import Floats
from synthtrial.statistics.bootstrap import ClusterBootstrap
from synthtrial.statistics.contrast_samples import ContrastSamples, compute_estimate, compute_fold_mean

POINTS_BETWEEN_SIZES = 24


def estimate_equivalent_size(
    target: ContrastSamples, sizes: Sequence[float], curve: Sequence[ContrastSamples], bootstrap: ClusterBootstrap
) -> tuple[float, float | None, float | None]:
    """Returns the size at which the learning curve has the mAP50 of `target`, and the bounds of its interval.

    `curve` holds the samples at each of `sizes`, all from `bootstrap`. It is made monotonic by isotonic regression, and
    is interpolated linearly in the logarithm of the size. A value beyond its ends is infinite.

    The confidence interval contains each size whose score does not differ significantly from that of `target`
    (Fieller's method), so it covers the same sources of variance as the interval of a contrast.
    """
    monotonic_curve = _fit_monotonic_curve(curve, bootstrap)
    positions = np.linspace(0, len(sizes) - 1, (len(sizes) - 1) * POINTS_BETWEEN_SIZES + 1)
    differences = np.zeros(len(positions))
    half_widths = np.zeros(len(positions))
    for index, position in enumerate(positions):
        left = min(int(position), len(sizes) - 2)
        # Both weights are negative, so this subtracts the interpolated curve.
        samples = target + monotonic_curve[left] * (position - left - 1) + monotonic_curve[left + 1] * (left - position)
        estimate = compute_estimate(samples, bootstrap, exclude_rare_classes=True)
        differences[index] = estimate.mean[0]
        half_widths[index] = estimate.compute_half_width()[0]
    if np.isnan(differences).any():
        return np.nan, None, None
    log_sizes = np.interp(positions, range(len(sizes)), np.log(sizes))
    size, _ = _find_zero_crossings(log_sizes, differences)
    if np.isnan(half_widths).any():
        return size, None, None
    low, _ = _find_zero_crossings(log_sizes, differences - half_widths)
    _, high = _find_zero_crossings(log_sizes, differences + half_widths)
    return size, low, high


def _fit_monotonic_curve(curve: Sequence[ContrastSamples], bootstrap: ClusterBootstrap) -> list[ContrastSamples]:
    """Returns `curve` with each block of adjacent points that isotonic regression pools replaced by its mean."""
    scores = [compute_fold_mean(bootstrap.mask_rare_classes(samples.values))[:, 0].mean() for samples in curve]
    monotonic_curve = []
    for start, end in pairwise(isotonic_regression(scores).blocks):
        block_mean = reduce(add, curve[start:end]) * (1 / (end - start))
        monotonic_curve += [block_mean] * int(end - start)
    return monotonic_curve


def _find_zero_crossings(log_sizes: Floats, values: Floats) -> tuple[float, float]:
    """Returns the first size at which the decreasing `values` are at most 0, and the last where they are at least 0."""

    def interpolate_after(index: int) -> float:
        if index < 0:
            return -np.inf
        if index == len(values) - 1:
            return np.inf
        fraction = values[index] / (values[index] - values[index + 1])
        return float(np.exp(log_sizes[index] + fraction * (log_sizes[index + 1] - log_sizes[index])))

    non_positive = np.flatnonzero(values <= 0)
    non_negative = np.flatnonzero(values >= 0)
    first = interpolate_after(non_positive[0] - 1) if non_positive.size else np.inf
    last = interpolate_after(non_negative[-1]) if non_negative.size else -np.inf
    return first, last
