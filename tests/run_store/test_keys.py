"""Which changes to a study change a run key, and which do not."""

from collections import Counter

import polars as pl
import pytest
from builders import TINY_YOLO, build_labeled_dataset
from hypothesis import given
from hypothesis import strategies as st

from synthtrial.datasets.dataset import Dataset
from synthtrial.detectors.budget import Budget


def list_keys(planned, *arguments, **options):
    _, plan = planned(*arguments, **options)
    return list(plan.stages)


def test_names_paths_and_order_are_not_part_of_a_key(planned, tiny_datasets):
    original = tiny_datasets["first"]
    new_ids = "x" + pl.col("image_id")
    moved = Dataset(original.images.with_columns(new_ids).reverse(), original.boxes.with_columns(new_ids).reverse())
    moved = moved.with_images(moved.images.with_columns(path="/elsewhere" + pl.col("path")))
    expected_keys = list_keys(planned, TINY_YOLO, {"one": {"train": ["first", "second"]}})
    detector = TINY_YOLO | {"iou": 0.5, "device": "auto"}
    regimes = {"other": {"train": ["second", "moved"]}}
    assert list_keys(planned, detector, regimes, {"moved": moved}, "other-results") == expected_keys


@pytest.mark.parametrize(
    "change",
    [{"steps": 3}, {"lr0": 0.002}, {"mosaic": 0}, {"imgsz": 96}, {"model": "yolov8s.yaml"}, {"precision": "bf16"}],
)
def test_the_protocol_is_part_of_a_key(planned, change):
    assert list_keys(planned, TINY_YOLO | change) != list_keys(planned, TINY_YOLO)


def test_labels_pixels_seed_and_weights_are_part_of_a_key(planned, tiny_datasets, tmp_path):
    first = tiny_datasets["first"]
    keys = list_keys(planned, TINY_YOLO) + list_keys(planned, TINY_YOLO, seeds=[1])
    shifted_box = first.with_boxes(first.boxes.with_columns(pl.col("cx") + 1e-6 * (pl.int_range(pl.len()) == 0)))
    changed_pixels = first.with_images(first.images.with_columns(pl.col("sha256").str.reverse()))
    for dataset in (shifted_box, changed_pixels):
        keys += list_keys(planned, TINY_YOLO, datasets={"first": dataset})
    for content in ("one", "two"):
        (tmp_path / "start.pt").write_text(content)
        keys += list_keys(planned, TINY_YOLO | {"model": "start.pt"})
    assert len(set(keys)) == 6


def test_a_mix_is_keyed_by_sampling_weights_in_any_order(planned):
    mixes = [{"first": 0.7, "second": 0.3}, {"second": 0.3, "first": 0.7}, {"first": 0.3, "second": 0.7}, {"first": 1}]
    regimes = [*({"mix": mix} for mix in mixes), {"train": ["first", "second"]}, {"train": "first"}]
    keys = [list_keys(planned, TINY_YOLO, {"one": regime})[0] for regime in regimes]
    mixed, reordered, swapped, mix_of_one, pooled, unmixed = keys
    assert mixed == reordered
    assert mix_of_one == unmixed
    assert len({mixed, swapped, pooled, unmixed}) == 4


def test_shared_stages_and_regimes_are_one_training(planned):
    fine_tuning = {"train": "first", "steps": 1, "lr_scale": 0.1}
    regimes = {
        "plain": {"train": "second"},
        "duplicate": {"train": "second"},
        "staged": {"stages": [{"train": "second"}, fine_tuning]},
        "frozen": {"stages": [{"train": "second"}, fine_tuning | {"freeze": "backbone"}]},
    }
    _, plan = planned(TINY_YOLO, regimes)
    assert len(plan.stages) == 3
    assert len({run.stages[0] for run in plan.runs}) == 1


def test_only_the_last_stage_sees_validation_data(planned):
    staged = {"staged": {"stages": [{"train": "second"}, {"train": "first"}]}}
    _, plan = planned(TINY_YOLO | {"checkpoint": "best"}, staged, validation="val")
    assert [stage.validation for stage in plan.stages.values()] == [None, "val"]


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 30))
def test_a_step_budget_has_full_batches_and_samples_images_equally(image_count, batch_size, steps):
    batches = list(Budget.from_duration(image_count, batch_size, None, steps).iterate_batch_indices(3))
    counts = Counter(index for batch in batches for index in batch)
    assert [len(batch) for batch in batches] == [batch_size] * steps
    assert max(counts.values()) - min(counts[index] for index in range(image_count)) <= 1


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 4))
def test_an_epoch_has_every_image_once(image_count, batch_size, epochs):
    budget = Budget.from_duration(image_count, batch_size, epochs, None)
    indices_by_epoch = [[] for _ in range(epochs)]
    for batch_index, batch in enumerate(budget.iterate_batch_indices(3)):
        indices_by_epoch[budget.get_epoch(batch_index)].extend(batch)
    assert [sorted(indices) for indices in indices_by_epoch] == [list(range(image_count))] * epochs


@pytest.mark.parametrize(
    ("detector", "expected_key"),
    [
        ({"type": "ultralytics", "model": "yolov8n.yaml"}, "d9e2bfc9b4140bb15c1e"),
        ({"type": "faster_rcnn", "weights": "random"}, "751e3e0bc69ce4a95dc9"),
    ],
)
def test_a_key_equals_that_of_earlier_releases(planned, detector, expected_key):
    """If a key changed, every user's stored runs would be trained again."""
    dataset = build_labeled_dataset([[("a", 0.5, 0.5, 0.25, 0.25)], [("b", 0.25, 0.25, 0.5, 0.5)]])
    assert list_keys(planned, detector, datasets={"first": dataset}) == [expected_key]
