"""Tests confidence intervals, p-values and the cluster bootstrap against closed forms and SciPy."""

import itertools

import numpy as np
import pytest
from builders import build_detections, build_labeled_dataset
from scipy import stats

from synthtrial.evaluation.matching import match_detections
from synthtrial.evaluation.metrics import METRICS
from synthtrial.statistics.bootstrap import ClusterBootstrap
from synthtrial.statistics.intervals import Estimate, adjust_holm, compute_seed_bootstrap_interval

BOX = ("a", 0.5, 0.5, 0.2, 0.2)
RECALL_INDEX = METRICS.index("recall")


@pytest.mark.parametrize("seed_count", [2, 3, 4, 5])
def test_the_seed_bootstrap_enumerates_all_resamples_of_few_seeds(seed_count):
    values = np.random.default_rng(seed_count).normal(size=seed_count)
    means = [np.mean(resample) for resample in itertools.product(values, repeat=seed_count)]
    assert compute_seed_bootstrap_interval(values[:, None])[:, 0] == pytest.approx(np.percentile(means, [2.5, 97.5]))


def test_the_seed_bootstrap_of_many_seeds_agrees_with_scipy():
    values = np.random.default_rng(0).normal(size=12)
    expected = stats.bootstrap([values], np.mean, n_resamples=50_000, method="percentile", rng=1).confidence_interval
    assert compute_seed_bootstrap_interval(values[:, None])[:, 0] == pytest.approx(list(expected), abs=0.02)


def test_the_interval_without_image_variance_is_students_t():
    values = np.random.default_rng(0).normal(0.5, 1, size=(4, 30))
    estimate = Estimate.from_seed_values(values, np.zeros(30), np.full(30, 9.0))
    t_test = stats.ttest_1samp(values, 0)
    assert estimate.mean + estimate.compute_half_width() == pytest.approx(t_test.confidence_interval().high)
    assert estimate.compute_p_value() == pytest.approx(t_test.pvalue)


def test_the_p_value_agrees_with_the_interval():
    rng = np.random.default_rng(0)
    estimate = Estimate.from_seed_values(rng.normal(2, 1, size=(3, 200)), rng.uniform(0, 1, 200), np.full(200, 30.0))
    excludes_zero = np.abs(estimate.mean) > estimate.compute_half_width()
    assert 10 < excludes_zero.sum() < 190
    assert ((estimate.compute_p_value() < 0.05) == excludes_zero).all()


def test_a_single_seed_gets_no_interval():
    values = np.array([[0.4]])
    estimate = Estimate.from_seed_values(values, np.array([0.001]), np.array([30.0]))
    assert np.isnan(estimate.compute_half_width()).all()
    assert np.isnan(estimate.compute_p_value()).all()
    assert np.isnan(compute_seed_bootstrap_interval(values)).all()


def test_holms_adjustment_is_monotonic_and_ignores_nan():
    adjusted = adjust_holm(np.array([0.04, np.nan, 0.01, 0.03, 0.9]))
    assert adjusted == pytest.approx([0.09, np.nan, 0.04, 0.09, 0.9], nan_ok=True)


def compute_recall_variance(is_detected, **columns):
    """Returns the bootstrap variance of recall and its degrees of freedom, for images with one object each."""
    dataset = build_labeled_dataset([[BOX]] * len(is_detected), **columns)
    detections = build_detections([(index, "a", 0.9, *BOX[1:]) for index in np.flatnonzero(is_detected)])
    bootstrap = ClusterBootstrap.from_dataset(dataset)
    scores = bootstrap.compute_scores(match_detections(dataset, detections))
    variance, degrees_of_freedom = bootstrap.compute_variance(scores)
    return variance[RECALL_INDEX], degrees_of_freedom[RECALL_INDEX]


def test_the_image_variance_of_a_proportion_is_the_squared_standard_error():
    is_detected = np.arange(40) < 12
    variance, degrees_of_freedom = compute_recall_variance(is_detected)
    assert variance == pytest.approx(stats.sem(is_detected) ** 2, rel=0.08)
    assert degrees_of_freedom == 39


def test_duplicates_within_groups_do_not_reduce_the_variance():
    is_detected = np.arange(10) < 4
    groups = [str(group) for group in np.repeat(range(10), 20)]
    variance, degrees_of_freedom = compute_recall_variance(np.repeat(is_detected, 20), group=groups)
    assert variance == pytest.approx(stats.sem(is_detected) ** 2, rel=0.08)
    assert degrees_of_freedom == 9


def test_too_few_groups_get_no_variance():
    assert np.isnan(compute_recall_variance(np.arange(40) < 12, group=list("wxyz") * 10)).all()


def test_unequal_groups_have_kishs_effective_sample_size():
    _, degrees_of_freedom = compute_recall_variance(np.arange(35) % 2, group=["video"] * 30 + list("abcde"))
    assert degrees_of_freedom == pytest.approx(35**2 / (30**2 + 5) - 1)
