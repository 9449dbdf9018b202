"""Builds the tables of intervals, contrasts, power analyses, confounds and experiments from the scored runs."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl

from synthtrial.core.boxes import Floats
from synthtrial.core.processes import SERIAL_POOL, WorkerPool
from synthtrial.core.results import EXPERIMENT_TABLES
from synthtrial.core.tables import Tables
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.model import Design, RunName
from synthtrial.evaluation.runs import RunCache
from synthtrial.experiments import EXPERIMENTS
from synthtrial.statistics.bootstrap import ClusterBootstrap
from synthtrial.statistics.confounds import collect_confound_inputs, find_confounds
from synthtrial.statistics.estimates import Estimator, estimate_training_set_intervals
from synthtrial.statistics.power_analysis import compute_power_table
from synthtrial.study.model import TRAINING_EVAL_SET


def estimate_study(
    design: Design, tables: Tables, dataset_store: DatasetStore, runs_directory: Path, workers: WorkerPool = SERIAL_POOL
) -> dict[str, pl.DataFrame]:
    """Returns the tables `intervals`, `contrasts`, `forecast` and `confounds` of `design`, and each experiment's.

    `tables` holds the audit and scoring tables. The ground truth is in `dataset_store`, and the detections are below
    `runs_directory`. `workers` compute the bootstrap scores.
    """
    run_cache = RunCache(runs_directory, dataset_store.cache)
    chunks: dict[str, list[pl.DataFrame]] = defaultdict(list)
    for name, table_name in EXPERIMENT_TABLES.items():
        chunks[table_name].append(pl.DataFrame(schema=EXPERIMENTS[name].schema))
    for (_, eval_set), metrics in tables["metrics"].partition_by("detector", "eval_set", as_dict=True).items():
        if eval_set == TRAINING_EVAL_SET:
            chunks["intervals"].append(estimate_training_set_intervals(metrics, design.means))
            continue
        estimator = _build_estimator(design, eval_set, metrics, dataset_store, run_cache, workers)
        chunks["intervals"].append(estimator.estimate_intervals(design.means))
        chunks["contrasts"].append(estimator.estimate_contrasts(design.contrasts, design.margin))
        if eval_set == design.tests[0]:
            for table_name, chunk in _iter_primary_tables(design, estimator, tables["runs"]):
                chunks[table_name].append(chunk)
    estimates = {name: pl.concat(table_chunks) for name, table_chunks in chunks.items()}
    confounds = find_confounds(collect_confound_inputs(design, tables, dataset_store, estimates["contrasts"]))
    return estimates | {"confounds": confounds}


def _build_estimator(
    design: Design,
    eval_set: str,
    metrics: pl.DataFrame,
    dataset_store: DatasetStore,
    run_cache: RunCache,
    workers: WorkerPool,
) -> Estimator:
    contrasts = [*design.means, *design.contrasts]
    for experiment in design.experiment_designs.values():
        contrasts += experiment.contrasts
    bootstrap = ClusterBootstrap.from_folds(design.folds, eval_set, dataset_store)
    datasets = {fold: dataset_store[design.folds.resolve_reference(eval_set, fold)] for fold in design.folds.numbers}
    get_bootstrap_scores = partial(_get_bootstrap_scores, run_cache, eval_set, datasets, bootstrap)
    return Estimator(metrics, bootstrap, get_bootstrap_scores, contrasts, workers)


def _iter_primary_tables(
    design: Design, estimator: Estimator, runs: pl.DataFrame
) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yields (table name, rows) for the tables that cover only the primary test set."""
    yield "forecast", compute_power_table(estimator, design.contrasts, runs, design.effect)
    for name, experiment in design.experiment_designs.items():
        yield "forecast", compute_power_table(estimator, experiment.contrasts, runs, design.effect)
        yield EXPERIMENT_TABLES[name], EXPERIMENTS[name].build_table(estimator, experiment, design.margin)


def _get_bootstrap_scores(
    run_cache: RunCache, eval_set: str, datasets: dict[int | None, Dataset], bootstrap: ClusterBootstrap, run: RunName
) -> Floats:
    dataset = datasets[run.fold]

    def compute_scores() -> dict[str, Floats]:
        return {"scores": bootstrap.compute_scores(run_cache.compute_matches(run, eval_set, dataset), run.fold)}

    key = ("bootstrap", run_cache.get_key(run, eval_set, dataset), bootstrap.compute_signature(run.fold))
    return run_cache.cache.get_arrays(key, compute_scores)["scores"]
