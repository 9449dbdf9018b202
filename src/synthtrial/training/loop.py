"""The training loop that all built-in networks share."""

import io
import math
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from synthtrial.core.errors import UserError
from synthtrial.core.files import atomic_write
from synthtrial.core.progress import TRAINING_LABEL, log, track_progress
from synthtrial.core.signals import on_stop_signal
from synthtrial.detectors.budget import Budget
from synthtrial.detectors.network import Network
from synthtrial.detectors.versions import TRAINING_VERSION
from synthtrial.training.batches import build_replacement_batch, derive_seed, iterate_batches
from synthtrial.training.hardware import Hardware
from synthtrial.training.image_cache import ImageCache

AtomicWriter = Callable[[Path], AbstractContextManager[Path]]
SECONDS_BETWEEN_SAVES = 300.0
MAX_HALVING_COUNT = 24  # of the fp16 loss scale in one step; it starts at 2**16
MAX_REPLACEMENT_COUNT = 8  # of consecutive batches whose loss or gradients are not finite


@dataclass
class Progress:
    """The counters and metrics of a training run. The field names are stored in `state.pt`."""

    batches: int = 0
    steps: int = 0
    skipped_steps: int = 0  # attempts with a non-finite loss or gradient; they cost time, but none of the budget
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)  # of the current epoch
    curve: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int | None = None
    best_score: float = -1.0
    best_weights: dict[str, torch.Tensor] | None = None


