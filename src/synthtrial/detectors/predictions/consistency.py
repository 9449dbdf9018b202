"""Checks that need all runs of a detector: a class that one run lacks, and one file that stands for two seeds."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from synthtrial.core.errors import UserError
from synthtrial.datasets.dataset import Dataset
from synthtrial.design.model import RunName
from synthtrial.study.model import TRAINING_EVAL_SET

MIN_DISTINCT_SCORE_COUNT = 5  # With fewer, two training runs can have equal detections by chance.


class RunSummary(NamedTuple):
    """What the checks need of one run's detections on one evaluation set."""

    source: str  # the file or run, for messages
    run: RunName
    eval_set: str
    object_counts: dict[str, int]  # by class
    detected_classes: set[str]
    checksum: str | None  # None where equal detections are no evidence of a copy


def summarize_run(source: str, run: RunName, eval_set: str, dataset: Dataset, detections: pl.DataFrame) -> RunSummary:
    """Returns the summary of `detections` on `dataset`, which does not depend on the order of their rows."""
    checksum = None
    if detections["score"].n_unique() >= MIN_DISTINCT_SCORE_COUNT:
        checksum = hashlib.sha256(detections.hash_rows().sort().to_numpy().tobytes()).hexdigest()
    object_counts = dict(dataset.objects.group_by("class").len().sort("class").rows())
    return RunSummary(source, run, eval_set, object_counts, set(detections["class"].unique()), checksum)


def require_same_classes(summaries: Sequence[RunSummary]) -> None:
    """Raises `UserError` if a run has no detection of a class that another run detects in the same evaluation set."""
    training_classes = {
        summary.run: summary.object_counts for summary in summaries if summary.eval_set == TRAINING_EVAL_SET
    }
    evaluated = [summary for summary in summaries if summary.eval_set != TRAINING_EVAL_SET]
    sources = {(summary.eval_set, name): summary.source for summary in evaluated for name in summary.detected_classes}
    for summary in evaluated:
        for name, object_count in summary.object_counts.items():
            is_trained = name in training_classes.get(summary.run, summary.object_counts)
            other_source = sources.get((summary.eval_set, name))
            if is_trained and other_source and name not in summary.detected_classes:
                raise UserError(
                    f"{summary.source}: has no detection of the class '{name}', whose {object_count} objects would "
                    f"count as false negatives, and {other_source} has some. Write the detections of all classes, or "
                    "set `complete: true` in the detector if this model never predicts that class."
                )


def require_distinct_seeds(summaries: Sequence[RunSummary]) -> None:
    """Raises `UserError` if two seeds of a regime have equal detections, unless no result depends on the seed."""
    groups: dict[tuple[str, int | None, str], list[RunSummary]] = defaultdict(list)
    for summary in summaries:
        if summary.checksum:
            groups[summary.run.regime, summary.run.fold, summary.eval_set].append(summary)
    if all(len({summary.checksum for summary in group}) == 1 for group in groups.values()):
        return
    for group in groups.values():
        first_by_checksum: dict[str | None, RunSummary] = {}
        for summary in group:
            first = first_by_checksum.setdefault(summary.checksum, summary)
            if first is not summary:
                raise UserError(
                    f"{summary.source}: has the same detections as {first.source}, so the confidence interval would "
                    f"lack the variance between seeds {first.run.seed} and {summary.run.seed}. Give each seed its own "
                    "predictions, or set `identical_seeds: true` in the detector if this model does not depend on it."
                )
