"""Tests the analyses of detections on cases that can be computed by hand."""

import statistics

import numpy as np
import pytest
from builders import build_detections, build_labeled_dataset

from synthtrial.analyses.conditions import measure_darkness, measure_highlight_fraction
from synthtrial.analyses.errors import compute_error_breakdown
from synthtrial.analyses.geometry import compute_recall_bins, measure_prediction_geometry
from synthtrial.analyses.outcomes import compare_outcomes, compute_image_outcomes
from synthtrial.evaluation.detections import build_constant_detections
from synthtrial.evaluation.matching import match_detections

LEFT = (0.2, 0.5, 0.2, 0.2)
RIGHT = (0.9, 0.5, 0.1, 0.1)
CENTER = (0.5, 0.5, 0.4, 0.4)
TWO_CLASS_DATASET = build_labeled_dataset([[("a", *LEFT)], [("b", *RIGHT)]])
TRUE_POSITIVE_B = (1, "b", 0.5, *RIGHT)
GEOMETRY_DATASET = build_labeled_dataset(
    [[("a", *CENTER), ("a", *RIGHT)], [("a", *LEFT)], [("a", 0.65, 0.5, 0.02, 0.02)], []]
)
GEOMETRY_DETECTIONS = [(0, "a", 0.9, *CENTER), (0, "a", 0.1, *RIGHT), (1, "a", 0.002, *LEFT)]


def match_rows(dataset, rows):
    return match_detections(dataset, build_detections(rows))


@pytest.mark.parametrize(
    ("rows", "expected_kind", "expected_loss"),
    [
        ([(0, "b", 0.1, *LEFT), TRUE_POSITIVE_B], "wrong_class", 0.5),
        ([(0, "a", 0.9, 0.3, 0.5, 0.2, 0.2), TRUE_POSITIVE_B], "localisation", 0.5),
        ([(0, "a", 0.9, *RIGHT), (0, "a", 0.8, *LEFT), TRUE_POSITIVE_B], "background", 0.25),
        ([TRUE_POSITIVE_B], "missed", 0.5),
    ],
)
def test_a_single_error_is_attributed_to_only_one_kind(rows, expected_kind, expected_loss):
    table = compute_error_breakdown(match_rows(TWO_CLASS_DATASET, rows))
    assert table.filter(table["count"] > 0).rows() == [(expected_kind, 1, pytest.approx(expected_loss))]
    assert table["map50_lost"].sum() == pytest.approx(expected_loss)


def test_a_duplicate_lowers_the_precision_of_the_true_positives_ranked_below_it():
    dataset = build_labeled_dataset([[("a", *LEFT), ("a", *RIGHT)]])
    matches = match_rows(dataset, [(0, "a", 0.9, *LEFT), (0, "a", 0.8, *LEFT), (0, "a", 0.7, *RIGHT)])
    row = compute_error_breakdown(matches).filter(kind="duplicate").row(0, named=True)
    assert row["count"] == 1
    assert row["map50_lost"] == pytest.approx(50 / 101 / 3)


def test_prediction_geometry_describes_the_top_detection_per_image():
    matches = match_rows(GEOMETRY_DATASET, GEOMETRY_DETECTIONS)
    constant_matches = match_detections(GEOMETRY_DATASET, build_constant_detections(CENTER, GEOMETRY_DATASET, ["a"]))
    measures = dict(measure_prediction_geometry(matches, CENTER, constant_matches).rows())
    expected = {
        "images_with_prediction": 0.5,
        "top_cx_sd": statistics.stdev([0.5, 0.2]),
        "top_cy_sd": 0,
        "top_distance_mean": (0.3**2 + 0.2**2 + 0.2**2) ** 0.5 / 2,
        "top_iou_median": 0.5,
        "recall": 3 / 4,
        "constant_recall": 1 / 4,
    }
    assert {key: measures[key] for key in expected} == pytest.approx(expected)


def test_recall_is_binned_by_center_distance_and_by_size():
    bins = compute_recall_bins(match_rows(GEOMETRY_DATASET, GEOMETRY_DETECTIONS))
    distance_rows = bins.filter(by="centre_distance")["low", "objects", "found"].rows()
    size_rows = bins.filter(by="size")["low", "objects", "found"].rows()
    assert distance_rows == [(0, 1, 1), (0.15, 1, 0), (0.25, 1, 1), (0.35, 1, 1)]
    assert size_rows == [(0, 1, 0), (0.05, 1, 0), (0.15, 2, 1)]


def test_images_are_classified_by_which_regimes_are_correct():
    dataset = build_labeled_dataset([[("a", *LEFT)]] * 3 + [[]])
    regime_rows = [(0, "a", 0.9, *LEFT), (1, "a", 0.9, *LEFT), (1, "a", 0.3, *RIGHT), (3, "a", 0.2, *LEFT)]
    baseline_rows = [(0, "a", 0.2, *LEFT), (1, "a", 0.25, *LEFT)]
    outcomes = compute_image_outcomes(match_rows(dataset, regime_rows), dataset)
    baseline_outcomes = compute_image_outcomes(match_rows(dataset, baseline_rows), dataset)
    changes = compare_outcomes(outcomes, baseline_outcomes)
    assert changes["change"].to_list() == ["fixed", "regressed", "both_wrong", "both_right"]
    assert changes["gain"].to_list() == [1, -1, 0, 0]


def test_a_small_bright_region_is_a_highlight_and_a_uniformly_white_image_is_not():
    white_image = np.full((200, 200, 3), 250, np.uint8)
    highlight_image = np.full((200, 200, 3), 80, np.uint8)
    highlight_image[50:60, 50:60] = 255
    assert measure_highlight_fraction(white_image) == 0
    assert measure_highlight_fraction(highlight_image) == pytest.approx(100 / 200**2)
    assert measure_darkness(highlight_image) > measure_darkness(white_image)