@dataclass
class Training:
    """Trains `network` on `image_cache`, and saves its state to `state_file` so that it can resume."""

    network: Network[Any]
    image_cache: ImageCache
    seed: int
    hardware: Hardware
    state_file: Path
    validate: Callable[[], float] | None = None  # returns the validation score, for `checkpoint: best`
    writer: AtomicWriter = atomic_write

    def __post_init__(self) -> None:
        settings = self.network.settings
        self.budget = Budget.from_duration(
            len(self.image_cache), settings.batch, settings.epochs, settings.steps, self.image_cache.mix
        )
        self.optimizer = self.network.to(self.hardware.device).begin(self.budget)
        self.scaler = torch.amp.GradScaler(self.hardware.device.type, enabled=self.hardware.precision == "fp16")
        self.progress = Progress()
        modules = self.network.model.modules()
        self.norm_layers = [module for module in modules if getattr(module, "track_running_stats", False)]
        self.augmenter = self.network.augmenter(self.image_cache)
        self.pending_batches: dict[int, Any] = {}  # the batches since the last optimizer step, by index
        self.saved_statistics: list[torch.Tensor] = []  # BatchNorm's running statistics at the last optimizer step

    def run(self) -> Progress:
        """Trains to the end of the budget, resuming from the saved state if there is one, and returns the progress."""
        if self.state_file.exists():
            self._restore_state()
        budget = self.budget
        is_gpu = self.hardware.is_gpu
        first_index = self.progress.batches
        worker_count = self.hardware.threads - 1 if is_gpu else 0
        batches = iterate_batches(self.augmenter, budget, self.seed, first_index, worker_count, pin_memory=is_gpu)
        stop_event = threading.Event()
        last_save_time = time.monotonic()
        start_time = last_save_time - self.progress.seconds
        with closing(batches), on_stop_signal(stop_event.set):
            for batch in track_progress(batches, budget.batch_count, TRAINING_LABEL, completed_count=first_index):
                self._learn(batch)
                self.progress.seconds = time.monotonic() - start_time
                if self.pending_batches:
                    continue  # Gradients that are still being accumulated are not part of the saved state.
                if stop_event.is_set() or time.monotonic() - last_save_time >= SECONDS_BETWEEN_SAVES:
                    self._save_state()
                    last_save_time = time.monotonic()
                    if stop_event.is_set():
                        raise UserError(
                            f"Stopped by a signal, as after a timeout or a cancellation, at batch "
                            f"{self.progress.batches} of {budget.batch_count}. The next attempt resumes from there."
                        )
        if self.progress.best_weights:
            self.network.final.load_state_dict(self.progress.best_weights)
        return self.progress

    def _learn(self, batch: Any) -> None:
        progress = self.progress
        accumulation_count = self.network.schedule(self.optimizer, self.budget, progress.batches)
        if not self.pending_batches:
            self._save_running_statistics()
        self.pending_batches[progress.batches] = batch
        is_step = len(self.pending_batches) >= accumulation_count
        loss = self._compute_gradients(progress.batches, batch)
        progress.losses.append(self._retry_until_finite(loss, is_step))
        progress.batches += 1
        if is_step:
            self.pending_batches.clear()
            progress.steps += 1
            self.network.after_step(progress.steps)
        if self.budget.get_epoch(progress.batches) > self.budget.get_epoch(progress.batches - 1):
            self._finalize_epoch()

    def _compute_gradients(self, batch_index: int, batch: Any) -> float:
        """Runs the forward and backward pass on `batch`, and returns its loss."""
        # Some models draw a label-dependent amount from torch's generator. Reseeding keeps regimes paired.
        torch.manual_seed(derive_seed(self.seed, batch_index))
        with self.hardware.enable_autocast():
            loss = self.network.loss(batch)
        loss_value = loss.item()  # This synchronizes first, so that the backward pass overlaps with Python's work.
        self.scaler.scale(loss).backward()
        return loss_value

    def _retry_until_finite(self, loss: float, is_step: bool) -> float:
        """Takes an optimizer step if `is_step`, retrying while `loss` or a gradient is not finite. Returns the loss.

        Skipping a step would shorten each regime by a different amount. So gradients that overflow in fp16 are
        recomputed at a lower loss scale, and any other non-finite batch is replaced.
        """
        halving_count = 0
        replacement_count = 0
        while not (math.isfinite(loss) and (not is_step or self._try_step())):
            self.progress.skipped_steps += 1
            if math.isfinite(loss) and self.scaler.is_enabled() and halving_count < MAX_HALVING_COUNT:
                halving_count += 1
            elif replacement_count < MAX_REPLACEMENT_COUNT:
                replacement_count += 1
                self.pending_batches = {
                    index: build_replacement_batch(self.augmenter, self.budget, self.seed, index, replacement_count)
                    for index in self.pending_batches
                }
                # The loss scale was not the cause, and small gradients would now underflow.
                if halving_count == MAX_HALVING_COUNT:
                    self.scaler.update(self.scaler.get_scale() * 2.0**halving_count)
                    halving_count = 0
            else:
                raise self._build_divergence_error(loss)
            self.optimizer.zero_grad()
            for buffer, saved_buffer in zip(self._get_running_statistics(), self.saved_statistics, strict=True):
                buffer.copy_(saved_buffer)
            losses = [self._compute_gradients(index, batch) for index, batch in self.pending_batches.items()]
            loss = next((value for value in losses if not math.isfinite(value)), losses[-1])
        return loss

    def _build_divergence_error(self, loss: float) -> UserError:
        symptom = "gradients are not finite" if math.isfinite(loss) else f"loss is {loss}"
        hint = "Lower lr0, or use bf16 or fp32" if self.scaler.is_enabled() else "Lower lr0"
        return UserError(f"The {symptom} at batch {self.progress.batches + 1}, also with other images. {hint}.")

    def _save_running_statistics(self) -> None:
        buffers = self._get_running_statistics()
        self.saved_statistics = self.saved_statistics or [buffer.clone() for buffer in buffers]
        if buffers:
            torch._foreach_copy_(self.saved_statistics, buffers)  # Separate copies would be hundreds of launches.

    def _get_running_statistics(self) -> list[torch.Tensor]:
        """Returns BatchNorm's running statistics, which one forward pass with a NaN would corrupt permanently."""
        return [buffer for layer in self.norm_layers for buffer in (layer.running_mean, layer.running_var)]

    def _try_step(self) -> bool:
        """Takes an optimizer step if the gradients are finite, and returns whether they were."""
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.network.model.parameters(), self.network.max_gradient_norm)
        is_finite = bool(norm.isfinite())
        if is_finite:
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return is_finite

    def _finalize_epoch(self) -> None:
        progress = self.progress
        epoch = self.budget.get_epoch(progress.batches)
        score = self.validate() if self.validate else None
        # A tie selects the later epoch, so that a constant score of 0 does not select an untrained model.
        if score is not None and score >= progress.best_score:
            progress.best_epoch = epoch
            progress.best_score = score
            progress.best_weights = deepcopy(self.network.final.state_dict())
        loss = sum(progress.losses) / len(progress.losses)
        lr = self.optimizer.param_groups[-1]["lr"]
        progress.curve.append({"epoch": epoch, "step": progress.steps, "loss": loss, "lr": lr, "val_map50_95": score})
        progress.losses = []

    def _get_stateful_components(self) -> dict[str, Any]:
        network = self.network
        return {"model": network.model, "final": network.final, "optimizer": self.optimizer, "scaler": self.scaler}

    def _save_state(self) -> None:
        state = {name: component.state_dict() for name, component in self._get_stateful_components().items()}
        state |= {"progress": asdict(self.progress), "precision": self.hardware.precision}
        state |= {"training_version": TRAINING_VERSION, "engine": self.network.engine}
        save_tensors(state, self.state_file, self.writer)

    def _restore_state(self) -> None:
        try:
            state = torch.load(self.state_file, map_location="cpu", weights_only=True)
        except Exception:  # Unpickling can raise anything.
            log.info("restarting, because the saved state is corrupt")
            return
        if state["precision"] != self.hardware.precision:
            log.info("restarting, because the saved state was trained in %s", state["precision"])
            return
        # A record names one version and one engine, so a run never continues under another.
        if (state.get("training_version"), state.get("engine")) != (TRAINING_VERSION, self.network.engine):
            log.info("restarting, because the saved state has another training version or engine")
            return
        for name, component in self._get_stateful_components().items():
            component.load_state_dict(state[name])
        self.progress = Progress(**state["progress"])
        log.info("resuming from batch %d", self.progress.batches)


def save_tensors(content: dict[str, Any], path: Path, writer: AtomicWriter = atomic_write) -> None:
    """Serializes `content` with `torch.save`, and writes it to `path` through `writer`."""
    # Given a path, torch writes its name into the file, and reports a full disk with an obscure error.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with writer(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())
