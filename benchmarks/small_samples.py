"""Measures coverage and power under cross-validation, the coverage of `worth`, and the accuracy of the power analysis.

    python benchmarks/small_samples.py [folds] [worth] [forecast] [--trials 300] [--processes 2] [--results DIRECTORY]

Each trial draws new images and seeds, for the learner of toy_learner.py. The study file, the design, the split, the
nested samples, scoring and every estimate are the product's code. The true value is the mean over many new training
sets of the same size, on a very large test set.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from interval_coverage import compute_map50
from result_tables import ResultRow, add_results_option, report_table
from scipy.special import stdtrit
from toy_learner import Population, simulate_dataset, simulate_run

from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.operations.split import assign_folds
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.expansion import build_design
from synthtrial.design.model import Design
from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
from synthtrial.evaluation.metrics import score_matches
from synthtrial.evaluation.runs import RUN_COLUMNS, concatenate_run_tables
from synthtrial.experiments import add_experiments, worth
from synthtrial.statistics.bootstrap import ClusterBootstrap
from synthtrial.statistics.contrast_samples import compute_estimate
from synthtrial.statistics.estimates import Estimator
from synthtrial.statistics.power_analysis import compute_power_table
from synthtrial.study.model import Study
from synthtrial.workflow.study_loading import MODEL_REGISTRY

RESAMPLE_COUNT = 200
REFERENCE_GAIN = 0.1
HALF_SPLIT = {"fractions": {"train": 0.5, "test": 0.5}}
REPEATED_SPLITS = {"repeats": 5, "fractions": {"train": 0.7, "test": 0.3}}
REGIMES = {"real": {"train": "splits.train"}, "mixed": {"mix": {"splits.train": 0.5, "synthetic": 0.5}}}
SIZES = [8, 16, 32, 64]


@dataclass(frozen=True)
class Setting:
    """Describes a simulated study."""

    name: str
    split: dict[str, Any]  # the keys of the operation `split`
    population: Population = field(default_factory=Population)
    image_count: int = 60
    seed_count: int = 3


class ForecastSetting(NamedTuple):
    """Describes a simulated study, and the larger one whose interval width it predicts."""

    setting: Setting
    seed_count: int
    size_factor: int


VARIABLE_QUALITY = Population(quality_effect=3)
FOLD_SETTINGS = (
    Setting("One 50/50 split", HALF_SPLIT),
    Setting("3 folds", {"folds": 3}),
    Setting("5 folds", {"folds": 5}),
    Setting("5 repeats, 70/30", REPEATED_SPLITS),
    Setting("One 50/50 split", HALF_SPLIT, seed_count=5),
    Setting("3 folds", {"folds": 3}, seed_count=5),
    Setting("5 folds", {"folds": 5}, seed_count=5),
    Setting("3 folds", {"folds": 3}, image_count=30),
    Setting("3 folds, groups of 3 images", {"folds": 3}, Population(group_size=3)),
    Setting("5 folds, a class with 6% of the objects", {"folds": 5}, Population(class_fractions=(0.6, 0.34, 0.06))),
    Setting("One 50/50 split, high training-set variance", HALF_SPLIT, VARIABLE_QUALITY, seed_count=5),
    Setting("3 folds, high training-set variance", {"folds": 3}, VARIABLE_QUALITY, seed_count=5),
    Setting("5 folds, high training-set variance", {"folds": 5}, VARIABLE_QUALITY, seed_count=5),
    Setting("5 repeats, high training-set variance", REPEATED_SPLITS, VARIABLE_QUALITY, seed_count=5),
)
WORTH_SETTINGS = (
    Setting("One 50/50 split", HALF_SPLIT, Population(domain_shift=1.5), 128, 5),
    Setting("3 folds", {"folds": 3}, Population(domain_shift=1.5), 96, 3),
)
FORECAST_SETTINGS = (
    ForecastSetting(Setting("Image variance dominates", HALF_SPLIT, Population(seed_sd=0.03)), 5, 2),
    ForecastSetting(Setting("Both variances matter", HALF_SPLIT, seed_count=5), 12, 4),
    ForecastSetting(Setting("Seed variance dominates", HALF_SPLIT, Population(seed_sd=0.5)), 8, 1),
    ForecastSetting(Setting("Seed variance dominates", HALF_SPLIT, Population(seed_sd=0.5), seed_count=8), 20, 2),
    ForecastSetting(Setting("3 folds", {"folds": 3}), 8, 1),
    ForecastSetting(Setting("3 folds, whose models also train on the additional images", {"folds": 3}), 8, 2),
)


@cache
def get_synthetic_dataset(population: Population) -> Dataset:
    """Returns the synthetic dataset of `population`. It is fixed, since no interval covers other synthetic data."""
    rng = np.random.default_rng(99)
    return simulate_dataset(population, "synthetic", population.synthetic_image_count, rng, population.domain_shift)


def simulate_study(setting: Setting, rng: np.random.Generator, **keys: Any) -> tuple[Design, Estimator]:
    """Returns the design and the estimator of a study of `setting` with the study `keys`, drawn from `rng`."""
    population = setting.population
    content = {
        "name": "simulated",
        "classes": [str(index) for index in range(len(population.class_fractions))],
        "seeds": rng.choice(2**31, setting.seed_count, replace=False).tolist(),
        "datasets": {"real": {"read": "-"}, "synthetic": {"read": "-"}, "splits": {"split": "real"} | setting.split},
        "detectors": {"toy": {"type": "command", "run": "toy"}},
        "test": "splits.test",
    }
    design = build_design(Study.model_validate(content | keys, context={"registry": MODEL_REGISTRY}))
    real = simulate_dataset(population, "real", setting.image_count, rng)
    folds = assign_folds(real, design.declared_datasets["splits"])
    dataset_store = DatasetStore(Path(), dict(zip(design.folds.resolve_all("splits"), folds, strict=True)))
    dataset_store.loaded["synthetic"] = get_synthetic_dataset(population)
    design = add_experiments(design, dataset_store)

    get_dataset = cache(dataset_store.__getitem__)
    get_seed_effect = cache(lambda regime, seed: rng.normal())
    matches_by_run = {}
    for name, run in design.runs.items():
        (stage,) = run.stages
        mix = stage.mix or {stage.train[0]: 1}
        training_sets = [(get_dataset(reference), weight) for reference, weight in mix.items()]
        test_set = get_dataset(run.eval_sets["splits.test"][0])
        seed_effect = get_seed_effect(name.regime, name.seed)
        matches_by_run[name] = simulate_run(population, training_sets, test_set, seed_effect, rng)

    scores = [(name, score_matches(matches)) for name, matches in matches_by_run.items()]
    contrasts = [*design.means, *design.contrasts]
    for experiment in design.experiment_designs.values():
        contrasts += experiment.contrasts
    metrics = concatenate_run_tables(scores, eval_set="test")
    bootstrap = ClusterBootstrap.from_folds(design.folds, "splits.test", dataset_store, RESAMPLE_COUNT)
    return design, Estimator.from_matches(metrics, bootstrap, matches_by_run.__getitem__, contrasts)


def estimate_true_scores(population: Population, size: int, sample_count: int) -> np.ndarray:
    """Returns the expected mAP50 of `size` real images of `population`, alone and mixed, over `sample_count` sets."""
    rng = np.random.default_rng(size)
    scores = []
    for _ in range(sample_count):
        real = simulate_dataset(population, "real", size, rng)
        test_set = simulate_dataset(population, "test", 600, rng)
        # Antithetic sampling of the quality halves the noise of the estimate.
        for sign in (1, -1):
            real = Dataset(real.images.with_columns(pl.col("quality") * sign), real.boxes)
            arms = ([(real, 1.0)], [(real, 0.5), (get_synthetic_dataset(population), 0.5)])
            scores.append([compute_map50(simulate_run(population, arm, test_set, rng.normal(), rng)) for arm in arms])
    return np.mean(scores, axis=0)


def _estimate_primary_contrast(design: Design, estimator: Estimator) -> dict[str, Any]:
    return estimator.estimate_contrasts(design.contrasts, design.margin).filter(IS_PRIMARY_METRIC).row(0, named=True)


def _compute_reference_half_widths(estimator: Estimator) -> tuple[float, float]:
    """Returns the half-width without the training-set term, and that of Nadeau and Bengio's corrected t-test."""
    samples = estimator.samples["toy", "mixed", "real"]
    bootstrap = estimator.bootstrap
    uncorrected = compute_estimate(samples, replace(bootstrap, fold_variance_factor=0)).compute_half_width()[0]
    fold_means = samples.values[..., 0].mean(axis=1)
    if len(fold_means) == 1:
        return uncorrected, np.nan
    critical_value = stdtrit(len(fold_means) - 1, 0.975)
    return uncorrected, critical_value * fold_means.std(ddof=1) * bootstrap.fold_variance_factor**0.5


