"""The first screen shows the numbers and names that the summary holds, and no others."""

import math
import re

import pytest
from summary.study_tables import build_cause_rows, build_contrast, build_worth_row, summarize_tables

from synthtrial.report.sections import causes, overview, worth
from synthtrial.study.repairs import FACTORS


def extract_numbers(text):
    """Returns the numbers in `text`, except those of mAP50 and the confidence level."""
    numbers = re.findall(r"(?<![\w.])[+−]?\d+(?:\.\d+)?(?![\d%])", text)
    return [float(number.replace("−", "-")) for number in numbers]


@pytest.mark.parametrize(
    ("contrast", "expected_tone", "expected_numbers"),
    [
        (build_contrast("mixed", "helps"), "positive", [0.1, 0.06, 0.14, 0.5, 0.6]),
        (build_contrast("synthetic", "hurts"), "negative", [-0.3, -0.34, -0.26, 0.5, 0.2]),
        (build_contrast("mixed", "helps", confounds=["exposure"]), "caution", [0.1, 0.06, 0.14, 0.5, 0.6]),
        # The last number is the largest plausible gain, which a withheld verdict must not claim.
        (build_contrast("mixed", "inconclusive", judged_low=-0.01), "caution", [0.1, -0.01, 0.14, 0.5, 0.6, 0.14]),
        (build_contrast("mixed", "inconclusive", withheld="holm"), "caution", [0.1, 0.06, 0.14, 0.5, 0.6]),
        (build_contrast("mixed", "inconclusive", judged_low=None, judged_high=None), "caution", [0.1, 0.5, 0.6]),
    ],
)
def test_the_first_answer_has_the_gain_the_interval_and_both_scores(
    tmp_path, contrast, expected_tone, expected_numbers
):
    answer = overview.build_answers(summarize_tables(tmp_path, [contrast]))[0]
    assert answer.tone == expected_tone
    assert extract_numbers(answer.text) == expected_numbers


@pytest.mark.parametrize(
    ("rows", "expected_numbers"),
    [
        ([build_worth_row(4, "hurts", -0.1), build_worth_row(8, "inconclusive")], [4, 0.1]),
        ([build_worth_row(4, "helps", 0.1, worth=3.2), build_worth_row(8, "hurts", -0.2)], [4, 3, 8, 0.2]),
        (
            [build_worth_row(4, "helps", 0.3, worth=math.inf, worth_low=2.5), build_worth_row(16, "inconclusive")],
            [4, 12, 2],
        ),
        ([build_worth_row(4, "inconclusive"), build_worth_row(8, "helps", 0.2, worth=math.inf)], [8, 0.2]),
        ([build_worth_row(4, "inconclusive", worth_high=2.6), build_worth_row(8, "no_effect")], [4, 8, 4, 3]),
        ([build_worth_row(size, "inconclusive", withheld="one_seed", worth_high=2.6) for size in (4, 8)], []),
    ],
)
def test_worth_shows_the_main_gain_and_any_loss_or_else_the_upper_limit(tmp_path, rows, expected_numbers):
    (result,) = summarize_tables(tmp_path, worth=rows).worth
    assert extract_numbers(" ".join(worth.describe_briefly(result, with_detector=False))) == expected_numbers


def test_an_equivalent_beyond_the_learning_curve_is_shown_as_a_bound(tmp_path):
    rows = [build_worth_row(4, "helps", 0.3, worth=math.inf), build_worth_row(16, "inconclusive")]
    (result,) = summarize_tables(tmp_path, worth=rows).worth
    assert "more than 12" in next(worth.describe_briefly(result, with_detector=False))


@pytest.mark.parametrize(
    ("differing_factors", "tested_factors", "expected_factors"),
    [
        ([], [], [[]]),
        (["size"], [], [["size"]]),
        (["size"], ["size"], [["size"]]),
        (["size", "boxes"], ["size"], [["size"], ["boxes"]]),
    ],
)
def test_a_diagnosis_without_a_cause_separates_tested_from_untested_factors(
    tmp_path, differing_factors, tested_factors, expected_factors
):
    rows = build_cause_rows(differing_factors, dict.fromkeys(tested_factors, ("inconclusive", 0.0)))
    (diagnosis,) = summarize_tables(tmp_path, causes=rows).diagnoses
    gap_sentence, *sentences = causes.describe_briefly(diagnosis, with_detector=False)
    assert extract_numbers(gap_sentence) == [0.3]
    assert [re.findall("|".join(FACTORS), sentence) for sentence in sentences] == expected_factors
