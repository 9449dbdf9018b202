"""Builds the tables of confidence intervals and contrasts for one detector's runs on one evaluation set."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import polars as pl

from synthtrial.core.boxes import Floats
from synthtrial.core.processes import SERIAL_POOL, WorkerPool
from synthtrial.design.model import Contrast, RunName
from synthtrial.evaluation.matching import Matches
from synthtrial.evaluation.metrics import METRICS
from synthtrial.evaluation.runs import RUN_COLUMNS
from synthtrial.statistics.bootstrap import ClusterBootstrap
from synthtrial.statistics.contrast_samples import compute_estimate, compute_fold_mean, sample_contrasts
from synthtrial.statistics.intervals import Estimate, compute_seed_bootstrap_interval
from synthtrial.statistics.verdicts import add_verdicts
from synthtrial.study.model import ALL_CLASSES

INTERVALS_SCHEMA = pl.Schema(
    dict.fromkeys(["detector", "regime", "eval_set", "class", "metric"], pl.String)
    | dict.fromkeys(["n_seeds", "n_groups"], pl.Int64)
    | dict.fromkeys(["mean", "sd", "seed_low", "seed_high", "low", "high"], pl.Float64)
    | dict.fromkeys(["seed_share", "image_share", "width_more_seeds", "width_more_images"], pl.Float64)
)
CONTRASTS_SCHEMA = pl.Schema(
    INTERVALS_SCHEMA
    | {"baseline": pl.String, "p": pl.Float64, "p_holm": pl.Float64}
    | dict.fromkeys(["verdict", "withheld", "rare_classes"], pl.String)
    | dict.fromkeys(["judged_mean", "judged_low", "judged_high"], pl.Float64)
)


class Estimator:
    """Estimates contrasts between one detector's runs on one evaluation set. It resamples each run once."""

    def __init__(
        self,
        metrics: pl.DataFrame,
        bootstrap: ClusterBootstrap,
        get_bootstrap_scores: Callable[[RunName], Floats],
        contrasts: Sequence[Contrast],
        workers: WorkerPool = SERIAL_POOL,
    ) -> None:
        """Samples the replicates of `contrasts` whose runs are all in the table `metrics`.

        `get_bootstrap_scores` returns the result of `bootstrap.compute_scores` for a run, and is called in `workers`.
        """
        self.bootstrap = bootstrap
        self._quantities, self._run_values = _group_values_by_run(metrics, bootstrap.classes)
        filtered_contrasts = (contrast.filter_replicates(self._run_values) for contrast in contrasts)
        self.available_contrasts = {contrast.key: contrast for contrast in filtered_contrasts if contrast.replicates}
        samples = sample_contrasts(
            list(self.available_contrasts.values()), self._run_values, bootstrap, get_bootstrap_scores, workers
        )
        self.samples = dict(zip(self.available_contrasts, samples, strict=True))

    @classmethod
    def from_matches(
        cls,
        metrics: pl.DataFrame,
        bootstrap: ClusterBootstrap,
        get_matches: Callable[[RunName], Matches],
        contrasts: Sequence[Contrast],
    ) -> Self:
        """Returns an estimator that resamples what `get_matches` returns. The other arguments are the constructor's."""
        return cls(metrics, bootstrap, lambda run: bootstrap.compute_scores(get_matches(run), run.fold), contrasts)

    def get_seeds(self, detector: str, regime: str) -> tuple[int, ...]:
        """Returns the seeds for which all runs of `detector` in `regime` are available."""
        replicates = self.available_contrasts[detector, regime, None].replicates
        return tuple(next(iter(weights)).seed for weights in replicates)

    def select_available(self, contrasts: Sequence[Contrast]) -> list[Contrast]:
        """Returns those of `contrasts` that have a complete replicate, each with only its complete replicates."""
        available = self.available_contrasts
        return [available[contrast.key] for contrast in contrasts if contrast.key in available]

    def estimate_intervals(self, means: Sequence[Contrast]) -> pl.DataFrame:
        """Returns the rows of the intervals table for the available contrasts in `means`, which have no baseline."""
        tables = [self._summarize_contrast(mean, minimum=0) for mean in self.select_available(means)]
        return pl.concat([pl.DataFrame(schema=INTERVALS_SCHEMA), *tables]).fill_nan(None)

    def estimate_contrasts(self, family: Sequence[Contrast], margin: float) -> pl.DataFrame:
        """Returns the rows of the contrasts table for the available contrasts in `family`.

        Verdicts use the equivalence `margin`, and Holm's adjustment over this family.
        """
        tables = [self._estimate_contrast(contrast) for contrast in self.select_available(family)]
        if not tables:
            return pl.DataFrame(schema=CONTRASTS_SCHEMA)
        table = add_verdicts(pl.concat(tables).fill_nan(None), margin)
        return table.select(CONTRASTS_SCHEMA.names()).cast(CONTRASTS_SCHEMA)

    def _summarize_contrast(self, contrast: Contrast, minimum: float) -> pl.DataFrame:
        samples = self.samples[contrast.key]
        unit_counts = np.repeat(self.bootstrap.class_unit_counts, len(METRICS))
        rows = self._quantities.with_columns(regime=pl.lit(contrast.regime), n_groups=unit_counts)
        estimate = compute_estimate(samples, self.bootstrap)
        return _build_interval_table(rows, compute_fold_mean(samples.values), estimate, minimum)

    def _estimate_contrast(self, contrast: Contrast) -> pl.DataFrame:
        estimate = compute_estimate(self.samples[contrast.key], self.bootstrap, exclude_rare_classes=True)
        low, high = estimate.compute_bounds(minimum=-1)
        rare_classes = ", ".join(self.bootstrap.rare_classes) or None
        return self._summarize_contrast(contrast, minimum=-1).with_columns(
            baseline=pl.lit(contrast.baseline),
            p=estimate.compute_p_value(),
            rare_classes=pl.when(pl.col("class") == ALL_CLASSES).then(pl.lit(rare_classes, pl.String)),
            judged_mean=estimate.mean,
            judged_low=low,
            judged_high=high,
            higher_score=self._compute_highest_regime_mean(contrast),
            test_units=self.bootstrap.class_unit_counts[0],
        )

    def _compute_highest_regime_mean(self, contrast: Contrast) -> Floats:
        regime_means = []
        for regime in {run.regime for run in contrast.runs}:
            values = np.array([self._run_values[run] for run in contrast.runs if run.regime == regime])
            regime_means.append(compute_fold_mean(self.bootstrap.mask_rare_classes(values)))
        return np.max(regime_means, axis=0)


