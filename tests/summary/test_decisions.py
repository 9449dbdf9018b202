"""The summary's verdict and recommendation follow from the tables."""

import json
import math

import pytest
from summary.study_tables import (
    HALF_WIDTH,
    build_cause_rows,
    build_contrast,
    build_estimate,
    build_worth_row,
    summarize_tables,
    write_tables,
)

from synthtrial.core.errors import UserError
from synthtrial.summary import Summary, write_summary
from synthtrial.summary.model import ImageCount
from synthtrial.summary.tables import PairedValues


def test_the_top_level_has_the_primary_contrast_and_the_recommended_regime(tmp_path):
    summary = summarize_tables(tmp_path, [build_contrast("synthetic", "hurts"), build_contrast("mixed", "helps")])
    assert summary.primary_contrast.regime == "mixed"
    assert summary.verdict == "helps"
    assert [summary.gain_low, summary.gain, summary.gain_high] == pytest.approx([0.06, 0.1, 0.14])
    assert summary.recipe == "mixed"
    assert [summary.score_low, summary.score, summary.score_high] == pytest.approx([0.56, 0.6, 0.64])


@pytest.mark.parametrize(
    ("verdicts", "expected_outcome", "expected_recipe"),
    [
        ({"mixed": "helps", "augmented": "helps"}, "helps", "augmented"),
        ({"mixed": "helps", "augmented": "inconclusive"}, "helps_in_some", "mixed"),
        ({"mixed": "hurts", "augmented": "inconclusive"}, "helps_in_none", "real"),
        ({"mixed": "hurts"}, "hurts", "real"),
        ({"synthetic": "hurts"}, "scores_lower", "real"),
        ({"mixed": "no_effect"}, "no_effect", "real"),
        ({"mixed": "inconclusive", "synthetic": "hurts"}, "inconclusive", "real"),
        ({}, "not_tested", None),
    ],
)
def test_the_outcome_rests_on_the_contrasts_that_add_data(tmp_path, verdicts, expected_outcome, expected_recipe):
    summary = summarize_tables(tmp_path, [build_contrast(regime, verdict) for regime, verdict in verdicts.items()])
    assert summary.outcome == expected_outcome
    assert summary.recipe == expected_recipe


def test_a_regime_that_another_outperforms_is_not_recommended(tmp_path):
    contrasts = [
        build_contrast("real", "helps", baseline="synthetic"),
        build_contrast("mixed", "helps", baseline="augmented", mean=0.9),
        build_contrast("synthetic", "helps", baseline="augmented", mean=0.95),
    ]
    assert summarize_tables(tmp_path, contrasts).recipe == "mixed"


@pytest.mark.parametrize(
    ("verdict", "columns", "expected_action", "expected_verdict", "expected_recipe"),
    [
        ("helps", {}, "adopt_regime", "helps", "mixed"),
        ("helps", {"confounds": ["exposure"]}, "set_mix", "inconclusive", "real"),
        ("helps", {"confounds": ["exposure", "invalid_labels"]}, "fix_labels", "inconclusive", "real"),
        ("helps", {"confounds": ["poor_fit"]}, "adopt_regime", "helps", "mixed"),
        ("helps", {"confounds": ["poor_fit", "poor_fit"]}, "improve_training", "helps", "mixed"),
        ("inconclusive", {"confounds": ["floor"]}, "improve_training", "inconclusive", "real"),
        ("inconclusive", {"withheld": "one_seed"}, "add_seeds", "inconclusive", "real"),
        ("inconclusive", {"withheld": "few_units"}, "add_test_images", "inconclusive", "real"),
        ("inconclusive", {"withheld": "holm"}, "keep_baseline", "inconclusive", "real"),
    ],
)
def test_confounds_and_withheld_verdicts_decide_the_next_step(
    tmp_path, verdict, columns, expected_action, expected_verdict, expected_recipe
):
    summary = summarize_tables(tmp_path, [build_contrast("mixed", verdict, **columns)])
    assert summary.recommendation.action == expected_action
    assert summary.verdict == expected_verdict
    assert summary.recipe == expected_recipe


@pytest.mark.parametrize(
    ("invalid_dataset", "is_higher", "expected_recipe"), [("real", True, None), ("renders", False, "real")]
)
def test_a_regime_with_invalid_labels_is_never_recommended(tmp_path, invalid_dataset, is_higher, expected_recipe):
    contrast = build_contrast("synthetic", "hurts", confounds=["invalid_labels"])
    summary = summarize_tables(tmp_path, [contrast], invalid_datasets=[invalid_dataset])
    assert summary.recipe == expected_recipe
    assert summary.contrasts[0].has_invalid_labels_on_higher_side == is_higher


def test_the_only_regime_is_recommended_without_a_verdict(tmp_path):
    summary = summarize_tables(tmp_path, regimes=["real"])
    assert summary.verdict is None
    assert summary.gain is None
    assert (summary.recipe, summary.score) == ("real", 0.5)


def test_the_gain_excludes_rare_classes(tmp_path):
    contrast = build_contrast("mixed", "helps", rare_classes="b", **build_estimate(0.25, "judged_"))
    summary = summarize_tables(tmp_path, [contrast])
    assert (summary.gain, summary.gain_low) == (0.25, 0.25 - HALF_WIDTH)
    assert summary.contrasts[0].difference.mean == pytest.approx(0.1)