def measure_folds(setting: Setting, trial_count: int, sample_count: int = 150) -> dict[str, float]:
    """Returns the statistics of `trial_count` studies of `setting`. The true gain uses `sample_count` training sets."""
    rng = np.random.default_rng(1)
    rows = []
    for _ in range(trial_count):
        design, estimator = simulate_study(setting, rng, regimes=REGIMES, baseline="real")
        contrast = _estimate_primary_contrast(design, estimator)
        half_width = contrast["high"] - contrast["mean"]
        reference_half_widths = _compute_reference_half_widths(estimator)
        rows.append((contrast["mean"], half_width, *reference_half_widths, contrast["verdict"] == "helps"))
    means, half_widths, uncorrected_half_widths, nadeau_half_widths, helps = np.array(rows).T
    train_fraction = design.folds.train_fraction if design.folds.count else setting.split["fractions"]["train"]
    training_size = round(setting.image_count * train_fraction)
    real_score, mixed_score = estimate_true_scores(setting.population, training_size, sample_count)
    true_gain = float(mixed_score - real_score)
    errors = abs(means - true_gain)
    # Models with more real images gain less, so power is also reported with all estimates shifted to one true gain.
    shifted_means = means - true_gain + REFERENCE_GAIN
    return {
        "true_gain": true_gain,
        "sd": means.std(),
        "bias": means.mean() - true_gain,
        "power": helps.mean(),
        "width": 2 * half_widths.mean(),
        "shifted_power": np.mean(shifted_means > half_widths),
        "nadeau_power": np.mean(shifted_means > nadeau_half_widths),
        "coverage": np.mean(errors <= half_widths),
        "uncorrected_coverage": np.mean(errors <= uncorrected_half_widths),
        "nadeau_coverage": np.mean(errors <= nadeau_half_widths),
    }


