"""Builds training batches. Each sample depends only on the seed and its position, whichever worker builds it."""

import random
import signal
from collections.abc import Generator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from synthtrial.core.signals import STOP_SIGNALS
from synthtrial.detectors.budget import Budget
from synthtrial.detectors.network import Augmenter


def derive_seed(seed: int, *position: int) -> int:
    """Returns an independent 32-bit seed for `position`, such as a batch index, in the run with `seed`."""
    return int(np.random.SeedSequence(seed, spawn_key=position).generate_state(1)[0])


@dataclass
class _BatchDataset(Dataset[Any]):
    augmenter: Augmenter
    budget: Budget
    seed: int

    def __getitem__(self, batch_key: tuple[int, list[int]]) -> Any:
        batch_index, image_indices = batch_key
        remaining_epochs = self.budget.epoch_count - self.budget.get_epoch(batch_index)
        samples = []
        for sample_index, image_index in enumerate(image_indices):
            sample_seed = derive_seed(self.seed, batch_index, sample_index)
            random.seed(sample_seed)
            np.random.seed((sample_seed + 1) & 0xFFFFFFFF)
            samples.append(self.augmenter.sample(image_index, remaining_epochs))
        return self.augmenter.collate(samples)


def iterate_batches(
    augmenter: Augmenter, budget: Budget, seed: int, first_index: int, worker_count: int, pin_memory: bool
) -> Generator[Any, None, None]:
    """Yields the batches of `budget` for `seed`, from `first_index` on, built by `augmenter`.

    `worker_count` and `pin_memory` are passed to the data loader.
    """
    yield from DataLoader(
        _BatchDataset(augmenter, budget, seed),
        batch_size=None,
        sampler=islice(enumerate(budget.iterate_batch_indices(seed)), first_index, None),
        num_workers=worker_count,
        pin_memory=pin_memory,
        worker_init_fn=_ignore_stop_signals,
        multiprocessing_context="fork" if worker_count else None,
    )


def build_replacement_batch(augmenter: Augmenter, budget: Budget, seed: int, batch_index: int, attempt: int) -> Any:
    """Returns a replacement for the batch `batch_index`, whose loss or gradients were not finite.

    It has the images of the batch that is `attempt` batches later, with new augmentations.
    """
    source_index = (batch_index + attempt) % budget.batch_count
    image_indices = next(islice(budget.iterate_batch_indices(seed), source_index, None))
    return _BatchDataset(augmenter, budget, derive_seed(seed, attempt))[batch_index, image_indices]


def _ignore_stop_signals(_: int) -> None:
    """Keeps a worker alive until training has saved its state, since Slurm signals every process of a job."""
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
