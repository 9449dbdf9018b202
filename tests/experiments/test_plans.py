"""Tests the runs that experiments plan, and the settings that they reject."""

from itertools import pairwise
from pathlib import Path
from typing import get_args

import polars as pl
import pytest
from builders import TINY_YOLO, build_labeled_dataset, write_study
from hypothesis import given
from hypothesis import strategies as st

from synthtrial.core.errors import UserError
from synthtrial.core.results import EXPERIMENT_TABLES
from synthtrial.datasets.operations.split import assign_folds
from synthtrial.datasets.store import DatasetStore
from synthtrial.experiments import EXPERIMENTS, add_experiments
from synthtrial.study.experiments import Experiment
from synthtrial.study.model import Study
from synthtrial.study.splitting import Split
from synthtrial.workflow.study_loading import open_study

BOX = ("a", 0.5, 0.5, 0.2, 0.2)
DATASETS = {name: {"read": name} for name in ("real", "renders", "held")}
WORTH = {"synthetic": "renders", "real": "real"}
THREE_FOLDS = {"split": "real", "folds": 3}


def plan_study(directory, real=None, renders=None, detector=TINY_YOLO, **keys):
    """Returns the design, and the (images, sampling weight) of each training dataset by (regime, seed)."""
    datasets = {
        "real": real or build_labeled_dataset([[BOX]] * 32),
        "renders": renders or build_labeled_dataset([[BOX]] * 24),
    }
    dataset_store = DatasetStore(Path(), datasets)
    defaults = {"seeds": [0, 1], "datasets": DATASETS, "detectors": {"net": detector}, "test": "held"}
    design = add_experiments(open_study(write_study(directory, **defaults | keys)).design, dataset_store)
    training_sets = {}
    for name, run in design.runs.items():
        (stage,) = run.stages
        mix = stage.mix or dict.fromkeys(stage.train, 1)
        training_sets[name.regime, name.seed] = [(dataset_store[source].images, mix[source]) for source in stage.train]
    return design, training_sets


def get_image_ids(training_sets, regime, seed):
    """Returns the image ids of the first training dataset of a run."""
    images, _ = training_sets[regime, seed][0]
    return frozenset(images["image_id"])


def test_every_experiment_of_a_study_is_registered_with_a_table():
    study_keys = set()
    for name, field in Study.model_fields.items():
        if any(isinstance(member, type) and issubclass(member, Experiment) for member in get_args(field.annotation)):
            study_keys.add(name)
    assert set(EXPERIMENTS) == study_keys
    assert set(EXPERIMENT_TABLES) == study_keys


@given(st.lists(st.integers(1, 5), min_size=6, max_size=25), st.integers(2, 6), st.integers(0, 9))
def test_cross_validation_tests_every_group_once(group_sizes, fold_count, seed):
    groups = [str(index) for index, size in enumerate(group_sizes) for _ in range(size)]
    dataset = build_labeled_dataset([[("ab"[len(group) % 2], *BOX[1:])] for group in groups], group=groups)
    folds = assign_folds(dataset, Split(split="d", folds=fold_count, seed=seed))
    test_images = pl.concat(fold.get_split("test").images for fold in folds)
    assert len(folds) == fold_count
    assert sorted(test_images["image_id"]) == sorted(dataset.images["image_id"])
    for fold in folds:
        assert set(fold.get_split("train").images["unit"]).isdisjoint(fold.get_split("test").images["unit"])


def test_folds_can_have_a_validation_split():
    dataset = build_labeled_dataset([[BOX]] * 60)
    folds = assign_folds(dataset, Split(split="d", folds=3, fractions={"train": 0.75, "val": 0.25}))
    split_sizes = [dict(fold.images["split"].value_counts().rows()) for fold in folds]
    assert split_sizes == [{"train": 30, "val": 10, "test": 20}] * 3


def test_repeats_differ_and_the_first_equals_the_single_split():
    dataset = build_labeled_dataset([[BOX]] * 60)
    repeats = [tuple(repeat.images["split"]) for repeat in assign_folds(dataset, Split(split="d", repeats=4, seed=5))]
    (single_split,) = assign_folds(dataset, Split(split="d", seed=5))
    assert repeats[0] == tuple(single_split.images["split"])
    assert len(set(repeats)) == 4