def test_seeds_are_paired_only_where_both_regimes_have_them():
    paired = PairedValues.from_seed_values({2: 0.5, 0: 0.75, 1: 1.0}, {0: 0.25, 2: 0.75, 3: 0.0})
    assert list(paired.differences.items()) == [(2, -0.25), (0, 0.5)]


def build_forecast_rows(powers):
    """Returns forecast.parquet, from the power at each number of seeds and of independent groups."""
    key = {"detector": "net", "regime": "mixed", "baseline": "real", "seconds": 0.0}
    return [
        key | {"seeds": seeds, "test_units": groups, "test_images": 2 * groups, "width": 1 - power, "power": power}
        for (seeds, groups), power in powers.items()
    ]


def test_the_power_analysis_finds_the_smallest_sufficient_sample_sizes(tmp_path):
    powers = {(3, 10): 0.1, (3, 20): 0.3, (3, 80): 0.8, (6, 10): 0.5, (6, 20): 0.85, (6, 80): 0.99}
    summary = summarize_tables(
        tmp_path, [build_contrast("mixed", "inconclusive")], forecast=build_forecast_rows(powers)
    )
    analysis = summary.recommendation.power_analysis
    assert [(plan.seed_count, plan.test_image_count) for plan in analysis.sufficient_plans] == [(6, 40), (3, 160)]
    assert analysis.better_to_add == "seeds"


@pytest.mark.parametrize(("current_power", "is_sufficient"), [(0.8, True), (0.1, False)])
def test_the_power_analysis_has_no_plan_if_none_is_needed_or_none_suffices(tmp_path, current_power, is_sufficient):
    forecast = build_forecast_rows({(3, 10): current_power, (3, 20): 0.3, (6, 10): 0.2, (6, 20): 0.4})
    summary = summarize_tables(tmp_path, [build_contrast("mixed", "inconclusive")], forecast=forecast)
    assert summary.recommendation.power_analysis.is_sufficient == is_sufficient
    assert summary.recommendation.power_analysis.sufficient_plans == []


def test_worth_gives_the_verdict_of_a_study_without_contrasts(tmp_path):
    rows = [
        build_worth_row(4, "inconclusive"),
        build_worth_row(8, "helps", 0.1, worth=3.2),
        build_worth_row(16, "hurts", -0.2),
        build_worth_row(32, "helps", 0.05, worth=math.inf),
    ]
    summary = summarize_tables(tmp_path, regimes=[], worth=rows)
    assert (summary.verdict, summary.gain) == ("helps", 0.1)
    assert summary.worth[0].verdict == "inconclusive"
    assert summary.worth[0].main_gain.real_image_count == 8
    assert summary.worth[0].first_loss.real_image_count == 16


def test_an_equivalent_off_the_learning_curve_is_a_bound(tmp_path):
    rows = [
        build_worth_row(4, "helps", 0.3, worth=math.inf, worth_low=2.5, worth_high=math.inf),
        build_worth_row(16, "inconclusive", worth=-math.inf, worth_low=-math.inf, worth_high=math.inf),
    ]
    smaller, larger = summarize_tables(tmp_path, worth=rows).worth[0].points
    assert smaller.equivalent == ImageCount(value=12, relation="more_than")
    assert smaller.is_equivalent_estimable
    assert larger.equivalent == ImageCount(value=-12, relation="fewer_than")
    assert not larger.is_equivalent_estimable


def test_a_diagnosis_lists_the_causes_first_and_recommends_their_repair(tmp_path):
    verdicts = {"size": ("helps", 0.1), "colour": ("inconclusive", 0.3), "detail": ("helps", 0.2)}
    summary = summarize_tables(tmp_path, causes=build_cause_rows(["size", "colour", "boxes"], verdicts))
    assert [effect.factor for effect in summary.diagnoses[0].tested_factors] == ["detail", "size", "colour"]
    assert summary.diagnoses[0].differing_untested_factors == ["boxes"]
    assert summary.recommendation.repairs == ["size", "detail"]


def test_the_stored_summary_is_strict_json_and_loads_unchanged(tmp_path):
    contrast = build_contrast("mixed", "inconclusive", judged_low=math.nan, judged_high=math.inf)
    results = write_tables(tmp_path, [contrast], worth=[build_worth_row(4, "helps", 0.3, worth=math.inf)])
    write_summary(results)
    content = json.loads(results.summary.read_text(), parse_constant=pytest.fail)
    assert (content["gain_low"], content["gain_high"]) == (None, None)
    assert Summary.model_validate(content).model_dump(mode="json") == content


def test_an_identical_summary_is_not_replaced(tmp_path):
    results = write_tables(tmp_path, [build_contrast("mixed", "helps")])
    with results.files.record_writes():
        write_summary(results)
        inode = results.summary.stat().st_ino
        write_summary(results)
    assert results.summary.stat().st_ino == inode


def test_a_summary_file_of_the_user_is_not_overwritten(tmp_path):
    results = write_tables(tmp_path, [build_contrast("mixed", "helps")])
    results.summary.write_text("{}")
    with results.files.record_writes(), pytest.raises(UserError, match=r"summary\.json"):
        write_summary(results)
    assert results.summary.read_text() == "{}"
