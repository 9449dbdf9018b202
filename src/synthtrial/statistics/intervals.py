"""Computes confidence intervals and p-values on arrays. The last axis runs over k independent quantities."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import stdtrit

from synthtrial.core.boxes import Floats

ALPHA = 0.05
CONFIDENCE_LEVEL = f"{1 - ALPHA:.0%}"
MIN_VARIANCE = 1e-13  # above the rounding error of the resampled scores
MAX_EXHAUSTIVE_SEED_COUNT = 6  # 6**6 = 46,656 resamples
SEED_RESAMPLE_COUNT = 20_000
MIN_LOG10_P_VALUE = -12.0
BISECTION_STEP_COUNT = 45


def compute_seed_bootstrap_interval(values: Floats) -> Floats:
    """Returns the percentile bootstrap interval of the mean over seeds, with shape (2, k).

    `values` has shape (seeds, k). The result is NaN for a single seed.
    """
    if len(values) < 2:
        return np.full((2, values.shape[1]), np.nan)
    means = _draw_seed_multiplicities(len(values)) @ values / len(values)
    return np.percentile(means, [100 * ALPHA / 2, 100 * (1 - ALPHA / 2)], axis=0)


@cache
def _draw_seed_multiplicities(seed_count: int) -> Floats:
    """Returns how many times each resample contains each seed, with shape (resamples, seeds)."""
    if seed_count > MAX_EXHAUSTIVE_SEED_COUNT:
        probabilities = np.full(seed_count, 1 / seed_count)
        return np.random.default_rng(0).multinomial(seed_count, probabilities, SEED_RESAMPLE_COUNT).astype(float)
    seed_indices = np.indices([seed_count] * seed_count).reshape(seed_count, -1)
    return (seed_indices[..., None] == np.arange(seed_count)).sum(axis=0).astype(float)


@dataclass(frozen=True)
class Estimate:
    """Holds a mean over seeds, with its variance components for seeds and for test images. Arrays have shape (k,)."""

    mean: Floats
    seed_variance: Floats
    seed_df: int  # degrees of freedom
    image_variance: Floats  # NaN where the test set has too few independent groups
    image_df: Floats

    @classmethod
    def from_seed_values(cls, values: Floats, image_variance: Floats, image_df: Floats) -> "Estimate":
        """Returns the estimate from `values`, which has shape (seeds, k), and from `image_variance` and `image_df`."""
        seed_count = len(values)
        seed_variance = values.var(axis=0, ddof=1) / seed_count if seed_count > 1 else np.full(values.shape[1], np.nan)
        return cls(values.mean(axis=0), seed_variance, seed_count - 1, image_variance, image_df)

    def compute_squared_half_widths(self, alpha: float | Floats = ALPHA) -> tuple[Floats, Floats]:
        """Returns the squared half-widths at significance level `alpha` for seeds alone and for images alone."""
        return (
            stdtrit(self.seed_df, alpha / 2) ** 2 * self.seed_variance,
            stdtrit(self.image_df, alpha / 2) ** 2 * self.image_variance,
        )

    def compute_half_width(self, alpha: float | Floats = ALPHA) -> Floats:
        """Returns the half-width of the confidence interval at significance level `alpha`.

        It is NaN without variance, since identical values give no estimate of how much they could vary.
        """
        has_variance = self.seed_variance + self.image_variance > MIN_VARIANCE
        seed_term, image_term = self.compute_squared_half_widths(alpha)
        return np.where(has_variance, np.sqrt(seed_term + image_term), np.nan)

    def compute_bounds(self, minimum: float) -> Floats:
        """Returns the confidence interval with shape (2, k), clipped to the range from `minimum` to 1."""
        return (self.mean + self.compute_half_width() * np.array([[-1], [1]])).clip(minimum, 1)

    def compute_p_value(self) -> Floats:
        """Returns the significance level at which the interval just reaches zero, and at least 1e-12.

        Inverting the interval by bisection guarantees that the p-value and the interval agree.
        """
        log_low = np.full_like(self.mean, MIN_LOG10_P_VALUE)
        log_high = np.zeros_like(self.mean)
        for _ in range(BISECTION_STEP_COUNT):
            log_middle = (log_low + log_high) / 2
            excludes_zero = np.abs(self.mean) > self.compute_half_width(10**log_middle)
            log_low = np.where(excludes_zero, log_low, log_middle)
            log_high = np.where(excludes_zero, log_middle, log_high)
        return np.where(np.isnan(self.compute_half_width()), np.nan, 10**log_high)


def adjust_holm(p_values: Floats) -> Floats:
    """Returns the Holm-adjusted `p_values` of one family of tests. A NaN stays NaN, and is not counted as a test."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    adjusted = np.full_like(p_values, np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted
