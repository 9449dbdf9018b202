"""Computes the value of a contrast in every fold, seed and bootstrap resample, and derives its estimate."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from synthtrial.core.boxes import Floats
from synthtrial.core.processes import WorkerPool
from synthtrial.design.model import Contrast, RunName
from synthtrial.evaluation.metrics import METRICS
from synthtrial.statistics.bootstrap import ClusterBootstrap
from synthtrial.statistics.intervals import Estimate


@dataclass(frozen=True)
class ContrastSamples:
    """Holds the values of one contrast. A quantity is one metric of one class, and is NaN where the class is absent.

    A linear combination of samples is that of their contrasts, provided that these have the same seeds.
    """

    values: Floats  # (folds, seeds, quantities)
    bootstrap_means: Floats  # (folds, resamples, quantities): the mean over seeds
    bootstrap_seed_map50: Floats  # (folds, seeds, resamples): each seed's mAP50, without rare classes

    def __add__(self, other: "ContrastSamples") -> "ContrastSamples":
        return ContrastSamples(
            self.values + other.values,
            self.bootstrap_means + other.bootstrap_means,
            self.bootstrap_seed_map50 + other.bootstrap_seed_map50,
        )

    def __mul__(self, weight: float) -> "ContrastSamples":
        return ContrastSamples(self.values * weight, self.bootstrap_means * weight, self.bootstrap_seed_map50 * weight)


def sample_contrasts(
    contrasts: Sequence[Contrast],
    run_values: Mapping[RunName, Floats],
    bootstrap: ClusterBootstrap,
    get_bootstrap_scores: Callable[[RunName], Floats],
    workers: WorkerPool,
) -> list[ContrastSamples]:
    """Returns the samples of each of `contrasts`.

    `run_values` holds each run's quantities on the full test set, and `get_bootstrap_scores` returns them in each
    resample of `bootstrap`. `workers` call it once for each run, however many contrasts the run is in.
    """
    fold_indices = {fold: index for index, fold in enumerate(bootstrap.image_units_by_fold)}
    fold_count = len(fold_indices)
    quantity_count = len(next(iter(run_values.values())))
    all_samples = []
    terms_by_run = defaultdict(list)
    for contrast in contrasts:
        seed_count = len(contrast.replicates)
        samples = ContrastSamples(
            values=np.zeros((fold_count, seed_count, quantity_count)),
            bootstrap_means=np.zeros((fold_count, bootstrap.resample_count, quantity_count)),
            bootstrap_seed_map50=np.zeros((fold_count, seed_count, bootstrap.resample_count)),
        )
        all_samples.append(samples)
        for seed_index, weights in enumerate(contrast.replicates):
            for run, weight in weights.items():
                terms_by_run[run].append((samples, seed_index, weight))

    runs = list(terms_by_run)
    for run, run_scores in zip(runs, workers.map(get_bootstrap_scores, runs, "resampling for run"), strict=True):
        scores = run_scores.astype(float)
        fold_index = fold_indices[run.fold]
        map50 = bootstrap.mask_rare_classes(scores[:, :: len(METRICS)])[:, 0]
        for samples, seed_index, weight in terms_by_run[run]:
            seed_count = samples.values.shape[1]
            samples.values[fold_index, seed_index] += weight * run_values[run]
            samples.bootstrap_means[fold_index] += weight / seed_count * scores
            samples.bootstrap_seed_map50[fold_index, seed_index] += weight * map50
    return all_samples


def compute_fold_mean(values: Floats) -> Floats:
    """Returns the mean of `values` along axis 0, ignoring the folds in which a value is NaN."""
    with _suppress_nan_warnings():
        return np.nanmean(values, axis=0)


def compute_estimate(
    samples: ContrastSamples, bootstrap: ClusterBootstrap, exclude_rare_classes: bool = False
) -> Estimate:
    """Returns the estimate of each quantity in `samples`, which `bootstrap` produced.

    With `exclude_rare_classes`, rare classes are NaN and are excluded from the mean over classes. With folds, the
    result's `image_variance` also includes the variance that is due to the training images.
    """
    values = samples.values
    bootstrap_means = samples.bootstrap_means
    if exclude_rare_classes:
        values = bootstrap.mask_rare_classes(values)
        bootstrap_means = bootstrap.mask_rare_classes(bootstrap_means)
    fold_means = bootstrap.compute_weighted_fold_mean(bootstrap_means)
    variance, degrees_of_freedom = bootstrap.compute_variance(fold_means, exclude_rare_classes)
    if len(values) > 1:
        variance = variance + bootstrap.fold_variance_factor * _compute_between_fold_variance(values)
    return Estimate.from_seed_values(compute_fold_mean(values), variance, degrees_of_freedom)


def compute_seed_image_variance(samples: ContrastSamples, bootstrap: ClusterBootstrap) -> float:
    """Returns the seed-by-image interaction variance of one seed's mAP50 in `samples`, which `bootstrap` produced.

    More test images reduce it.
    """
    map50 = bootstrap.compute_weighted_fold_mean(samples.bootstrap_seed_map50.transpose(0, 2, 1))
    residuals = map50 - map50.mean(axis=1, keepdims=True)
    with _suppress_nan_warnings():
        return float(np.nanvar(residuals, axis=0).sum()) / max(residuals.shape[1] - 1, 1)


def compute_seed_fold_variance(samples: ContrastSamples, bootstrap: ClusterBootstrap) -> float:
    """Returns what one seed's interaction with the folds of `bootstrap` adds to the training-set variance of `samples`.

    More seeds reduce it.
    """
    map50 = bootstrap.mask_rare_classes(samples.values)[..., 0]
    residuals = map50 - map50.mean(axis=1, keepdims=True)
    variance_sum = float(_compute_between_fold_variance(residuals[:, None]).sum())
    return bootstrap.fold_variance_factor * variance_sum / max(residuals.shape[1] - 1, 1)


def _compute_between_fold_variance(values: Floats) -> Floats:
    """Returns the variance between folds of the mean over seeds. `values` has shape (folds, seeds, quantities).

    The component that the test images explain is not subtracted. A few folds often agree by chance, and subtracting it
    would then leave no variance for the training images.
    """
    with _suppress_nan_warnings():
        return np.nan_to_num(np.nanvar(values.mean(axis=1), axis=0, ddof=1))


@contextmanager
def _suppress_nan_warnings() -> Iterator[None]:
    with warnings.catch_warnings(), np.errstate(invalid="ignore", divide="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)
        yield
