"""Predicts the interval width and the power of a contrast with more seeds and test images, and their training time."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import ndtr, ndtri

from synthtrial.design.model import Contrast, RunName
from synthtrial.evaluation.runs import RUN_COLUMNS
from synthtrial.statistics.contrast_samples import (
    compute_estimate,
    compute_seed_fold_variance,
    compute_seed_image_variance,
)
from synthtrial.statistics.estimates import Estimator
from synthtrial.statistics.intervals import ALPHA, Estimate

FORECAST_SCHEMA = pl.Schema(
    dict.fromkeys(["detector", "regime", "baseline"], pl.String)
    | dict.fromkeys(["seeds", "test_units", "test_images"], pl.Int64)
    | dict.fromkeys(["width", "power", "seconds"], pl.Float64)
)
SEED_COUNTS = (3, 5, 8, 12, 20, 30)
TEST_SIZE_FACTORS = (1, 1.5, 2, 3, 4, 6, 8, 12, 16)
TARGET_POWER = 0.8
# These standard deviations of a paired difference in mAP50 are typical of the shipped studies.
TYPICAL_SEED_SD = 0.04
TYPICAL_UNIT_SD = 0.25


class _PowerEstimate(NamedTuple):
    seed_count: int
    test_unit_count: int
    test_image_count: int
    width: float
    power: float


def estimate_minimum_detectable_effect(
    test_unit_count: int, seed_count: int, fold_count: int, contrast_count: int
) -> float:
    """Returns the smallest gain in mAP50 that a study would detect with `TARGET_POWER`, assuming typical variances.

    The study has `test_unit_count` independent groups of test images, `seed_count` seeds, `fold_count` folds and a
    family of `contrast_count` contrasts.
    """
    seed_variance = TYPICAL_SEED_SD**2 / fold_count / seed_count
    image_variance = TYPICAL_UNIT_SD**2 / test_unit_count
    estimate = Estimate(
        np.array(0), np.array(seed_variance), seed_count - 1, np.array(image_variance), np.array(test_unit_count - 1)
    )
    half_width = estimate.compute_half_width(ALPHA / contrast_count)
    return min(float(half_width + ndtri(TARGET_POWER) * np.sqrt(seed_variance + image_variance)), 1)


def compute_power_table(
    estimator: Estimator, family: Sequence[Contrast], runs: pl.DataFrame, effect: float
) -> pl.DataFrame:
    """Returns the rows of the forecast table for the contrasts in `family` to which `estimator` gives an interval.

    `power` is for a true gain of `effect`. `seconds` is the time to train the additional seeds, from the table `runs`.
    """
    contrasts = estimator.select_available(family)
    timing_rows = runs.select(*RUN_COLUMNS, "key", "seconds").drop_nulls("seconds").rows()
    timings = {RunName(*run): (key, seconds) for *run, key, seconds in timing_rows}
    rows = []
    for contrast in contrasts:
        # Runs with the same key, such as those on synthetic images alone in every fold, are trained only once.
        seconds_by_key = dict(timings[run] for run in contrast.runs if run in timings)
        seconds_per_seed = sum(seconds_by_key.values()) / len(contrast.replicates)
        for estimate in _iter_power_estimates(estimator, contrast, effect, ALPHA / len(contrasts)):
            added_seed_count = estimate.seed_count - len(contrast.replicates)
            rows.append((*contrast.key, *estimate, added_seed_count * seconds_per_seed))
    return pl.DataFrame(rows, schema=FORECAST_SCHEMA, orient="row")


def _iter_power_estimates(
    estimator: Estimator, contrast: Contrast, effect: float, alpha: float
) -> Iterator[_PowerEstimate]:
    """Yields an estimate for each number of seeds and test set size, unless `contrast` has no interval.

    The variance has a seed component, an image component, and their interaction, which more of either reduces.
    """
    samples = estimator.samples[contrast.key]
    bootstrap = estimator.bootstrap
    current = compute_estimate(samples, bootstrap, exclude_rare_classes=True)
    if np.isnan(current.compute_half_width()[0]):
        return
    current_seed_count = len(contrast.replicates)
    single_seed_variance = current_seed_count * current.seed_variance[0]
    max_interaction = current_seed_count * current.image_variance[0]
    # A few seeds estimate their variance poorly. Its lower bound is the interaction, which all test images estimate.
    image_interaction = min(compute_seed_image_variance(samples, bootstrap), max_interaction)
    fold_interaction = min(compute_seed_fold_variance(samples, bootstrap), max_interaction - image_interaction)
    seed_component = max(single_seed_variance - image_interaction, 0)
    image_component = current.image_variance[0] - (image_interaction + fold_interaction) / current_seed_count

    larger_seed_counts = [count for count in SEED_COUNTS if count > current_seed_count]
    seed_counts = sorted({current_seed_count, 2 * current_seed_count, *larger_seed_counts})
    for seed_count, size_factor in product(seed_counts, TEST_SIZE_FACTORS):
        seed_variance = (seed_component + image_interaction / size_factor) / seed_count
        image_variance = (image_component + image_interaction / seed_count) / size_factor
        if fold_interaction:
            # The seed-by-fold interaction shrinks in proportion to the total variance of the seeds.
            image_variance += fold_interaction * seed_variance / (seed_component + image_interaction)
        image_df = (current.image_df[0] + 1) * size_factor - 1
        predicted = Estimate(np.array(effect), np.array(seed_variance), seed_count - 1, image_variance, image_df)
        standard_error = np.sqrt(seed_component / seed_count + image_variance)
        yield _PowerEstimate(
            seed_count=seed_count,
            test_unit_count=round(bootstrap.class_unit_counts[0] * size_factor),
            test_image_count=round(len(bootstrap.image_units) * size_factor),
            width=min(2 * float(predicted.compute_half_width()), 2),
            power=ndtr((effect - predicted.compute_half_width(alpha)) / standard_error),
        )
