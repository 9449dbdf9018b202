"""Real training runs of a few steps."""

import socket
from unittest.mock import Mock

import polars as pl
import pytest
import torch
from builders import TINY_YOLO
from stored_runs import run_all_stages
from torch.optim.optimizer import register_optimizer_step_post_hook
from training.helpers import (
    assert_same_detections,
    build_image_cache,
    build_yolo,
    list_changed_tensors,
    read_record,
    read_state_dict,
)

from synthtrial.core.errors import UserError
from synthtrial.core.files import hash_file
from synthtrial.detectors import DETECTOR_TYPES
from synthtrial.detectors.budget import Budget
from synthtrial.training import loop
from synthtrial.training.batches import iterate_batches

TINY_RCNN = {
    "type": "faster_rcnn",
    "backbone": "resnet18",
    "weights": "random",
    "imgsz": 64,
    "batch": 2,
    "steps": 2,
    "device": "cpu",
}
both_detectors = pytest.mark.parametrize("detector", [TINY_YOLO, TINY_RCNN], ids=["yolo", "rcnn"])


@pytest.fixture
def learning_rates():
    """The optimizer's largest learning rate at each step that it takes."""
    rates = []

    def record_learning_rate(optimizer, *_):
        rates.append(max(group["lr"] for group in optimizer.param_groups))

    with register_optimizer_step_post_hook(record_learning_rate):
        yield rates


