"""Latency measurement of the validated exports and their PyTorch models, which completes edge.parquet."""

import json
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version

import cv2
import polars as pl

from synthtrial.core.progress import log
from synthtrial.core.results import Results
from synthtrial.datasets.store import DatasetStore
from synthtrial.deployment import detect
from synthtrial.deployment.conversion import ExportableModel
from synthtrial.deployment.export import get_last_stage
from synthtrial.design.model import Design
from synthtrial.evaluation.runs import RUN_COLUMNS
from synthtrial.run_store.plan import Plan

TIMINGS_SCHEMA = pl.Schema(
    dict.fromkeys(["latency_ms", "p95_ms"], pl.Float64)
    | {f"{stage}_{unit}": pl.Float64 for unit in ("ms", "share") for stage in detect.STAGES}
    | {"cpu": pl.String, "threads": pl.Int64, "runtime": pl.String}
)


def time_exports(
    design: Design,
    checks: Iterable[pl.DataFrame],
    plan: Plan,
    dataset_store: DatasetStore,
    results: Results,
    core_count: int,
) -> pl.DataFrame:
    """Measures the latency of every exported model, and returns the table edge.parquet.

    Args:
        design: A design with the key `edge`.
        checks: The result of `export_run` for each of `design.exported_runs`, in that order.
        plan: The plan with the runs' stages.
        dataset_store: The built datasets. The images of the primary test set are timed.
        results: The results directory that stores the models.
        core_count: The cores of this job, which limit `edge.threads`.
    """
    assert design.edge
    threads = detect.get_usable_thread_count(min(design.edge.threads, core_count))
    cv2.setNumThreads(1)  # as in `detect.main`
    test_set = dataset_store[design.folds.resolve_all(design.tests[0])[0]]
    image_paths = test_set.converted.images.sort("sha256")["path"].to_list()
    check_tables = list(checks)
    timings = []
    for run, check_table in zip(design.exported_runs, check_tables, strict=True):
        for model_format, model_path, settings in check_table.select("format", "model", "settings").iter_rows():
            timing = detect.describe_machine(threads)
            if model_format == "torch":
                network = ExportableModel(get_last_stage(run, plan), results, threads).build_network()
                timing["runtime"] = f"torch {version('torch')}"
            else:
                network = detect.load_onnx_network(results.directory / model_path, threads)
            with suppress(FloatingPointError):  # Such an export is marked invalid, and has no latency.
                timing |= detect.Detector(network, json.loads(settings)).measure_latency(image_paths)
                log.info("%s %s: %.1f ms", run, model_format, timing["latency_ms"])
            timings.append(timing)
    table = pl.concat(check_tables).drop("model", "settings").hstack(pl.DataFrame(timings, schema=TIMINGS_SCHEMA))
    return mark_recommended_exports(table)


def mark_recommended_exports(table: pl.DataFrame) -> pl.DataFrame:
    """Returns `table` with the column `recommended`, which is true for the fastest valid export of each run."""
    valid_latency = pl.when(pl.col("valid"), pl.col("format") != "torch").then("latency_ms")
    return table.with_columns(recommended=(valid_latency.rank("ordinal").over(*RUN_COLUMNS) == 1).fill_null(False))
