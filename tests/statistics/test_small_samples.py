"""Tests estimates over folds, real-image equivalents, the power analysis and unequal exposure."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from builders import build_labeled_dataset
from small_samples import FOLD_SETTINGS, FORECAST_SETTINGS, measure_folds, measure_forecast

from synthtrial.evaluation.metrics import METRICS
from synthtrial.statistics.bootstrap import ClusterBootstrap
from synthtrial.statistics.contrast_samples import ContrastSamples, compute_estimate, compute_seed_fold_variance
from synthtrial.statistics.equivalence import estimate_equivalent_size
from synthtrial.statistics.exposure import UnequalExposure, find_unequal_exposure

BOOTSTRAP = ClusterBootstrap.from_dataset(build_labeled_dataset([[("a", 0.5, 0.5, 0.2, 0.2)]] * 30), 50)
SIZES = [8, 16, 32]


def build_samples(fold_scores, seed_sd=0.0):
    """Returns samples of three seeds with no variance over test images. `fold_scores` broadcasts to (folds, seeds)."""
    scores = np.array(fold_scores) + seed_sd * np.array([-1, 0, 1])
    values = np.repeat(scores[..., None], 2 * len(METRICS), axis=2)
    bootstrap_means = np.repeat(values.mean(axis=1, keepdims=True), BOOTSTRAP.resample_count, axis=1)
    return ContrastSamples(values, bootstrap_means, np.zeros((*scores.shape, BOOTSTRAP.resample_count)))


def build_curve(scores):
    return [build_samples([[score]]) for score in scores]


def test_the_variance_is_nadeau_and_bengios_if_only_the_folds_differ():
    scores = [0.3, 0.5, 0.45, 0.6]
    factor = 1 / 4 + 3 / 7
    image_units_by_fold = dict.fromkeys(range(4), np.arange(30))
    bootstrap = replace(BOOTSTRAP, image_units_by_fold=image_units_by_fold, fold_variance_factor=factor)
    estimate = compute_estimate(build_samples([[score] for score in scores]), bootstrap)
    assert estimate.mean[0] == pytest.approx(np.mean(scores))
    assert estimate.image_variance[0] == pytest.approx(np.var(scores, ddof=1) * factor)


def test_the_seed_by_fold_variance_is_the_residual_of_a_two_way_anova():
    scores = np.random.default_rng(0).uniform(size=(4, 3))
    design_matrix = np.hstack([np.repeat(np.eye(4), 3, axis=0), np.tile(np.eye(3), (4, 1))])
    residuals = scores.ravel() - design_matrix @ np.linalg.lstsq(design_matrix, scores.ravel())[0]
    bootstrap = replace(BOOTSTRAP, fold_variance_factor=0.5)
    assert compute_seed_fold_variance(build_samples(scores), bootstrap) == pytest.approx(0.5 * (residuals**2).sum() / 6)
    assert compute_seed_fold_variance(build_samples(scores[:1]), bootstrap) == 0


@pytest.mark.parametrize(
    ("curve_scores", "score", "expected_size"),
    [
        ([0.2, 0.4, 0.6], 0.5, 16 * 2**0.5),
        ([0.2, 0.4, 0.6], 0.7, np.inf),
        ([0.2, 0.4, 0.6], 0.1, -np.inf),
        ([0.4, 0.2, 0.6], 0.45, 16 * 2**0.5),  # Isotonic regression pools the first two points.
        ([0.2, 0.6, 0.4], 0.55, np.inf),
    ],
)
def test_the_learning_curve_is_monotonic_and_never_extrapolated(curve_scores, score, expected_size):
    size, low, high = estimate_equivalent_size(
        build_samples([[score]], 0.004), SIZES, build_curve(curve_scores), BOOTSTRAP
    )
    assert size == pytest.approx(expected_size)
    assert low <= size <= high


def test_the_bounds_are_where_the_interval_of_the_score_intersects_the_curve():
    half_width = 4.302653 * 0.02 / 3**0.5
    expected = [16 * 2 ** ((score - 0.4) / 0.2) for score in (0.5, 0.5 - half_width, 0.5 + half_width)]
    actual = estimate_equivalent_size(build_samples([[0.5]], 0.02), SIZES, build_curve([0.2, 0.4, 0.6]), BOOTSTRAP)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_cross_validation_covers_with_a_narrower_interval_than_one_split():
    single_split = measure_folds(FOLD_SETTINGS[0], trial_count=25, sample_count=8)
    three_folds = measure_folds(FOLD_SETTINGS[1], trial_count=25, sample_count=8)
    assert three_folds["coverage"] >= 0.9
    assert three_folds["width"] < 0.8 * single_split["width"]


def test_the_power_analysis_predicts_the_width_of_a_larger_study():
    statistics = measure_forecast(FORECAST_SETTINGS[1], trial_count=8)
    assert statistics["predicted_width"] == pytest.approx(statistics["actual_width"], rel=0.25)


@pytest.mark.parametrize("is_baseline_pooled", [False, True])
@pytest.mark.parametrize(
    ("real_view_count", "synthetic_image_count", "expected"),
    [
        (2.0, 400, UnequalExposure("real", "pooled", "real_only", 2, 50, 20 / 420)),
        (25.0, 400, None),
        (10.0, 10, None),
    ],
)
def test_under_sampled_real_images_are_detected(real_view_count, synthetic_image_count, expected, is_baseline_pooled):
    real_views = pl.DataFrame({"sha256": list("abcdefghij"), "source": "real", "views": 50.0})
    synthetic_hashes = [str(index) for index in range(synthetic_image_count)]
    synthetic_views = pl.DataFrame({"sha256": synthetic_hashes, "source": "synthetic", "views": 1.0})
    pooled_views = pl.concat([real_views.with_columns(views=real_view_count), synthetic_views])
    if is_baseline_pooled:
        actual = find_unequal_exposure(("real_only", "pooled"), real_views, pooled_views)
    else:
        actual = find_unequal_exposure(("pooled", "real_only"), pooled_views, real_views)
    assert actual == expected