def measure_worth(setting: Setting, trial_count: int, sample_count: int = 80) -> list[ResultRow]:
    """Returns the statistics of `worth` at each size, over `trial_count` studies of `setting`.

    The true value comes from a learning curve with many more sizes, and `sample_count` training sets at each.
    """
    curve_sizes = np.unique(np.geomspace(4, 256, 13).round().astype(int))
    curve = np.array([estimate_true_scores(setting.population, size, sample_count) for size in curve_sizes])
    real_scores, mixed_scores = curve.T
    target_scores = np.interp(np.log(SIZES), np.log(curve_sizes), mixed_scores)
    equivalent_sizes = np.exp(np.interp(target_scores, np.maximum.accumulate(real_scores), np.log(curve_sizes)))
    true_worth = equivalent_sizes - SIZES
    rng = np.random.default_rng(2)
    spec = {"synthetic": "synthetic", "real": "splits.train", "sizes": [*SIZES[:-1], SIZES[-1] - 1]}
    tables = []
    for _ in range(trial_count):
        design, estimator = simulate_study(setting, rng, worth=spec)
        table = worth.build_table(estimator, design.experiment_designs["worth"], design.margin)
        tables.append(table.with_columns(true_worth=true_worth).head(len(SIZES) - 1))
    statistics = (
        pl.concat(tables)
        .group_by("real_images", maintain_order=True)
        .agg(
            pl.first("true_worth"),
            pl.median("worth"),
            coverage=pl.col("true_worth").is_between("worth_low", "worth_high").mean(),
            finite_rate=(pl.col("worth_low").is_finite() & pl.col("worth_high").is_finite()).mean(),
        )
    )
    return statistics.to_dicts()


