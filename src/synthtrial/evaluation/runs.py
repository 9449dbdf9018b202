"""Combines per-run tables, and reads each run's detections."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from synthtrial.core.cache import Cache
from synthtrial.core.files import hash_file
from synthtrial.core.tables import read_table
from synthtrial.datasets.dataset import Dataset
from synthtrial.design.model import RunName
from synthtrial.evaluation.matching import Matches, match_detections

RUN_COLUMNS = {"detector": pl.String, "regime": pl.String, "seed": pl.Int64, "fold": pl.Int64}


def concatenate_run_tables(tables: Sequence[tuple[RunName, pl.DataFrame]], **constant_columns: object) -> pl.DataFrame:
    """Returns the rows of all `tables`, prefixed with `RUN_COLUMNS` for their run and with `constant_columns`."""
    prefixes = pl.DataFrame([run for run, _ in tables], RUN_COLUMNS, orient="row")
    prefixes = prefixes.with_columns(pl.Series(name, [value] * len(tables)) for name, value in constant_columns.items())
    run_indices = np.repeat(np.arange(len(tables)), [table.height for _, table in tables])
    return prefixes[run_indices].hstack(pl.concat([table for _, table in tables], rechunk=True))


def get_detections_path(runs_directory: Path, run: RunName) -> Path:
    """Returns the path of the detections of `run` below `runs_directory`."""
    return runs_directory / str(run) / "detections.parquet"


def read_run_detections(runs_directory: Path, run: RunName, eval_set: str) -> pl.DataFrame:
    """Returns the detections of `run` on `eval_set`, from its file below `runs_directory`."""
    table = read_table(get_detections_path(runs_directory, run))
    return table.filter(pl.col("eval_set") == eval_set).drop("eval_set")


class RunCache:
    """Caches what is computed from a run's detections, keyed by those, by the evaluation set and by our code."""

    def __init__(self, runs_directory: Path, cache: Cache) -> None:
        self.runs_directory = runs_directory
        self.cache = cache.get_namespace("runs", "evaluation", "statistics", "analyses")

    def get_key(self, run: RunName, eval_set: str, dataset: Dataset) -> tuple[str, ...]:
        """Returns the cache key for the detections of `run` on `eval_set`, whose content is `dataset`."""
        return hash_file(get_detections_path(self.runs_directory, run)), eval_set, dataset.fingerprint

    def compute_matches(self, run: RunName, eval_set: str, dataset: Dataset) -> Matches:
        """Returns the matches of the detections of `run` on `eval_set` to the ground truth of `dataset`."""
        return match_detections(dataset, read_run_detections(self.runs_directory, run, eval_set))
