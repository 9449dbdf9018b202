"""Applies every analysis to a study's runs, and assembles the tables."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl

from synthtrial.analyses.conditions import Subset, iter_subsets
from synthtrial.analyses.errors import compute_error_breakdown
from synthtrial.analyses.geometry import compute_recall_bins, measure_prediction_geometry
from synthtrial.analyses.outcomes import CHANGES, compare_outcomes, compute_image_outcomes, render_gallery
from synthtrial.core.processes import SERIAL_POOL, WorkerPool
from synthtrial.core.results import ANALYSIS_TABLES
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.model import Design, RunName
from synthtrial.evaluation.detections import build_constant_detections, get_reference_box
from synthtrial.evaluation.matching import Matches, match_detections
from synthtrial.evaluation.metrics import SCORE_COLUMNS, score_detections
from synthtrial.evaluation.runs import RUN_COLUMNS, RunCache, concatenate_run_tables, read_run_detections
from synthtrial.study.fields import Box

MAX_GALLERY_COUNT = 24
CONTRAST_COLUMNS = RUN_COLUMNS | {"baseline": pl.String, "eval_set": pl.String}
GALLERY_COLUMNS = {"change": pl.String, "image_id": pl.String, "jpeg": pl.Binary, "baseline_jpeg": pl.Binary}
# These tables are empty in a study without contrasts or conditions.
OPTIONAL_SCHEMAS = {
    "changes": pl.Schema(CONTRAST_COLUMNS | dict.fromkeys(CHANGES, pl.Int64)),
    "gallery": pl.Schema(CONTRAST_COLUMNS | GALLERY_COLUMNS),
    "conditions": pl.Schema(
        RUN_COLUMNS | {"condition": pl.String, "images": pl.Int64, "diagnostic": pl.Boolean} | SCORE_COLUMNS
    ),
    "condition_images": pl.Schema({"condition": pl.String, "image_id": pl.String}),
}
TableChunk = tuple[str, pl.DataFrame]  # the name of a table, and some of its rows


def analyze_runs(
    design: Design, dataset_store: DatasetStore, runs_directory: Path, workers: WorkerPool = SERIAL_POOL
) -> dict[str, pl.DataFrame]:
    """Returns each of `ANALYSIS_TABLES` for the runs of `design`, by name.

    The ground truth is in `dataset_store`, and the detections are below `runs_directory`. `workers` analyze the runs.
    """
    chunks: dict[str, list[pl.DataFrame]] = defaultdict(list)
    run_cache = RunCache(runs_directory, dataset_store.cache)
    for eval_set in design.tests:
        for name, chunk in _analyze_test_set(design, eval_set, dataset_store, run_cache, workers):
            chunks[name].append(chunk)
    for subset in iter_subsets(design, dataset_store):
        chunks["condition_images"].append(
            subset.dataset.images.select(condition=pl.lit(subset.name), image_id="image_id")
        )
        chunks["conditions"] += _score_condition(design, subset, dataset_store, runs_directory)
    tables = {}
    for name in ANALYSIS_TABLES:
        table = pl.concat(chunks[name] or [pl.DataFrame(schema=OPTIONAL_SCHEMAS[name])])
        tables[name] = table.cast(OPTIONAL_SCHEMAS.get(name, table.schema))
    return tables


def _analyze_test_set(
    design: Design, eval_set: str, dataset_store: DatasetStore, run_cache: RunCache, workers: WorkerPool
) -> Iterator[TableChunk]:
    runs = [name for name, run in design.runs.items() if eval_set in run.eval_sets]
    if not runs:
        return
    box = get_reference_box(design.constant_box, dataset_store.merge_folds(design.folds.resolve_all(eval_set)))
    datasets = {fold: dataset_store[design.folds.resolve_reference(eval_set, fold)] for fold in design.folds.numbers}
    constant_matches = {
        fold: match_detections(dataset, build_constant_detections(box, dataset, design.classes))
        for fold, dataset in datasets.items()
    }
    analyze = partial(_analyze_run, run_cache, eval_set, datasets, constant_matches, box, design.classes)
    tables_by_run = dict(zip(runs, workers.map(analyze, runs, f"analyzing {eval_set} for run"), strict=True))
    for name in tables_by_run[runs[0]]:
        run_tables = [(run, tables[name]) for run, tables in tables_by_run.items()]
        yield name, concatenate_run_tables(run_tables, eval_set=eval_set)
    outcomes = {run: tables["outcomes"] for run, tables in tables_by_run.items()}
    yield from _compare_outcomes(design, eval_set, outcomes, datasets, run_cache.runs_directory)


def _analyze_run(
    run_cache: RunCache,
    eval_set: str,
    datasets: dict[int | None, Dataset],
    constant_matches: dict[int | None, Matches],
    box: Box,
    classes: list[str],
    run: RunName,
) -> dict[str, pl.DataFrame]:
    dataset = datasets[run.fold]

    def compute_tables() -> dict[str, pl.DataFrame]:
        matches = run_cache.compute_matches(run, eval_set, dataset)
        return {
            "geometry": measure_prediction_geometry(matches, box, constant_matches[run.fold]),
            "recall_bins": compute_recall_bins(matches),
            "errors": compute_error_breakdown(matches),
            "outcomes": compute_image_outcomes(matches, dataset),
        }

    key = ("analyses", run_cache.get_key(run, eval_set, dataset), box, classes)
    return run_cache.cache.get_tables(key, compute_tables)


def _compare_outcomes(
    design: Design,
    eval_set: str,
    outcomes: dict[RunName, pl.DataFrame],
    datasets: dict[int | None, Dataset],
    runs_directory: Path,
) -> Iterator[TableChunk]:
    """Yields each contrast's rows of the changes table and, on the primary test set, the gallery of its first pair."""
    gallery_count = 0
    for contrast in design.contrasts:
        pairs = list(contrast.filter_replicates(outcomes).iter_pairs())
        if not pairs:
            continue
        labels = {"baseline": contrast.baseline, "eval_set": eval_set}
        changes = {run: compare_outcomes(outcomes[run], outcomes[baseline_run]) for run, baseline_run in pairs}
        change_counts = [(run, _count_changes(table)) for run, table in changes.items()]
        yield "changes", concatenate_run_tables(change_counts, **labels)
        if eval_set == design.tests[0] and gallery_count < MAX_GALLERY_COUNT:
            gallery_count += 1
            run, baseline_run = pairs[0]
            detections = read_run_detections(runs_directory, run, eval_set)
            baseline_detections = read_run_detections(runs_directory, baseline_run, eval_set)
            rows = list(render_gallery(changes[run], datasets[run.fold], detections, baseline_detections))
            gallery = pl.DataFrame(rows, GALLERY_COLUMNS, orient="row")
            yield "gallery", concatenate_run_tables([(run, gallery)], **labels)


