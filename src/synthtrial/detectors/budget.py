"""The length of a training run, and the images of each of its batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, count, islice

import numpy as np

STEP_BUDGET_EPOCH_COUNT = 100
DEFAULT_WARMUP_DIVISOR = 20  # The default warm-up takes a twentieth of the budget.
Mix = Sequence[tuple[int, float]]  # the image count and the sampling weight of each of the concatenated datasets


@dataclass(frozen=True)
class Budget:
    """The numbers of batches and epochs of a training run.

    With `steps`, an epoch is a hundredth of the budget, so that every regime has the same schedule.
    """

    image_count: int
    batch_size: int
    epoch_count: int
    batch_count: int
    has_full_batches: bool
    mix: Mix = ()

    @classmethod
    def from_duration(
        cls, image_count: int, batch_size: int, epochs: int | None, steps: int | None, mix: Mix = ()
    ) -> "Budget":
        """Returns the budget of `steps`, or else of `epochs` over `image_count` images, in batches of `batch_size`."""
        if steps:
            return cls(image_count, batch_size, STEP_BUDGET_EPOCH_COUNT, steps, True, mix)
        assert epochs
        batches_per_epoch = -(-image_count // batch_size)
        return cls(image_count, batch_size, epochs, epochs * batches_per_epoch, False, mix)

    @property
    def batches_per_epoch(self) -> float:
        return self.batch_count / self.epoch_count

    @property
    def images_seen(self) -> int:
        return self.batch_count * self.batch_size if self.has_full_batches else self.epoch_count * self.image_count

    def get_epoch(self, batch_index: int) -> int:
        """Returns the index of the epoch that contains `batch_index`."""
        return batch_index * self.epoch_count // self.batch_count

    def get_cosine_factor(self, batch_index: int) -> float:
        """Returns the learning rate factor at `batch_index` of a cosine decay from 1 to 0."""
        return (1 + math.cos(math.pi * batch_index / self.batch_count)) / 2

    def get_warmup_factor(self, batch_index: int, warmup_epochs: float | None) -> float:
        """Returns the learning rate factor at `batch_index` of a linear warm-up over `warmup_epochs`."""
        return min((batch_index + 1) / max(self.get_warmup_epochs(warmup_epochs) * self.batches_per_epoch, 1), 1)

    def get_warmup_epochs(self, warmup_epochs: float | None) -> float:
        """Returns the length of the warm-up in epochs, which is `warmup_epochs` unless that is None."""
        return self.epoch_count / DEFAULT_WARMUP_DIVISOR if warmup_epochs is None else warmup_epochs

    def get_first_batch(self, epoch: float) -> int:
        """Returns the index of the first batch whose epoch is at least `epoch`."""
        return -(-math.ceil(epoch) * self.batch_count // self.epoch_count)

    def iterate_batch_indices(self, seed: int) -> Iterator[list[int]]:
        """Yields the image indices of each batch for `seed`. No image repeats before all of its dataset is seen."""
        if self.mix:
            indices = _iterate_mixed_indices(self.mix, seed)
        else:
            indices = _iterate_shuffled_indices(self.image_count, seed)
        streams = [indices] if self.has_full_batches else (islice(indices, self.image_count) for _ in count())
        batches = chain.from_iterable(_iterate_chunks(stream, self.batch_size) for stream in streams)
        return islice(batches, self.batch_count)


def _iterate_shuffled_indices(image_count: int, seed: int) -> Iterator[int]:
    for pass_index in count():
        yield from np.random.default_rng([seed, pass_index]).permutation(image_count).tolist()


def _iterate_mixed_indices(mix: Mix, seed: int) -> Iterator[int]:
    """Yields indices from the dataset that is furthest below its sampling weight. Each keeps the order it has alone."""
    offsets = [0, *accumulate(size for size, _ in mix)]
    streams = [_iterate_shuffled_indices(size, seed) for size, _ in mix]
    total_weight = sum(weight for _, weight in mix)
    sample_counts = [0] * len(mix)
    for total_count in count(1):
        deficits = [weight / total_weight * total_count - sample_counts[index] for index, (_, weight) in enumerate(mix)]
        dataset_index = deficits.index(max(deficits))
        sample_counts[dataset_index] += 1
        yield offsets[dataset_index] + next(streams[dataset_index])


def _iterate_chunks(stream: Iterator[int], size: int) -> Iterator[list[int]]:
    while chunk := list(islice(stream, size)):
        yield chunk
