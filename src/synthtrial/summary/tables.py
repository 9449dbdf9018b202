"""Lookups in the tables of a results directory."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import polars as pl

from synthtrial.core.results import Results
from synthtrial.core.tables import Tables, read_format_version
from synthtrial.summary.model import Score

Row = dict[str, Any]
SeedValues = dict[int, float]


@dataclass(frozen=True)
class PairedValues:
    """The values of a regime and of its baseline, by seed, for the seeds that both have."""

    regime: SeedValues
    baseline: SeedValues

    @classmethod
    def from_seed_values(cls, regime: SeedValues, baseline: SeedValues) -> "PairedValues":
        """Returns the values of `regime` and `baseline` on their shared seeds, in the order of `regime`."""
        seeds = [seed for seed in regime if seed in baseline]
        return cls({seed: regime[seed] for seed in seeds}, {seed: baseline[seed] for seed in seeds})

    @property
    def differences(self) -> SeedValues:
        """The regime's value minus the baseline's, for each seed."""
        return {seed: value - self.baseline[seed] for seed, value in self.regime.items()}


@dataclass
class StudyTables:
    """The tables of a study or of a standalone audit, each read on first use."""

    results: Results
    tables: Tables
    _seed_score_cache: dict[tuple[str, str, str], Mapping[Any, Any]] = field(default_factory=dict, init=False)

    def get_table(self, name: str) -> pl.DataFrame:
        """Returns the table `name`, such as `contrasts` or `audit/findings`."""
        return self.tables[name]

    def has_rows(self, name: str) -> bool:
        """Returns whether the table `name` exists and is not empty."""
        path = self.tables.paths.get(name)
        return path is not None and path.exists() and not self.get_table(name).is_empty()

    def select_rows(self, name: str, values: Mapping[str, Any]) -> pl.DataFrame:
        """Returns the rows of the table `name` that have `values`, a value for each of some columns."""
        return filter_rows(self.get_table(name), values)

    def select_regime_rows(self, name: str) -> pl.DataFrame:
        """Returns the rows of the table `name` for the declared regimes, without the runs that experiments added."""
        return self.get_table(name).filter(pl.col("regime").is_in(list(self.study["regimes"])))

    def partition_by_detector(self, name: str) -> dict[str, pl.DataFrame]:
        """Returns the rows of the table `name` for each detector. The result is empty if there is no such table."""
        if not self.has_rows(name):
            return {}
        return {rows["detector"][0]: rows for rows in self.get_table(name).partition_by("detector")}

    @property
    def format_version(self) -> int:
        """The results format in which the tables were written."""
        name = "metrics" if self.has_rows("study") else "audit/findings"
        return read_format_version(self.results.get_table_path(name))

    @cached_property
    def study(self) -> dict[str, Any]:
        """The study's design, as study.parquet stores it."""
        format_1_defaults: dict[str, Any] = {"folds": None, "repeats": False, "questions": {}}
        return format_1_defaults | {key: json.loads(text) for key, text in self.get_table("study").iter_rows()}

    @cached_property
    def detectors(self) -> list[str]:
        """The detectors that the declared regimes use."""
        return self.select_regime_rows("runs")["detector"].unique(maintain_order=True).to_list()

    @property
    def test_sets(self) -> list[str]:
        return self.study["test"]

    @property
    def primary_test_set(self) -> str:
        return self.test_sets[0]

    def list_regimes(self, detector: str) -> list[str]:
        """Returns the declared regimes that `detector` has runs of."""
        runs = self.select_regime_rows("runs").filter(detector=detector)
        return runs["regime"].unique(maintain_order=True).to_list()

    def list_sources(self, regime: str) -> list[str]:
        """Returns the datasets that `regime` trains on, in all its stages."""
        return list(dict.fromkeys(name for stage in self.study["regimes"][regime] for name in stage["train"]))

    def get_score(
        self, detector: str, regime: str, eval_set: str, metric: str = "map50", class_name: str = "all"
    ) -> Score | None:
        """Returns one row of intervals.parquet, with the value of each seed.

        Args:
            detector: The detector's name.
            regime: The regime's name.
            eval_set: A test set, or `own` for the regime's training set.
            metric: The metric's name.
            class_name: A class, or `all` for the mean over classes.

        Returns:
            The score, or None if it was not measured.
        """
        row = self._interval_rows.get((detector, regime, eval_set, class_name, metric))
        if row is None or row["mean"] is None:
            return None
        return build_score(row, self.get_seed_scores(detector, regime, eval_set, metric, class_name))

    def get_seed_scores(
        self, detector: str, regime: str, eval_set: str, metric: str = "map50", class_name: str = "all"
    ) -> SeedValues:
        """Returns each seed's score, averaged over folds. The parameters are those of `get_score`."""
        key = (eval_set, metric, class_name)
        if key not in self._seed_score_cache:
            rows = self.select_rows("metrics", {"eval_set": eval_set, "class": class_name, "metric": metric})
            means = rows.group_by("detector", "regime", "seed", maintain_order=True).agg(pl.mean("value"))
            self._seed_score_cache[key] = means.rows_by_key(["detector", "regime"])
        return dict(self._seed_score_cache[key].get((detector, regime), []))

    def get_paired_scores(self, detector: str, regime: str, baseline: str, eval_set: str) -> PairedValues:
        """Returns the mAP50 of `regime` and of `baseline` with `detector` on `eval_set`, paired by seed."""
        return PairedValues.from_seed_values(
            self.get_seed_scores(detector, regime, eval_set), self.get_seed_scores(detector, baseline, eval_set)
        )

    def list_gap_findings(self, factor: str) -> list[str]:
        """Returns the audit's descriptions of how `factor` differs, largest first, from the first fold with any."""
        if not self.has_rows("audit/gaps"):
            return []
        return select_first_fold(self.get_table("audit/gaps").filter("differs", factor=factor))["finding"].to_list()

    @cached_property
    def _interval_rows(self) -> dict[tuple[str, ...], Row]:
        keys = ["detector", "regime", "eval_set", "class", "metric"]
        return self.get_table("intervals").rows_by_key(keys, named=True, unique=True, include_key=True)


def build_score(row: Row, seed_values: SeedValues) -> Score:
    """Returns the score in `row`, a row of intervals.parquet or contrasts.parquet, with `seed_values`."""
    columns = {name: row[name] for name in Score.model_fields if name != "seed_values"}
    return Score(**columns, seed_values=list(seed_values.values()))


def compute_mean(values: SeedValues) -> float:
    """Returns the mean of `values` over seeds."""
    return sum(values.values()) / len(values)


def filter_rows(table: pl.DataFrame, values: Mapping[str, Any]) -> pl.DataFrame:
    """Returns the rows of `table` that have `values`, a value for each of some columns."""
    return table.filter(pl.col(column) == value for column, value in values.items())


def select_first_fold(table: pl.DataFrame) -> pl.DataFrame:
    """Returns the rows of the lowest fold in `table`, or all rows if it has no folds."""
    return table.filter(pl.col("fold").eq_missing(pl.col("fold").min()))
