"""Tests the path from detections to verdicts, on test sets that could cause a wrong verdict."""

import numpy as np
import polars as pl
import pytest
from builders import build_detections, build_labeled_dataset
from scipy import stats

from synthtrial.design.expansion import build_difference_contrasts
from synthtrial.design.model import RunName
from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
from synthtrial.evaluation.matching import match_detections
from synthtrial.evaluation.metrics import score_matches
from synthtrial.evaluation.runs import concatenate_run_tables
from synthtrial.statistics.bootstrap import ClusterBootstrap
from synthtrial.statistics.estimates import Estimator

BOX = (0.5, 0.5, 0.2, 0.2)
DISJOINT_BOX = (0.1, 0.1, 0.1, 0.1)
MARGIN = 0.02
CONES_AND_ONE_CUBE = ["cone"] * 180 + ["cube"]


def estimate_from_matches(matches_by_run, pairs, bootstrap):
    scores = [(run, score_matches(matches)) for run, matches in matches_by_run.items()]
    metrics = concatenate_run_tables(scores, eval_set="test")
    family = build_difference_contrasts(matches_by_run, pairs)
    estimator = Estimator.from_matches(metrics, bootstrap, matches_by_run.__getitem__, family)
    return estimator.estimate_contrasts(family, MARGIN)


def estimate_contrasts(classes, regimes, seed_count=3, **columns):
    """Returns the contrasts against the first of `regimes`, on images that each have one object of `classes`.

    Each regime is a function that takes the seed, and returns in which images the object is detected.
    """
    dataset = build_labeled_dataset([[(class_name, *BOX)] for class_name in classes], **columns)
    matches_by_run = {}
    for regime, get_mask in regimes.items():
        for seed in range(seed_count):
            rows = [(index, classes[index], 0.9, *BOX) for index in np.flatnonzero(get_mask(seed))]
            matches_by_run[RunName("d", regime, seed)] = match_detections(dataset, build_detections(rows))
    baseline, *other_regimes = regimes
    pairs = [(regime, baseline) for regime in other_regimes]
    return estimate_from_matches(matches_by_run, pairs, ClusterBootstrap.from_dataset(dataset, 400))


def get_primary_row(contrasts):
    return contrasts.filter(IS_PRIMARY_METRIC).row(0, named=True)


def estimate_primary_contrast(classes, regimes, **options):
    return get_primary_row(estimate_contrasts(classes, regimes, **options))


def detect_first(detected_count, image_count, *extra_outcomes):
    """Returns a regime that detects `detected_count + seed` of `image_count` objects, followed by `extra_outcomes`."""
    return lambda seed: np.append(np.arange(image_count) < detected_count + seed, extra_outcomes)


def test_detecting_the_only_object_of_a_class_gives_no_verdict():
    regimes = {"base": detect_first(150, 180, False), "other": detect_first(151, 180, True)}
    contrasts = estimate_contrasts(CONES_AND_ONE_CUBE, regimes)
    row = get_primary_row(contrasts)
    assert row["mean"] == pytest.approx(0.5, abs=0.01)
    assert row["judged_mean"] == pytest.approx(1 / 180, abs=0.005)
    assert row["verdict"] == "inconclusive"
    assert row["rare_classes"] == "cube"
    assert set(contrasts.filter(pl.col("class") == "cube")["withheld"]) == {"rare_class"}


@pytest.mark.parametrize(
    ("baseline_detects_cube", "regime_detects_cube", "expected_verdict"),
    [(False, False, "helps"), (False, True, "helps"), (True, False, "inconclusive")],
)
def test_a_gain_on_the_common_class_helps_unless_the_overall_mean_contradicts_it(
    baseline_detects_cube, regime_detects_cube, expected_verdict
):
    regimes = {
        "base": detect_first(100, 180, baseline_detects_cube),
        "better": detect_first(150, 180, regime_detects_cube),
    }
    row = estimate_primary_contrast(CONES_AND_ONE_CUBE, regimes)
    assert row["verdict"] == expected_verdict
    assert row["judged_mean"] == pytest.approx(50 / 180, abs=0.01)


def test_a_test_set_with_only_rare_classes_gives_no_verdict():
    row = estimate_primary_contrast(list("aabbccddeeff"), {"base": detect_first(0, 12), "better": detect_first(10, 12)})
    assert row["low"] > 0
    assert row["verdict"] == "inconclusive"
    assert row["withheld"] == "rare_class"


@pytest.mark.parametrize(("baseline_count", "regime_count"), [(0, 0), (40, 40), (20, 20), (0, 40)])
def test_a_contrast_without_variance_has_no_interval(baseline_count, regime_count):
    regimes = {"base": lambda _: np.arange(40) < baseline_count, "other": lambda _: np.arange(40) < regime_count}
    row = estimate_primary_contrast(["a"] * 40, regimes)
    assert (row["low"], row["high"]) == (None, None)
    assert row["p"] is None
    assert row["verdict"] == "inconclusive"
    assert row["withheld"] == "no_variance"