def _count_changes(changes: pl.DataFrame) -> pl.DataFrame:
    names = changes["change"].to_list()
    return pl.DataFrame({name: [names.count(name)] for name in CHANGES})


def _score_condition(
    design: Design, subset: Subset, dataset_store: DatasetStore, runs_directory: Path
) -> Iterator[pl.DataFrame]:
    """Yields the rows of the conditions table for `subset`, for each run of a declared regime."""
    labels = {"condition": subset.name, "images": len(subset.dataset), "diagnostic": subset.diagnostic}
    is_in_subset = pl.col("sha256").is_in(subset.dataset.images["sha256"].implode())
    for fold in design.folds.numbers:
        references = {source: design.folds.resolve_reference(source, fold) for source in subset.sources}
        merged_set = dataset_store.merge_datasets(list(references.values()))
        fold_subset = merged_set.with_images(merged_set.images.filter(is_in_subset)) if fold else subset.dataset
        if fold_subset.objects.is_empty():
            continue
        # The sources may share an image, whose detections must then count only once.
        source_by_image: dict[str, str] = {}
        for source, reference in references.items():
            source_by_image |= dict.fromkeys(dataset_store[reference].images["image_id"], source)
        image_source = pl.col("image_id").replace_strict(source_by_image)
        for run in design.runs:
            if run.fold == fold and run.regime in design.regimes:
                detections = pl.concat(
                    read_run_detections(runs_directory, run, source).filter(image_source == source)
                    for source in subset.sources
                )
                yield concatenate_run_tables([(run, score_detections(fold_subset, detections))], **labels)
