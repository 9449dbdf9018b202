"""Finds the confounds in how runs were produced: the training code, the engine and per-image detection limits."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from synthtrial.core.errors import format_list, join_with_and
from synthtrial.detectors.versions import get_engine, get_release, get_training_version


def find_training_confounds(runs: pl.DataFrame) -> Iterator[tuple[str, str]]:
    """Yields `(kind, message)` if `runs`, rows of the runs table, differ in training version or in engine."""
    version_regimes: dict[int, set[str]] = defaultdict(set)
    engine_regimes: dict[str, set[str]] = defaultdict(set)
    releases: dict[int, set[str]] = defaultdict(set)
    for regime, records in runs.drop_nulls("records").select("regime", "records").iter_rows():
        for record in json.loads(records):
            version = get_training_version(record)
            version_regimes[version].add(regime)
            releases[version].add(get_release(record))
            engine_regimes[get_engine(record)].add(regime)
    if len(version_regimes) > 1:
        groups = [
            f"version {version} (synthtrial {join_with_and(sorted(releases[version]))}) for {_quote_names(regimes)}"
            for version, regimes in sorted(version_regimes.items())
        ]
        yield (
            "training_version",
            f"The runs used different versions of the training code, which is a confound: {'; '.join(groups)}. "
            "To retrain a run, delete its store/<key>/, with the key from runs.parquet.",
        )
    if len(engine_regimes) > 1:
        groups = [f"{engine} for {_quote_names(regimes)}" for engine, regimes in sorted(engine_regimes.items())]
        yield "engine", f"The runs used different training engines, which is a confound: {'; '.join(groups)}."


def format_exceeded_limits(exceeded_limits: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Yields a message for each detector, test set and limit in `exceeded_limits`, an entry of the study table."""
    groups = defaultdict(list)
    for entry in exceeded_limits:
        groups[entry["detector"], entry["eval_set"], entry["limit"]].append(entry)
    for (detector, eval_set, limit), entries in groups.items():
        regimes = _quote_names({entry["regime"] for entry in entries})
        object_count = max(entry["object_count"] for entry in entries)
        yield (
            f"The detector “{detector}” is limited to {limit:,} detections per image in {regimes}, but an image of "
            f"“{eval_set}” has {object_count:,} objects. That limit caps its recall and mAP. {entries[0]['hint']}"
        )


def _quote_names(names: set[str]) -> str:
    return format_list([f"“{name}”" for name in sorted(names)])