@both_detectors
def test_seeds_are_paired_across_regimes_and_reproducible(trained, detector, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a job used the network"))
    regimes = {"one": {"train": "first"}, "two": {"train": "second", "seeds": [0]}}
    baseline, other_seed, other_regime = map(read_record, trained(detector, regimes, seeds=[0, 1]))
    assert other_regime["init_sha256"] == baseline["init_sha256"]
    assert other_seed["init_sha256"] != baseline["init_sha256"]
    assert len({record["weights_sha256"] for record in (baseline, other_seed, other_regime)}) == 3
    assert baseline["steps"] == 2
    assert baseline["images"] == 6
    assert other_regime["images_seen"] == baseline["images_seen"]
    (repeated,) = trained(detector, results_name="repeated")
    assert hash_file(repeated.weights) == baseline["weights_sha256"]


def test_samples_depend_only_on_seed_and_position(tiny_datasets):
    network = build_yolo()
    budget = Budget.from_duration(6, 4, None, 4)
    network.begin(budget)

    def load_pixels(dataset, seed=0, first_index=0, worker_count=0):
        augmenter = network.augmenter(build_image_cache(dataset))
        batches = iterate_batches(augmenter, budget, seed, first_index, worker_count, False)
        return torch.stack([batch["img"] for batch in batches])

    dataset = tiny_datasets["first"]
    expected = load_pixels(dataset)
    assert torch.equal(load_pixels(dataset.with_boxes(dataset.boxes.head(2))), expected)
    assert torch.equal(load_pixels(dataset, first_index=1, worker_count=2), expected[1:])
    assert not torch.equal(load_pixels(dataset, seed=1), expected)


@pytest.mark.parametrize("regime", [{"train": "first"}, {"mix": {"first": 0.7, "second": 0.3}}], ids=["single", "mix"])
@pytest.mark.parametrize(
    "detector",
    [TINY_YOLO | {"steps": None, "epochs": 4, "nbs": 8, "warmup_epochs": 1}, TINY_RCNN | {"steps": 7}],
    ids=["yolo", "rcnn"],
)
def test_an_interrupted_run_resumes_to_the_same_weights(trained, detector, regime, monkeypatch, learning_rates):
    arguments = {"detector": detector | {"checkpoint": "best"}, "regimes": {"one": regime}, "validation": "val"}
    (uninterrupted,) = trained(**arguments)
    step_count = len(learning_rates)
    try_step = loop.Training._try_step

    def raise_in_third_step(training):
        if training.progress.steps == 2:
            raise KeyboardInterrupt
        return try_step(training)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(loop.Training, "_try_step", raise_in_third_step)
        trained(**arguments, results_name="interrupted")
    (resumed,) = trained(**arguments, results_name="interrupted")
    assert len(learning_rates) == 2 * step_count
    assert read_record(resumed)["steps"] == step_count
    assert hash_file(resumed.weights) == hash_file(uninterrupted.weights)
    assert pl.read_parquet(resumed.curve).equals(pl.read_parquet(uninterrupted.curve))


@pytest.mark.parametrize(
    ("detector", "backbone_prefixes", "expected_rate"),
    [
        (TINY_YOLO | {"warmup_epochs": 0}, tuple(f"model.{index}." for index in range(10)), 0.01 / 6),
        (TINY_RCNN, ("backbone.",), 0.0005),
    ],
    ids=["yolo", "rcnn"],
)
def test_fine_tuning_scales_the_learning_rate_and_keeps_a_frozen_backbone(
    trained, detector, backbone_prefixes, expected_rate, learning_rates
):
    stages = [{"train": "second"}, {"train": "first", "lr_scale": 0.1, "freeze": "backbone"}]
    pretrained, fine_tuned = trained(detector, {"plain": {"train": "second"}, "staged": {"stages": stages}})
    assert learning_rates[0] == pytest.approx(expected_rate, rel=1e-3)
    assert learning_rates[2:] == pytest.approx([rate / 10 for rate in learning_rates[:2]])
    changed_names = list_changed_tensors(read_state_dict(pretrained), read_state_dict(fine_tuned))
    assert changed_names
    assert not [name for name in changed_names if name.startswith(backbone_prefixes)]


def test_best_selects_the_epoch_with_the_highest_validation_score(trained, monkeypatch):
    scores = iter([0.2, 0.7, 0.4])
    weights_by_epoch = []

    def build_mock_validator(network, *_):
        def get_next_score():
            weights_by_epoch.append(network.final.model[0].conv.weight.clone())
            return next(scores)

        return get_next_score

    monkeypatch.setattr("synthtrial.training.networks._build_validator", build_mock_validator)
    (stage,) = trained(TINY_YOLO | {"steps": None, "epochs": 3, "nbs": 4, "checkpoint": "best"}, validation="val")
    assert read_record(stage)["best_epoch"] == 2
    stored_weights = read_state_dict(stage)["model.0.conv.weight"]
    assert [torch.equal(stored_weights, weights) for weights in weights_by_epoch] == [False, True, False]


def test_the_learning_rate_decays_at_the_milestones(trained, learning_rates):
    schedule = {"optimizer": "SGD", "lr0": 0.005, "milestones": [1, 3], "warmup_epochs": 0}
    trained(TINY_RCNN | {"steps": None, "epochs": 4, "batch": 6} | schedule)
    assert learning_rates == pytest.approx([0.005, 0.0005, 0.0005, 0.00005])


def test_a_job_fails_if_the_allocated_gpu_is_unavailable(planned, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    results, plan = planned(TINY_YOLO | {"device": "auto"})
    with pytest.raises(UserError, match=r"GPU.*`device: cpu`"):
        run_all_stages(plan, results, True)


def test_data_that_changes_after_planning_is_rejected(planned, tiny_datasets):
    results, plan = planned(TINY_YOLO)
    dataset = tiny_datasets["first"]
    with_other_labels = dataset.with_boxes(dataset.boxes.head(1))
    with_other_files = dataset.with_images(dataset.images.with_columns(pl.col("path").reverse()))
    for changed_dataset in (with_other_labels, with_other_files):
        changed_dataset.save(results.datasets / "first")
        with pytest.raises(UserError, match=r"first.* changed"):
            run_all_stages(plan, results)


def test_a_diverging_run_stops(trained):
    with pytest.raises(UserError, match="lr0"):
        trained(TINY_RCNN | {"optimizer": "SGD", "lr0": 1e12, "steps": 6})


@both_detectors
def test_existing_checkpoints_are_evaluated_without_training(trained, detector, learning_rates):
    (stage,) = trained(detector)
    (evaluated,) = trained(detector | {"checkpoints": stage.weights}, {"old": {}}, results_name="later")
    assert_same_detections(evaluated, stage)
    assert len(learning_rates) == 2

    without_size = {key: value for key, value in detector.items() if key != "imgsz"} | {"checkpoints": stage.weights}
    settings = DETECTOR_TYPES[detector["type"]].model_validate(without_size).resolved(2)
    with pytest.raises(UserError, match=f"imgsz {detector['imgsz']}"):
        settings.check_model(["a", "b"], stage.weights)


def test_every_batch_of_a_mix_follows_the_sampling_weights():
    batches = Budget.from_duration(43, 4, None, 30, [(3, 0.25), (40, 0.75)]).iterate_batch_indices(7)
    assert [sum(index < 3 for index in batch) for batch in batches] == [1] * 30


@pytest.mark.parametrize(("offset", "image_count", "sample_count"), [(0, 3, 30), (3, 40, 90)])
def test_mixing_preserves_the_order_within_a_dataset(offset, image_count, sample_count):
    batches = Budget.from_duration(43, 4, None, 30, [(3, 0.25), (40, 0.75)]).iterate_batch_indices(7)
    indices = [index - offset for batch in batches for index in batch if 0 <= index - offset < image_count]
    unmixed_batches = Budget.from_duration(image_count, 1, None, sample_count).iterate_batch_indices(7)
    assert indices == [index for (index,) in unmixed_batches]


def test_mosaics_follow_the_sampling_weights_of_a_mix(tiny_datasets):
    image_cache = build_image_cache(tiny_datasets["first"], mix=[(1, 0.8), (5, 0.2)])
    image_cache.get_image = Mock(wraps=image_cache.get_image)
    network = build_yolo()
    budget = Budget.from_duration(6, 4, None, 60, image_cache.mix)
    network.begin(budget)
    list(iterate_batches(network.augmenter(image_cache), budget, 0, 0, 0, False))
    loaded_indices = [call.args[0] for call in image_cache.get_image.call_args_list]
    assert len(loaded_indices) > 3 * 4 * 60
    assert loaded_indices.count(0) / len(loaded_indices) == pytest.approx(0.8, abs=0.04)
