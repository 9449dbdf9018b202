"""Tests that each confound is found exactly when its condition holds."""

import polars as pl
import pytest

from synthtrial.design.expansion import build_difference_contrasts
from synthtrial.design.model import RunName
from synthtrial.statistics.confounds import ConfoundInputs, find_confounds

PAIR = ("mixed", "real")
PRIMARY_METRIC = {"class": pl.lit("all"), "metric": pl.lit("map50")}


def find_confound_kinds(
    steps=100,
    device="H100",
    precision="fp16",
    box_counts=(50, 50),
    training_map50=0.9,
    test_map50=(0.5, 0.4),
    constant_map50=0.01,
    other_detector=("helps", 0.1),
    invalid_labels=None,
    accepted_leaks=(),
):
    """Returns the kinds of the confounds of a contrast. With the default arguments, it has none."""
    runs = pl.DataFrame(
        {"regime": PAIR, "steps": [steps, 100], "device_name": [device, "H100"], "precision": [precision, "fp16"]}
    ).with_columns(seed=0, fold=None, records=None)
    runs = pl.concat(runs.with_columns(detector=pl.lit(name)) for name in ("yolo", "rcnn"))
    support_rows = []
    for regime, counts in zip(PAIR, (box_counts, (50, 50)), strict=True):
        for class_name, count in zip(("all", "a", "b"), (sum(counts), *counts), strict=True):
            support_rows.append(("regime", regime, class_name, 20, count))
    scores = pl.DataFrame(
        {"regime": PAIR * 2, "eval_set": ["held", "held", "own", "own"], "value": [*test_map50, training_map50, 0.9]}
    )
    other_verdict, other_mean = other_detector
    contrasts = pl.DataFrame(
        {"detector": ["yolo", "rcnn"], "verdict": ["helps", other_verdict], "mean": [0.1, other_mean]}
    ).with_columns(regime=pl.lit("mixed"), baseline=pl.lit("real"), eval_set=pl.lit("held"), **PRIMARY_METRIC)
    run_names = [RunName(*run) for run in runs["detector", "regime", "seed"].rows()]
    inputs = ConfoundInputs(
        design_contrasts=build_difference_contrasts(run_names, [PAIR]),
        runs=runs,
        support=pl.DataFrame(support_rows, schema=["role", "name", "class", "images", "boxes"], orient="row"),
        metrics=runs.join(scores, on="regime").with_columns(**PRIMARY_METRIC),
        contrasts=contrasts,
        invalid_labels=invalid_labels or {},
        constant_map50={"held": constant_map50},
        accepted_leaks=set(accepted_leaks),
    )
    return find_confounds(inputs).filter(detector="yolo")["kind"].to_list()


@pytest.mark.parametrize(
    ("overrides", "expected_kinds"),
    [
        ({}, []),
        ({"steps": 105}, []),
        ({"steps": 50}, ["steps"]),
        ({"device": "A100"}, ["device"]),
        ({"precision": "bf16"}, ["precision"]),
        ({"box_counts": (250, 250)}, ["boxes"]),
        ({"box_counts": (80, 20)}, ["class_mix"]),
        ({"training_map50": 0.2}, ["poor_fit"]),
        ({"test_map50": (0.04, 0.02)}, ["floor"]),
        ({"constant_map50": 0.6}, ["constant_box"]),
        ({"other_detector": ("hurts", -0.1)}, ["detectors_disagree"]),
        ({"other_detector": ("inconclusive", -0.1)}, ["detectors_disagree"]),
        ({"other_detector": ("inconclusive", 0.05)}, []),
        ({"invalid_labels": {("regime", "mixed"): "template"}}, ["invalid_labels"]),
        ({"invalid_labels": {("test", "held"): "permuted"}}, ["invalid_labels"]),
        ({"invalid_labels": {("test", "mixed"): "permuted"}}, []),
        ({"accepted_leaks": [("real", "held")]}, ["accepted_leak"]),
    ],
)
def test_a_condition_gives_only_the_corresponding_confound(overrides, expected_kinds):
    assert find_confound_kinds(**overrides) == expected_kinds