@pytest.mark.parametrize(
    ("detected_count", "expected_verdict", "expected_reason"), [(2, "inconclusive", "floor"), (400, "no_effect", None)]
)
def test_equivalence_requires_scores_above_the_floor(detected_count, expected_verdict, expected_reason):
    regimes = {
        "base": detect_first(detected_count, 800),
        "other": lambda seed: np.arange(800) < detected_count + 6 - seed,
    }
    row = estimate_primary_contrast(["a"] * 800, regimes)
    assert -MARGIN < row["low"] < row["high"] < MARGIN
    assert row["verdict"] == expected_verdict
    assert row["withheld"] == expected_reason


def test_holms_adjustment_withholds_a_verdict_but_does_not_change_the_interval():
    regimes = {"base": detect_first(20, 60), "slight": detect_first(26, 60)}
    single_row = estimate_primary_contrast(["a"] * 60, regimes)
    for shift in range(1, 19):
        regimes[f"null{shift}"] = lambda seed, shift=shift: np.roll(detect_first(20, 60)(seed), shift)
    regimes["clear"] = detect_first(50, 60)
    family = estimate_contrasts(["a"] * 60, regimes).filter(IS_PRIMARY_METRIC)
    family_row = family.row(0, named=True)
    assert single_row["verdict"] == "helps"
    assert family_row["verdict"] == "inconclusive"
    assert family_row["withheld"] == "holm"
    assert (family_row["low"], family_row["high"]) == (single_row["low"], single_row["high"])
    assert family_row["p_holm"] == pytest.approx(19 * family_row["p"])
    assert family.filter(verdict="helps")["regime"].to_list() == ["clear"]


def test_a_significant_loss_hurts():
    row = estimate_primary_contrast(["a"] * 60, {"base": detect_first(50, 60), "worse": detect_first(20, 60)})
    assert row["verdict"] == "hurts"


def test_a_single_seed_gives_no_verdict():
    regimes = {"base": detect_first(5, 36), "better": detect_first(30, 36)}
    assert estimate_primary_contrast(["a"] * 36, regimes, seed_count=1)["withheld"] == "one_seed"


def test_too_few_groups_give_no_verdict():
    regimes = {"base": detect_first(5, 36), "better": detect_first(30, 36)}
    row = estimate_primary_contrast(["a"] * 36, regimes, group=list("xyz") * 12)
    assert row["n_groups"] == 3
    assert row["verdict"] == "inconclusive"
    assert row["withheld"] == "few_units"


def test_a_class_with_six_objects_limits_the_degrees_of_freedom_to_five():
    cube_outcomes = [True] * 3 + [False] * 3
    regimes = {"base": detect_first(50, 90, *[False] * 6), "other": detect_first(50, 90, *cube_outcomes)}
    row = estimate_primary_contrast(["cone"] * 90 + ["cube"] * 6, regimes)
    expected_half_width = stats.t.ppf(0.975, 5) * stats.sem(cube_outcomes) / 2
    assert row["high"] - row["mean"] == pytest.approx(expected_half_width, rel=0.2)
    assert row["verdict"] == "inconclusive"


def test_more_data_never_predicts_a_wider_interval_than_a_clipped_one():
    regimes = {"base": detect_first(0, 6), "better": lambda seed: np.arange(6) < 6 - 2 * seed}
    row = estimate_primary_contrast(["a"] * 6, regimes, seed_count=2)
    assert row["high"] == 1
    assert row["width_more_seeds"] <= row["high"] - row["low"]
    assert row["width_more_images"] <= row["high"] - row["low"]


def test_rounding_error_in_the_resampled_scores_is_not_variance():
    """Two false positives precede each true positive, so mAP50 is one third in every resample."""
    dataset = build_labeled_dataset([[("a", *BOX)]] * 200)
    rows = [
        (index, "a", 1 - (3 * index + rank) / 700, *box)
        for index in range(200)
        for rank, box in enumerate([DISJOINT_BOX, DISJOINT_BOX, BOX])
    ]
    matches_by_run = {}
    for regime, detections in (("base", build_detections([])), ("other", build_detections(rows))):
        for seed in range(3):
            matches_by_run[RunName("d", regime, seed)] = match_detections(dataset, detections)
    bootstrap = ClusterBootstrap.from_dataset(dataset)
    row = get_primary_row(estimate_from_matches(matches_by_run, [("other", "base")], bootstrap))
    assert row["mean"] == pytest.approx(1 / 3)
    assert row["low"] is None
    assert row["withheld"] == "no_variance"
