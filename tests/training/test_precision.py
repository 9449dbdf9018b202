"""Mixed precision and non-finite batches. CUDA's autocast and loss scaler also run on a CPU."""

from functools import partial
from itertools import count

import pytest
import torch
from builders import TINY_YOLO
from torch.optim.optimizer import register_optimizer_step_post_hook
from training.helpers import inject_sigterm, read_record, read_state_dict

from synthtrial.core.errors import UserError
from synthtrial.core.files import hash_file
from synthtrial.detectors.yolo.network import Yolo
from synthtrial.training.hardware import Hardware


@pytest.fixture
def fp16_on_cpu(monkeypatch):
    hardware = Hardware(torch.device("cpu"), "fp16", 1)
    monkeypatch.setattr("synthtrial.training.networks.configure_hardware", lambda *_: hardware)


def compute_loss_with_infinite_gradient(network):
    """Returns 0 as a square root, whose derivative is infinite there."""
    return (next(network.model.parameters()).sum() * 0).sqrt()


def test_fp16_overflows_cost_no_step_and_no_batch(trained, monkeypatch, fp16_on_cpu):
    detector = TINY_YOLO | {"steps": None, "epochs": 2, "batch": 3, "nbs": 6, "warmup_epochs": 0}
    scaler_class = torch.amp.GradScaler
    overflow_counts = []
    parameters = []
    for exponent in (16, 18):
        monkeypatch.setattr(torch.amp, "GradScaler", partial(scaler_class, init_scale=2.0**exponent))
        (stage,) = trained(detector, results_name=str(exponent))
        record = read_record(stage)
        assert record["batches"] == 4
        assert record["steps"] == 2
        overflow_counts.append(record["skipped_steps"])
        parameters.append(list(torch.load(stage.weights, weights_only=False)["model"].parameters()))
    assert overflow_counts[0] > 0
    assert overflow_counts[1] == overflow_counts[0] + 2
    assert all(map(torch.equal, *parameters))


def test_gradients_that_overflow_at_every_scale_stop_the_run(trained, monkeypatch, fp16_on_cpu):
    monkeypatch.setattr(Yolo, "loss", lambda network, _: compute_loss_with_infinite_gradient(network))
    with pytest.raises(UserError, match=r"gradients .* batch 1\b"):
        trained(TINY_YOLO)


def test_an_fp16_run_resumes_with_the_loss_scale(trained, monkeypatch, fp16_on_cpu):
    detector = TINY_YOLO | {"steps": 3, "batch": 2}
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=2.0**20))
    (uninterrupted,) = trained(detector)
    trained_indices = inject_sigterm(monkeypatch, batch_index=0)
    with pytest.raises(UserError, match="1 of 3"):
        trained(detector, results_name="stopped")
    (resumed,) = trained(detector, results_name="stopped")
    assert trained_indices == [0, 1, 2]
    assert hash_file(resumed.weights) == hash_file(uninterrupted.weights)
    assert read_record(uninterrupted)["skipped_steps"] > 0
    assert read_record(resumed)["skipped_steps"] == read_record(uninterrupted)["skipped_steps"]


@pytest.mark.parametrize("non_finite_value", ["loss", "gradients"])
def test_one_non_finite_batch_costs_no_update_and_corrupts_no_weight(trained, monkeypatch, non_finite_value):
    compute_loss = Yolo.loss
    call_numbers = count(1)
    updates = []

    def compute_loss_with_injection(network, batch):
        if next(call_numbers) != 2:
            return compute_loss(network, batch)
        if non_finite_value == "loss":  # The NaN passes through every BatchNorm layer.
            return compute_loss(network, batch | {"img": batch["img"] * float("nan")})
        return compute_loss(network, batch) + compute_loss_with_infinite_gradient(network)

    monkeypatch.setattr(Yolo, "loss", compute_loss_with_injection)
    with register_optimizer_step_post_hook(lambda *_: updates.append(1)):
        (stage,) = trained(TINY_YOLO | {"steps": 3})
    record = read_record(stage)
    assert len(updates) == 3
    assert record["steps"] == 3
    assert record["skipped_steps"] == 1
    assert all(tensor.isfinite().all() for tensor in read_state_dict(stage).values())
