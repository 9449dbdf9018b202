"""Scores every run, and writes each run's directory of detections, record and weights."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from synthtrial.analyses.limits import find_exceeded_limit
from synthtrial.core.cache import Cache
from synthtrial.core.errors import UserError, format_list
from synthtrial.core.files import write_symlink, write_text
from synthtrial.core.processes import SERIAL_POOL, WorkerPool
from synthtrial.core.results import Results
from synthtrial.core.tables import read_table, write_table
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.model import Design, RunName
from synthtrial.detectors import get_detectors
from synthtrial.detectors.kind import Evaluation, Kind
from synthtrial.evaluation.detections import (
    DETECTIONS_SCHEMA,
    assign_image_ids,
    get_max_object_count,
    limit_for_evaluation,
)
from synthtrial.evaluation.limits import get_max_detections
from synthtrial.evaluation.metrics import score_detections
from synthtrial.evaluation.runs import RUN_COLUMNS, RunCache, concatenate_run_tables, get_detections_path
from synthtrial.evaluation.training_sample import MAX_SAMPLE_IMAGE_COUNT, sample_training_set
from synthtrial.run_store.plan import Plan, PlannedRun
from synthtrial.run_store.stages import StoredStage
from synthtrial.study.model import ALL_CLASSES, TRAINING_EVAL_SET
from synthtrial.study.references import DatasetReference

RUNS_SCHEMA = pl.Schema(
    RUN_COLUMNS
    | dict.fromkeys(["images", "boxes", "steps", "images_seen", "best_epoch"], pl.Int64)
    | {"seconds": pl.Float64}
    | dict.fromkeys(["device", "device_name", "precision", "init_sha256", "weights_sha256", "key"], pl.String)
    | {"records": pl.String}  # JSON: the full record of each stage
)
CURVES_SCHEMA = pl.Schema(
    RUN_COLUMNS
    | dict.fromkeys(["stage", "epoch", "step"], pl.Int64)
    | dict.fromkeys(["loss", "lr", "val_map50_95"], pl.Float64)
)


class _ScoringTask(NamedTuple):
    run: PlannedRun
    kind: Kind
    eval_sets: dict[str, Dataset]


def score_runs(
    design: Design,
    plan: Plan,
    dataset_store: DatasetStore,
    results: Results,
    runs_directory: Path,
    workers: WorkerPool = SERIAL_POOL,
) -> dict[str, pl.DataFrame]:
    """Returns the tables `study`, `support`, `runs`, `curves` and `metrics` for the runs of `design`.

    `plan` locates the runs in the run store of `results`, and `dataset_store` holds the ground truth. `workers` score
    the runs. Each run's detections, record and weights are written below `runs_directory`.
    """
    detection_cache = dataset_store.cache.get_namespace("detections", "datasets", "evaluation", "detectors")
    run_cache = RunCache(runs_directory, dataset_store.cache)
    score_run = partial(_score_run, run_cache, detection_cache, results, design.classes, design.validation)
    tasks = _build_tasks(design, plan, dataset_store)
    metrics = []
    run_rows = []
    curves: list[tuple[RunName, pl.DataFrame]] = []
    exceeded_limits: list[dict[str, Any]] = []
    for task, (run_metrics, run_limits) in zip(tasks, workers.map(score_run, tasks, "scoring run"), strict=True):
        run = task.run
        metrics.append((run.name, run_metrics))
        exceeded_limits += [entry for entry in run_limits if entry not in exceeded_limits]
        run_rows.append(run.name._asdict() | _export_run(run, plan, results, runs_directory / str(run.name)))
        curves += [(run.name, curve) for curve in _read_curves(run, plan, results)]
    _validate_runs(tasks, detection_cache, results, design.classes)
    runs = pl.DataFrame(run_rows, schema=RUNS_SCHEMA)
    _require_matched_seeds(runs)
    limits = _get_limits(design, tasks, dataset_store) | {"exceeded_limits": exceeded_limits}
    return {
        "study": _build_study_table(design, limits),
        "support": _build_support_table(design, dataset_store),
        "runs": runs,
        "curves": _build_curves_table(curves),
        "metrics": concatenate_run_tables(metrics),
    }


def _build_tasks(design: Design, plan: Plan, dataset_store: DatasetStore) -> list[_ScoringTask]:
    merge_datasets = cache(dataset_store.merge_datasets)

    @cache
    def sample_images(references: tuple[DatasetReference, ...]) -> Dataset:
        return sample_training_set(merge_datasets(references))

    kinds = get_detectors(design)
    tasks = []
    for run in plan.runs:
        if run.name in design.runs:
            references_by_set = design.runs[run.name].eval_sets
            eval_sets = {name: merge_datasets(tuple(references)) for name, references in references_by_set.items()}
            if run.stages and TRAINING_EVAL_SET in eval_sets:
                eval_sets[TRAINING_EVAL_SET] = sample_images(tuple(references_by_set[TRAINING_EVAL_SET]))
            tasks.append(_ScoringTask(run, kinds[run.name.detector], eval_sets))
    return tasks


def _score_run(
    run_cache: RunCache,
    detection_cache: Cache,
    results: Results,
    classes: list[str],
    validation: str | None,
    task: _ScoringTask,
) -> tuple[pl.DataFrame, list[dict[str, Any]]]:
    """Writes the run's detections. Returns its scores, and its detection limits that a test image exceeds."""
    run = task.run.name
    detections_by_set = {}
    exceeded_limits = []
    for name, dataset in task.eval_sets.items():
        read_stored = partial(_read_stored_detections, task.run, name, dataset, results)
        evaluation = Evaluation(run, name, dataset, classes, read_stored, detection_cache.get_table)
        detections = task.kind.detections(evaluation)
        if detections is None:
            continue
        if task.kind.fixed_box:
            # Other steps also compute the constant baseline, with a box for every class, so it gets no limit here.
            detections_by_set[name] = detections
            continue
        detections_by_set[name] = limit_for_evaluation(detections, dataset)
        if name not in (TRAINING_EVAL_SET, validation):
            exceeded_limits.append(find_exceeded_limit(task.run, task.kind, name, dataset, detections))
    all_detections = pl.concat(
        table.select(*DETECTIONS_SCHEMA, eval_set=pl.lit(name)) for name, table in detections_by_set.items()
    )
    write_table(all_detections, get_detections_path(run_cache.runs_directory, run))

    def score_eval_set(name: str) -> pl.DataFrame:
        dataset = task.eval_sets[name]
        key = ("scores", run_cache.get_key(run, name, dataset))
        table = run_cache.cache.get_table(key, partial(score_detections, dataset, detections_by_set[name]))
        return table.insert_column(0, pl.Series("eval_set", [name] * table.height))

    scores = pl.concat(score_eval_set(name) for name in detections_by_set if name != validation)
    return scores, list(filter(None, exceeded_limits))


