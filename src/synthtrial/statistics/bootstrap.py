"""Estimates the variance that is due to the choice of test images, by a cluster bootstrap.

A unit is an independent group of images, such as the frames of one video. A quantity is one metric of one class, in the
order of the metrics table: the mean over classes comes first.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import polars as pl
from numpy.typing import NDArray

from synthtrial.core.boxes import Floats
from synthtrial.core.files import compute_digest
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.folds import Folds
from synthtrial.evaluation.matching import Ints, Matches
from synthtrial.evaluation.metrics import METRICS, compute_weighted_scores

DEFAULT_RESAMPLE_COUNT = 2000
MIN_UNIT_COUNT = 5  # A class in fewer units is rare, and gets no confidence interval.
MAX_CELLS_PER_BATCH = 4_000_000  # resamples times images or boxes


@dataclass(frozen=True)
class ClusterBootstrap:
    """Resamples the units of a test set with replacement. All runs get the same resamples, so contrasts stay paired."""

    image_units: Ints  # the unit index of each image
    classes: list[str]  # the classes that have ground truth
    class_presence: NDArray[np.bool_]  # (images, classes)
    resample_count: int
    image_units_by_fold: dict[int | None, Ints]  # the unit index of each image in each fold's test set
    fold_variance_factor: float = 0.0  # scales the variance between folds, whose training sets overlap

    @classmethod
    def from_dataset(cls, dataset: Dataset, resample_count: int = DEFAULT_RESAMPLE_COUNT) -> "ClusterBootstrap":
        """Returns a bootstrap with `resample_count` resamples of the test set `dataset`, without folds."""
        # Units are numbered by content, so that renaming a file does not change the resamples.
        unit_ranks = dataset.images.select(pl.col("sha256").min().over("unit").rank("dense") - 1).to_series()
        image_units = unit_ranks.to_numpy().astype(np.int64)
        classes = sorted(set(dataset.objects["class"]))
        objects = dataset.objects.join(dataset.images.select("image_id").with_row_index(), on="image_id")
        class_presence = np.zeros((len(dataset), len(classes)), bool)
        class_presence[objects["index"], np.searchsorted(classes, objects["class"])] = True
        return cls(image_units, classes, class_presence, resample_count, {None: image_units})

    @classmethod
    def from_folds(
        cls, folds: Folds, reference: str, dataset_store: DatasetStore, resample_count: int = DEFAULT_RESAMPLE_COUNT
    ) -> "ClusterBootstrap":
        """Returns a bootstrap with `resample_count` resamples of the test set `reference` of `dataset_store`.

        The images of all `folds` are resampled together, so an image in several folds has the same weight in each.
        """
        merged_set = dataset_store.merge_folds(folds.resolve_all(reference))
        bootstrap = cls.from_dataset(merged_set, resample_count)
        unit_by_hash = dict(zip(merged_set.images["sha256"], bootstrap.image_units.tolist(), strict=True))
        image_units_by_fold = {}
        for fold in folds.numbers:
            hashes = dataset_store[folds.resolve_reference(reference, fold)].images["sha256"]
            image_units_by_fold[fold] = np.array([unit_by_hash[sha256] for sha256 in hashes])
        # This is the correction of Nadeau and Bengio.
        fold_variance_factor = 1 / len(folds.numbers) + folds.test_fraction / folds.train_fraction
        return replace(bootstrap, image_units_by_fold=image_units_by_fold, fold_variance_factor=fold_variance_factor)

    @property
    def unit_count(self) -> int:
        """The number of units, including those without objects."""
        return int(self.image_units.max()) + 1

    @cached_property
    def class_unit_counts(self) -> Ints:
        """The number of units that have any object, followed by the number that have each class."""
        return np.count_nonzero(self._count_images_by_unit(exclude_rare_classes=False), axis=1)

    @property
    def rare_classes(self) -> list[str]:
        """The classes that occur in fewer than `MIN_UNIT_COUNT` units."""
        return [name for name, is_common in zip(self.classes, self._is_common_class, strict=True) if not is_common]

    @property
    def _is_common_class(self) -> NDArray[np.bool_]:
        return self.class_unit_counts[1:] >= MIN_UNIT_COUNT

    @property
    def _unit_multiplicities(self) -> NDArray[np.uint8]:
        return _draw_unit_multiplicities(self.unit_count, self.resample_count)

    def compute_signature(self, fold: int | None) -> str:
        """Returns a hash of everything but the matches that `compute_scores` depends on in `fold`."""
        image_units = self.image_units_by_fold[fold].tolist()
        return compute_digest(self.resample_count, self.unit_count, self.classes, image_units)

    def compute_scores(self, matches: Matches, fold: int | None = None) -> Floats:
        """Returns the scores of `matches`, a run's in `fold`, with shape (resamples, quantities).

        They are in single precision, which is sufficient for a variance.
        """
        cells_per_resample = max(matches.image_count, matches.ground_truth.height, matches.detections.height // 4)
        batch_size = max(1, MAX_CELLS_PER_BATCH // cells_per_resample)
        scores: np.ndarray = np.full((self.resample_count, len(self.classes) + 1, len(METRICS)), np.nan, np.float32)
        class_indices = [0, *(self.classes.index(name) + 1 for name in matches.classes)]
        for start in range(0, self.resample_count, batch_size):
            batch = slice(start, start + batch_size)
            weights: np.ndarray = self._unit_multiplicities[batch, self.image_units_by_fold[fold]].astype(np.float32)
            scores[batch, class_indices] = compute_weighted_scores(matches, weights)
        return scores.reshape(self.resample_count, -1)

    def compute_weighted_fold_mean(self, scores: Floats) -> Floats:
        """Returns the mean over folds of `scores`, which has shape (folds, resamples, k).

        In each resample, a fold is weighted by the mean multiplicity of its images.
        """
        if len(scores) == 1:
            return scores[0]
        weights = self._fold_weights[..., None] * np.isfinite(scores)
        with np.errstate(invalid="ignore"):
            return (np.nan_to_num(scores) * weights).sum(axis=0) / weights.sum(axis=0)

    @cached_property
    def _fold_weights(self) -> Floats:
        multiplicities = self._unit_multiplicities
        return np.array([multiplicities[:, units].mean(axis=1) for units in self.image_units_by_fold.values()])

    def mask_rare_classes(self, scores: Floats) -> Floats:
        """Returns `scores` with NaN for rare classes, and with the mean over classes recomputed without them.

        The last axis of `scores` holds the quantities.
        """
        row_count = len(self.classes) + 1
        class_scores = scores.reshape(-1, row_count, scores.shape[-1] // row_count)[:, 1:]
        class_scores = np.where(self._is_common_class[:, None], class_scores, np.nan)
        with np.errstate(invalid="ignore"):
            mean = np.nansum(class_scores, axis=1, keepdims=True) / np.isfinite(class_scores).sum(axis=1, keepdims=True)
        return np.concatenate([mean, class_scores], axis=1).reshape(scores.shape)

    def compute_variance(self, scores: Floats, exclude_rare_classes: bool = False) -> tuple[Floats, Floats]:
        """Returns the variance of each quantity and its degrees of freedom. Both are NaN if there are too few units.

        `scores` has shape (resamples, quantities). `exclude_rare_classes` states that its mean over classes omits them.
        """
        metric_count = len(METRICS)
        unit_sizes = self._count_images_by_unit(exclude_rare_classes)
        # This is Kish's effective sample size: one long video and four images carry less information than five images.
        effective_counts = unit_sizes.sum(axis=1) ** 2 / (unit_sizes**2).sum(axis=1).clip(1)
        has_too_few_units = np.count_nonzero(unit_sizes, axis=1) < MIN_UNIT_COUNT
        unit_counts = np.repeat(np.where(has_too_few_units, np.nan, effective_counts), metric_count)
        variance = np.nanvar(np.where(np.isnan(unit_counts), 0, scores), axis=0, ddof=1)

        # If classes with few units dominate the mean's variance, they limit its degrees of freedom (Satterthwaite).
        class_variances = variance.reshape(-1, metric_count)[1:]
        class_dfs = unit_counts.reshape(-1, metric_count)[1:] - 1
        with np.errstate(invalid="ignore"):
            pooled_counts = 1 + class_variances.sum(axis=0) ** 2 / np.nansum(class_variances**2 / class_dfs, axis=0)
        unit_counts[:metric_count] = np.where(pooled_counts < unit_counts[0] / 2, pooled_counts, unit_counts[0])
        # The bootstrap variance divides by n, whereas the sample variance divides by n - 1.
        return variance * unit_counts / (unit_counts - 1), unit_counts - 1

    def _count_images_by_unit(self, exclude_rare_classes: bool) -> Floats:
        """Returns how many images of each unit count toward each score, with shape (1 + classes, units)."""
        presence = self.class_presence[:, self._is_common_class] if exclude_rare_classes else self.class_presence
        image_masks = (presence.any(axis=1), *self.class_presence.T)
        return np.array([np.bincount(self.image_units, mask, self.unit_count) for mask in image_masks])


@lru_cache(maxsize=1)
def _draw_unit_multiplicities(unit_count: int, resample_count: int) -> NDArray[np.uint8]:
    """Returns how many times each resample contains each unit, with shape (resamples, units)."""
    generator = np.random.default_rng(0)
    probabilities = np.full(unit_count, 1 / unit_count)
    return np.array([generator.multinomial(unit_count, probabilities) for _ in range(resample_count)], np.uint8)