def test_worth_draws_nested_samples_of_complete_groups_per_seed(tmp_path):
    sizes = [4, 8, 16, 32]
    real = build_labeled_dataset([[BOX]] * 32, group=[str(index // 2) for index in range(32)])
    design, training_sets = plan_study(tmp_path, real, worth=WORTH | {"real_share": 0.3})
    regimes = [contrast.regime for contrast in design.experiment_designs["worth"].contrasts]
    assert regimes == [f"worth.{size}.mixed" for size in sizes]
    for seed in (0, 1):
        samples = [get_image_ids(training_sets, f"worth.{size}.real", seed) for size in sizes]
        assert list(map(len, samples)) == sizes
        assert all(smaller < larger for smaller, larger in pairwise(samples))
    assert get_image_ids(training_sets, "worth.8.real", 0) != get_image_ids(training_sets, "worth.8.real", 1)

    (real_images, real_weight), (synthetic_images, synthetic_weight) = training_sets["worth.8.mixed", 0]
    assert set(real_images["image_id"]) == get_image_ids(training_sets, "worth.8.real", 0)
    assert real_images["unit"].value_counts()["count"].to_list() == [2] * 4
    assert synthetic_images.height == 24
    assert (real_weight, synthetic_weight) == (0.3, 0.7)


def test_epochs_are_converted_to_the_same_steps_for_all_runs(tmp_path):
    design, _ = plan_study(tmp_path, detector=TINY_YOLO | {"steps": None, "epochs": 10}, worth=WORTH)
    assert {run.stages[0].steps for run in design.runs.values()} == {10 * 32 // 4}


@pytest.mark.parametrize(
    ("column", "values", "bins", "expected_sizes"),
    [
        ("light", ["day", "night", None] * 8, None, {"day": 8, "night": 8}),
        ("asset", ["a; b", "b", "c", "a"] * 6, None, {"a": 12, "b": 12, "c": 6}),
        ("lamps", ["10", "2", "2"] * 8, None, {"2": 16, "10": 8}),
        (
            "sun",
            [f"{index},5" for index in range(24)],
            None,
            {"under 6.5": 6, "6.5 to under 12.5": 6, "12.5 to under 18.5": 6, "18.5 and over": 6},
        ),
        ("sun", list(map(str, range(24))), [4, 99], {"under 4": 4, "4 to under 99": 20}),
        (
            "prompt",
            [f"{'Night' if index < 5 else 'noon'} {index}" for index in range(24)],
            {"dark": "night|dusk"},
            {"dark": 5},
        ),
    ],
)
def test_ablate_removes_every_subset_and_as_many_random_images(tmp_path, column, values, bins, expected_sizes):
    renders = build_labeled_dataset([[BOX]] * 24, **{column: values})
    ablate = {"synthetic": "renders", "by": column, "bins": {column: bins} if bins else {}}
    design, training_sets = plan_study(tmp_path, renders=renders, ablate=ablate)
    subsets = design.experiment_designs["ablate"].notes.subsets
    assert [(subset.value, subset.image_count) for subset in subsets.values()] == list(expected_sizes.items())
    for regime, subset in subsets.items():
        control_regime = regime.replace("without", "control")
        image_sets = [get_image_ids(training_sets, regime, 0)]
        image_sets += [get_image_ids(training_sets, control_regime, seed) for seed in (0, 1)]
        assert list(map(len, image_sets)) == [24 - subset.image_count] * 3
        assert len(set(image_sets)) == 3


@pytest.mark.parametrize(
    ("keys", "expected_fragments"),
    [
        ({"ablate": {"synthetic": "renders", "by": "prompt"}}, ["ablate:", "'prompt'", "24", "bins: {prompt:"]),
        ({"ablate": {"synthetic": "renders", "by": "promt"}}, ["ablate:", "'promt'", "'prompt'"]),
        ({"ablate": {"synthetic": "renders", "by": "prompt", "bins": {"prompt": 3}}}, ["ablate: bins:", "'p0'"]),
        (
            {"ablate": {"synthetic": "renders", "by": "prompt", "bins": {"prompt": {"x": "fog"}}}},
            ["ablate: bins:", "'fog'", "'prompt'"],
        ),
        ({"ablate": {"synthetic": "renders", "by": "engine"}}, ["ablate:", "'renders'", "engine 'one'"]),
        ({"worth": WORTH | {"sizes": [8, 64]}}, ["worth: `sizes`", "64", "'real'", "32"]),
        ({"worth": WORTH | {"synthetic": "render"}}, ["worth.synthetic:", "'render'"]),
        ({"worth": WORTH | {"synthetic": "real"}}, ["worth.real:", "`synthetic`"]),
        ({}, ["'regimes'"]),
        ({"regimes": {"one": {"mix": {"real": 1, "renders": 1}}}}, ["regimes.one.mix:", " 2."]),
        ({"regimes": {"one": {"mix": {"real": 0.5, "rendrs": 0.5}}}}, ["regimes.one.mix:", "'rendrs'"]),
        ({"regimes": {"one": {"train": "real", "mix": {"real": 1}}}}, ["regimes.one.mix:", "train"]),
        (
            {"datasets": DATASETS | {"p": THREE_FOLDS | {"fractions": {"train": 0.5, "test": 0.5}}}},
            ["datasets.p.fractions:", "'test'"],
        ),
        (
            {"datasets": DATASETS | {"p": THREE_FOLDS, "q": {"split": "p.train", "folds": 3}}},
            ["datasets.q.folds:", "'p.train'"],
        ),
        (
            {"datasets": DATASETS | {"p": THREE_FOLDS, "q": {"split": "held", "repeats": 3}}},
            ["datasets.q.repeats:", "'p'"],
        ),
    ],
)
def test_an_invalid_setting_is_rejected_with_the_key_and_the_value(tmp_path, keys, expected_fragments):
    renders = build_labeled_dataset([[BOX]] * 24, prompt=[f"p{index}" for index in range(24)], engine=["one"] * 24)
    with pytest.raises(UserError) as error:
        plan_study(tmp_path, renders=renders, **keys)
    for fragment in expected_fragments:
        assert fragment in str(error.value)