def _read_curves(run: PlannedRun, plan: Plan, results: Results) -> Iterator[pl.DataFrame]:
    for stage_number, key in enumerate(run.stages, 1):
        if plan.stages[key].train:
            yield read_table(StoredStage(results, key).curve).with_columns(stage=stage_number)


def _build_curves_table(curves: list[tuple[RunName, pl.DataFrame]]) -> pl.DataFrame:
    if not curves:
        return pl.DataFrame(schema=CURVES_SCHEMA)
    return concatenate_run_tables(curves).select(CURVES_SCHEMA.names()).cast(CURVES_SCHEMA)


def _get_limits(design: Design, tasks: list[_ScoringTask], dataset_store: DatasetStore) -> dict[str, Any]:
    """Returns the distinct limits of the evaluator on each test set, and each detector's distinct `max_objects`."""
    max_detections = {}
    for name in design.tests:
        object_counts = [get_max_object_count(dataset_store[reference]) for reference in design.folds.resolve_all(name)]
        max_detections[name] = sorted(set(map(get_max_detections, object_counts)))
    max_objects: dict[str, set[int]] = defaultdict(set)
    for task in tasks:
        max_objects[task.run.name.detector].add(task.run.max_objects or 0)
    return {
        "max_detections": max_detections,
        "max_objects": {detector: sorted(limits) for detector, limits in max_objects.items()},
    }


