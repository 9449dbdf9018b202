"""Tests the coverage of confidence intervals, and the rate of false verdicts, in simulated studies."""

from dataclasses import replace

import pytest
from interval_coverage import NULL_SETTINGS, Setting, measure_coverage

TRIAL_COUNT = 181
MIN_COVERED_COUNT = 165
# The time of a trial grows with the numbers of classes and images, so these are smaller than in the benchmark.
FEW_IMAGES = Setting("few images", seed_count=3, image_count=30, seed_sd=0.03, image_sd=1.2, class_fractions=(0.6, 0.4))
GROUPED_IMAGES = replace(FEW_IMAGES, name="grouped images", image_count=60, group_size=5, class_fractions=(1.0,))


@pytest.mark.parametrize("setting", [FEW_IMAGES, GROUPED_IMAGES], ids=lambda setting: setting.name)
def test_the_interval_has_nominal_coverage_where_the_seed_bootstrap_does_not(setting):
    """The number X of intervals that cover the true difference is Binomial(181, coverage), and must be at least 165.

    At a true coverage of 85%, the mean of X is 153.9, and P(X >= 165) = 0.0097: the test fails with probability 99.03%.
    At 95%, the mean is 172.0, and P(X >= 165) = 0.9903. No smaller number of trials has both error rates below 1%.
    """
    statistics = measure_coverage(setting, TRIAL_COUNT, test_set_count=2)
    assert statistics["covered_count"] >= MIN_COVERED_COUNT
    assert statistics["seed_coverage"] < 0.75
    assert statistics["width"] < 0.5


def test_a_class_with_one_object_shifts_intervals_but_causes_no_false_verdicts():
    statistics = measure_coverage(NULL_SETTINGS[0], trial_count=40)
    assert statistics["zero_exclusion_rate"] > 0.2
    assert statistics["verdict_rate"] <= 0.05


def test_undeclared_videos_are_grouped_and_get_no_verdict():
    statistics = measure_coverage(replace(NULL_SETTINGS[2], seed_count=2), trial_count=3)
    assert statistics["group_count"] == 4
    assert statistics["verdict_rate"] == 0