def measure_forecast(forecast_setting: ForecastSetting, trial_count: int) -> dict[str, float]:
    """Returns the predicted and the actual interval width in `forecast_setting`, over `trial_count` pairs of studies.

    With a single split, the larger study has the same number of training images.
    """
    setting, seed_count, size_factor = forecast_setting
    larger_setting = replace(setting, seed_count=seed_count, image_count=setting.image_count * size_factor)
    if "folds" not in setting.split:
        training_size = setting.image_count // 2
        split = {"fractions": {"train": 1 / (1 + size_factor), "test": size_factor / (1 + size_factor)}}
        larger_setting = replace(larger_setting, image_count=training_size * (1 + size_factor), split=split)
    no_timings = pl.DataFrame(schema=RUN_COLUMNS | {"key": str, "seconds": float})
    rng = np.random.default_rng(3)
    rows = []
    for _ in range(trial_count):
        design, estimator = simulate_study(setting, rng, regimes=REGIMES, baseline="real", effect=0.1)
        table = compute_power_table(estimator, design.contrasts, no_timings, design.effect)
        predicted_width = table.filter(seeds=seed_count, test_units=table["test_units"][0] * size_factor)[
            "width"
        ].item()
        contrast = _estimate_primary_contrast(*simulate_study(larger_setting, rng, regimes=REGIMES, baseline="real"))
        rows.append((predicted_width, contrast["high"] - contrast["low"]))
    predicted_widths, actual_widths = np.array(rows).T
    return {
        "predicted_width": predicted_widths.mean(),
        "actual_width": actual_widths.mean(),
        "accurate_rate": np.mean(abs(predicted_widths / actual_widths - 1) <= 0.25),
    }


def _describe_setting(setting: Setting) -> ResultRow:
    return {"setting": setting.name, "image_count": setting.image_count, "seed_count": setting.seed_count}


def _measure_folds_rows(setting: Setting, trial_count: int) -> list[ResultRow]:
    row = _describe_setting(setting) | measure_folds(setting, trial_count)
    if setting.split == HALF_SPLIT:  # Nadeau and Bengio's interval needs several folds.
        row |= {"nadeau_coverage": None, "nadeau_power": None}
    return [row]


def _measure_worth_rows(setting: Setting, trial_count: int) -> list[ResultRow]:
    return [_describe_setting(setting) | row for row in measure_worth(setting, trial_count // 2)]


def _measure_forecast_rows(forecast_setting: ForecastSetting, trial_count: int) -> list[ResultRow]:
    setting, larger_seed_count, size_factor = forecast_setting
    row = _describe_setting(setting) | {"larger_seed_count": larger_seed_count, "size_factor": size_factor}
    return [row | measure_forecast(forecast_setting, trial_count // 4)]


class ResultTable(NamedTuple):
    """Describes one table of the output."""

    name: str  # the stem of its CSV file
    measure_rows: Callable[[Any, int], list[ResultRow]]
    settings: Sequence[Any]


TABLES = {
    "folds": ResultTable("fold_coverage", _measure_folds_rows, FOLD_SETTINGS),
    "worth": ResultTable("worth_coverage", _measure_worth_rows, WORTH_SETTINGS),
    "forecast": ResultTable("power_analysis", _measure_forecast_rows, FORECAST_SETTINGS),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", default=list(TABLES))
    parser.add_argument("--trials", type=int, default=300, help="worth uses half as many, and forecast a quarter")
    parser.add_argument("--processes", type=int, default=2)
    add_results_option(parser)
    arguments = parser.parse_args()
    with get_context("spawn").Pool(arguments.processes) as pool:
        for name in arguments.tables:
            table = TABLES[name]
            rows = []
            for setting_rows in pool.imap(partial(table.measure_rows, trial_count=arguments.trials), table.settings):
                rows += setting_rows
            report_table(table.name, rows, arguments.results)


if __name__ == "__main__":
    main()