def _validate_runs(tasks: list[_ScoringTask], cache: Cache, results: Results, classes: list[str]) -> None:
    """Passes the evaluations of each detector to its `validate_runs`, which compares them across runs."""
    evaluations: dict[str, list[Evaluation]] = defaultdict(list)
    kinds = {task.run.name.detector: task.kind for task in tasks}
    for task in tasks:
        run = task.run
        directory = StoredStage(results, run.stages[-1]).directory if run.stages else None
        for name, dataset in task.eval_sets.items():
            read_stored = partial(_read_stored_detections, run, name, dataset, results)
            evaluation = Evaluation(run.name, name, dataset, classes, read_stored, cache.get_table, directory)
            evaluations[run.name.detector].append(evaluation)
    for detector, kind in kinds.items():
        kind.validate_runs(evaluations[detector])


def _read_stored_detections(run: PlannedRun, eval_set: str, dataset: Dataset, results: Results) -> pl.DataFrame:
    path = StoredStage(results, run.stages[-1]).get_detections_path(run.detections[eval_set])
    return assign_image_ids(read_table(path), dataset)


def _export_run(run: PlannedRun, plan: Plan, results: Results, directory: Path) -> dict[str, Any]:
    """Writes the record of `run` and links its weights in `directory`. Returns its values for the runs table."""
    if not run.stages:
        return {}
    last_stage = plan.stages[run.stages[-1]]
    if not last_stage.train:
        fields = {"start", "start_sha256", "settings"}
        write_text(
            directory / "record.json", last_stage.model_dump_json(include=fields, indent=1, serialize_as_any=True)
        )
        return {"weights_sha256": last_stage.start_sha256, "key": last_stage.key}
    records = [json.loads(StoredStage(results, key).record.read_bytes()) for key in run.stages]
    write_text(directory / "record.json", json.dumps(records[-1] | {"earlier_stages": records[:-1]}, indent=1))
    weights_path = StoredStage(results, last_stage.key).weights
    if weights_path.exists():
        write_symlink(directory / "weights.pt", Path(os.path.relpath(weights_path, directory)))
    return _merge_stage_records(records)