def estimate_training_set_intervals(metrics: pl.DataFrame, means: Sequence[Contrast]) -> pl.DataFrame:
    """Returns the rows of the intervals table for `means`, from one detector's `metrics` on the training labels.

    The training set is fixed rather than sampled, so the intervals cover only the variance between seeds.
    """
    tables = [pl.DataFrame(schema=INTERVALS_SCHEMA)]
    mean_by_key = {mean.key: mean for mean in means}
    for (regime,), regime_metrics in metrics.partition_by("regime", as_dict=True).items():
        classes = sorted(set(regime_metrics["class"]) - {ALL_CLASSES})
        quantities, run_values = _group_values_by_run(regime_metrics, classes)
        mean = mean_by_key[regime_metrics["detector"][0], regime, None].filter_replicates(run_values)
        if not mean.replicates:
            continue
        seed_means = []
        for weights in mean.replicates:
            seed_means.append(compute_fold_mean(np.array([run_values[run] for run in weights])))
        seed_values = np.array(seed_means)
        estimate = Estimate.from_seed_values(seed_values, np.zeros(quantities.height), np.ones(quantities.height))
        rows = quantities.with_columns(regime=pl.lit(regime), n_groups=None)
        tables.append(_build_interval_table(rows, seed_values, estimate, minimum=0))
    return pl.concat(tables).fill_nan(None)


def _group_values_by_run(metrics: pl.DataFrame, classes: Sequence[str]) -> tuple[pl.DataFrame, dict[RunName, Floats]]:
    """Returns a table that names the quantities, and each run's values of them: NaN for a class not in its fold."""
    names = [(class_name, metric) for class_name in (ALL_CLASSES, *classes) for metric in METRICS]
    quantities = pl.DataFrame(names, ["class", "metric"], orient="row")
    indexed_metrics = metrics.join(quantities.with_row_index(), on=["class", "metric"], maintain_order="left")
    run_values = {}
    for run, rows in indexed_metrics.partition_by(*RUN_COLUMNS, as_dict=True).items():
        values = np.full(quantities.height, np.nan)
        values[rows["index"].to_numpy()] = rows["value"].to_numpy()
        run_values[RunName(*run)] = values
    quantities = quantities.with_columns(
        detector=pl.lit(metrics["detector"][0]), eval_set=pl.lit(metrics["eval_set"][0])
    )
    return quantities, run_values


def _build_interval_table(rows: pl.DataFrame, values: Floats, estimate: Estimate, minimum: float) -> pl.DataFrame:
    """Returns `rows` with the columns of `INTERVALS_SCHEMA`. `values` has shape (seeds, rows)."""
    seed_count = len(values)
    low, high = estimate.compute_bounds(minimum)
    seed_low, seed_high = compute_seed_bootstrap_interval(values)
    total_variance = estimate.seed_variance + estimate.image_variance
    with np.errstate(invalid="ignore"):
        seed_fraction = np.where(np.isnan(low), np.nan, estimate.seed_variance / total_variance)
    doubled_seeds = replace(estimate, seed_variance=estimate.seed_variance / 2, seed_df=2 * estimate.seed_df + 1)
    doubled_images = replace(estimate, image_variance=estimate.image_variance / 2, image_df=2 * estimate.image_df + 1)
    table = rows.with_columns(
        n_seeds=seed_count,
        mean=estimate.mean,
        sd=np.sqrt(estimate.seed_variance * seed_count),
        seed_low=seed_low,
        seed_high=seed_high,
        low=low,
        high=high,
        seed_share=seed_fraction,
        image_share=1 - seed_fraction,
        width_more_seeds=np.ptp(doubled_seeds.compute_bounds(minimum), axis=0),
        width_more_images=np.ptp(doubled_images.compute_bounds(minimum), axis=0),
    )
    return table.select(INTERVALS_SCHEMA.names()).cast(INTERVALS_SCHEMA)