def _merge_stage_records(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns a run's values for the runs table, in which counts are sums over the `records` of its stages."""

    def collect_values(name: str) -> list[Any]:
        return [record[name] for record in records if record.get(name) is not None]

    row = {name: records[-1].get(name) for name in ("best_epoch", "weights_sha256", "key")}
    for name in ("images", "boxes", "steps", "images_seen", "seconds"):
        values = collect_values(name)
        row[name] = sum(values) if values else None
    for name in ("device", "device_name", "precision"):
        values = collect_values(name)
        row[name] = " + ".join(dict.fromkeys(values)) if values else None
    return row | {"init_sha256": records[0].get("init_sha256"), "records": json.dumps(records)}


def _require_matched_seeds(runs: pl.DataFrame) -> None:
    """Raises a `UserError` if runs with the same detector and seed started from different weights."""
    initializations: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
    for run in runs.drop_nulls("init_sha256").iter_rows(named=True):
        initializations[run["detector"], run["seed"]][run["init_sha256"]] = f"{run['regime']} (store/{run['key']})"
    for (detector, seed), run_by_hash in initializations.items():
        if len(run_by_hash) > 1:
            raise UserError(
                f"With detector '{detector}' and seed {seed}, {format_list(run_by_hash.values())} started from "
                "different weights, so they are not paired. They were probably trained with different library versions "
                "(see record.json). Delete the older entries from the store, and run the study again."
            )


def _build_study_table(design: Design, limits: dict[str, Any]) -> pl.DataFrame:
    """Returns what the report needs of `design`, as plain JSON that later releases can read without our models."""
    regimes = {}
    for name, stages in design.regimes.items():
        regimes[name] = [stage.model_dump(mode="json") for stage in stages]
    entries = {
        "name": design.name,
        "classes": design.classes,
        "validation": design.validation,
        "baseline": design.baseline,
        "margin": design.margin,
        "effect": design.effect,
        "folds": design.folds.count,
        "repeats": design.folds.are_repeats,
        "questions": {name: spec.model_dump(mode="json") for name, spec in design.experiments.items()},
        "seeds": list(dict.fromkeys(run.seed for run in design.runs)),
        "test": design.tests,
        "detectors": {name: spec.model_dump(mode="json") for name, spec in design.detectors.items()},
        "datasets": {
            name: spec.model_dump(mode="json", exclude_none=True) for name, spec in design.declared_datasets.items()
        },
        "regimes": regimes,
        "contrasts": list(dict.fromkeys((contrast.regime, contrast.baseline) for contrast in design.contrasts)),
        "max_training_sample": MAX_SAMPLE_IMAGE_COUNT,
        "unfinished": sorted(map(str, design.unfinished_runs)),
        **limits,
    }
    return pl.DataFrame({"key": list(entries), "json": [json.dumps(value) for value in entries.values()]})


def _build_support_table(design: Design, dataset_store: DatasetStore) -> pl.DataFrame:
    """Returns the image and box counts by class of each test set, each regime and each training dataset.

    With folds, a test set is the union over all folds, and the other counts are the rounded mean over folds.
    """
    rows = []
    for role, name, datasets_by_fold in _iter_support_sets(design, dataset_store):
        fold_counts = [_count_images_and_boxes(datasets, design.classes) for datasets in datasets_by_fold]
        mean_counts = np.mean(fold_counts, axis=0).round().astype(int).tolist()
        for class_name, counts in zip([ALL_CLASSES, *design.classes], mean_counts, strict=True):
            rows.append((role, name, class_name, *counts))
    return pl.DataFrame(rows, schema=["role", "name", "class", "images", "boxes"], orient="row")


def _iter_support_sets(design: Design, dataset_store: DatasetStore) -> Iterator[tuple[str, str, list[list[Dataset]]]]:
    """Yields the role, the name and each fold's datasets for every entry of the support table."""
    folds = design.folds
    for test_set in design.tests:
        yield "test", test_set, [[dataset_store.merge_folds(folds.resolve_all(test_set))]]
    for regime, stages in design.regimes.items():
        if not stages:
            continue
        datasets_by_fold = []
        for fold in folds.numbers:
            # Stages may label the same images differently, so each stage's set is counted separately.
            fold_stages = [folds.resolve_stage(stage, fold) for stage in stages]
            datasets_by_fold.append([dataset_store.merge_datasets(stage.train) for stage in fold_stages])
        yield "regime", regime, datasets_by_fold
    for source in dict.fromkeys(reference.declared for reference in design.training_sets):
        yield "source", source, [[dataset_store[reference]] for reference in folds.resolve_all(source)]


def _count_images_and_boxes(datasets: list[Dataset], classes: list[str]) -> list[tuple[int, int]]:
    """Returns (images, boxes) for all of `datasets`, followed by those for each of `classes`."""
    objects = pl.concat([dataset.objects.select("image_id", "class") for dataset in datasets])
    counts = [(sum(map(len, datasets)), objects.height)]
    for class_name in classes:
        image_ids = objects.filter(pl.col("class") == class_name)["image_id"]
        counts.append((image_ids.n_unique(), image_ids.len()))
    return counts
