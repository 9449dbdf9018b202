"""Audits a dataset outside a study, as `synthtrial audit` does."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import polars as pl
from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError

from synthtrial.audit.label_sources import COLLAPSE
from synthtrial.audit.leakage import LeakReport, find_leaks
from synthtrial.audit.tables import build_audit_tables, check_dataset, describe_independent_groups, write_exclusions
from synthtrial.audit.unlabeled import get_unlabeled_errors, get_unlabeled_warnings
from synthtrial.core.cache import NO_CACHE, Cache
from synthtrial.core.class_matching import match_class_names
from synthtrial.core.errors import UserError, format_list
from synthtrial.core.results import AUDIT_TABLES, Results
from synthtrial.core.tables import Tables
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.split_names import get_split_roles
from synthtrial.datasets.near_duplicates import group_near_duplicates
from synthtrial.datasets.operations import read
from synthtrial.datasets.repairs.pipeline import RepairPipeline
from synthtrial.datasets.repairs.tables import build_gap_tables
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.purposes import Purpose, SearchDepth
from synthtrial.study.leakage import Leakage
from synthtrial.study.reading import Read

DATASET_NAMES = ("data", "against")


class SplitsByRole(NamedTuple):
    """The splits of the audited dataset, by reference."""

    training: dict[str, Dataset]
    validation: dict[str, Dataset]
    tests: dict[str, Dataset]


def parse_read_spec(base_values: dict[str, Any], settings: Iterable[str], prefix: str = "") -> Read:
    """Returns the `Read` of `base_values` and of the command line's `key=value` `settings` that begin with `prefix`."""
    settings = [setting.removeprefix(prefix) for setting in settings if setting.startswith(prefix)]
    values = dict(base_values)
    for setting in settings:
        key, _, text = setting.partition("=")
        try:
            values[key.strip()] = YAML(typ="safe").load(text)
        except YAMLError as error:
            reason = getattr(error, "problem", error)
            raise UserError(f"--set {key}: the value '{text}' is not valid YAML ({reason}).") from None
    try:
        return Read.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = format_list(first_error["loc"][:1]) or format_list(settings)
        raise UserError(f"--set {location}: {first_error['msg'].removeprefix('Value error, ')}") from None


def read_standalone_dataset(name: str, spec: Read, store: DatasetStore, threads: int) -> Dataset:
    """Returns the dataset `name` that `spec` reads with `threads`, with any classes. Extracted images go to `store`."""
    return read.build_dataset(spec, Context(name, None, store, threads, Purpose(needs_labels=True)))


def list_dataset_errors(name: str, dataset: Dataset, is_tested_on: bool) -> list[str]:
    """Returns the reasons why `dataset`, called `name`, cannot be a test set if `is_tested_on`, or a training set."""
    errors = [finding for finding in dataset.findings if finding.severity == "error"]
    if not errors and is_tested_on:
        errors += get_unlabeled_errors({}, {name: dataset})
    elif not errors:
        errors += get_unlabeled_errors({name: dataset}, {})
    if not errors and dataset.objects.is_empty():
        return [f"{name} has no bounding boxes."]
    return list(map(str, errors))


def assign_units(
    dataset: Dataset, spec: Read, threads: int, cache: Cache = NO_CACHE, depth: SearchDepth = "thorough"
) -> Dataset:
    """Returns `dataset` with near-duplicates merged into independent groups, by a search with `threads` and `cache`.

    The search has `depth`, unless `spec` accepts near-duplicates.
    """
    return group_near_duplicates(dataset, "copies" if "lookalikes" in spec.accept else depth, threads, cache)


def audit_paths(data: Read, against: Read | None, results: Results, threads: int, imgsz: int, leakage: Leakage) -> int:
    """Audits the dataset `data` with `threads`, writes the tables to `results`, and returns the number of errors.

    It searches for data leakage between the splits of `data`, and from all of `data` into `against`, except as
    `leakage` allows. The domain gap to `against` is measured at a detector's input size of `imgsz`.
    """
    _prepare_output_directory(results, [data, against] if against else [data])
    with results.files.record_writes():
        return _write_audit(data, against, results, threads, imgsz, leakage)


def _prepare_output_directory(results: Results, specs: list[Read]) -> None:
    """Removes an earlier audit from `results`, after checking that no input and no file of the user would be lost."""
    results.require_no_conflicts()
    if results.plan.exists() or results.stamps.exists():
        raise UserError(f"{results.directory} holds a study's results. Choose another --out directory.")
    results.migrate_journals()
    for name in DATASET_NAMES:
        results.files.require_own_partition(results.datasets / name)
    table_paths = results.get_table_paths(*AUDIT_TABLES).values()
    results.files.require_not_foreign([*table_paths, results.audit / "exclude.csv", results.report])
    input_paths = [path for spec in specs for path in spec.read]
    results.require_not_input(input_paths)
    for path in input_paths:
        if any(path.resolve().is_relative_to(results.datasets.resolve() / name) for name in DATASET_NAMES):
            raise UserError(
                f"{path} is part of the earlier audit in {results.directory}. Choose another --out directory."
            )
    results.initialize_directory()  # This precedes reading, which may extract images there.
    results.discard_derived_results()
    results.discard_audit()
    for name in DATASET_NAMES:
        results.files.clear_partition(results.datasets / name)


def _write_audit(data: Read, against: Read | None, results: Results, threads: int, imgsz: int, leakage: Leakage) -> int:
    store = DatasetStore(results.datasets, cache=Cache(results.cache))
    specs = {"data": data, "against": against} if against else {"data": data}
    datasets = _read_datasets(specs, store, threads)
    for name, dataset in datasets.items():
        depth = _choose_search_depth(dataset) if name == "data" and against else "thorough"
        datasets[name] = assign_units(dataset, specs[name], threads, store.cache, depth)
        datasets[name].save(results.datasets / name)

    training, validation, tests = _split_by_role(datasets["data"])
    reports = [find_leaks(training, validation, tests, [], leakage, threads, store.cache)]
    if against:
        training = {"data": datasets["data"]}
        validation = {}
        tests = {"against": datasets["against"]}
        reports.append(find_leaks(training, validation, tests, [], leakage, threads, store.cache))
    leak_report = _merge_leak_reports(reports)
    findings = [*_check_datasets(data, datasets, training, validation | tests), *leak_report.findings]
    tables = build_audit_tables(datasets, training, tests or validation, leak_report, findings, blocking_findings=())
    if against:
        tables |= _get_gap_tables(datasets["data"], datasets["against"], imgsz, threads, store.cache)
    Tables.from_results(results).write_tables(tables)
    write_exclusions(leak_report, results)
    return sum(finding.severity == "error" for finding in findings)


def _read_datasets(specs: dict[str, Read], store: DatasetStore, threads: int) -> dict[str, Dataset]:
    datasets = {name: read_standalone_dataset(name, spec, store, threads) for name, spec in specs.items()}
    for dataset in datasets.values():
        if not len(dataset):
            errors = [str(finding) for finding in dataset.findings if finding.severity == "error"]
            raise UserError("\n".join(["No image could be read.", *errors[:10]]))
    return datasets


def _choose_search_depth(dataset: Dataset) -> SearchDepth:
    """Returns `quick` if `dataset` has only training splits, since only evaluation needs exact independent groups."""
    splits = _split_by_role(dataset)
    return "thorough" if splits.validation or splits.tests else "quick"


def _split_by_role(dataset: Dataset) -> SplitsByRole:
    """Assigns the splits of `dataset` to roles by their names. Images in no split count as training images."""
    splits = SplitsByRole({}, {}, {})
    splits_by_role = {"train": splits.training, "validation": splits.validation, "test": splits.tests}
    for split, role in get_split_roles(dataset.splits).items():
        splits_by_role[role][f"data.{split}"] = dataset.get_split(split)
    if dataset.images["split"].has_nulls():
        splits.training["data"] = dataset.with_images(dataset.images.filter(pl.col("split").is_null()))
    return splits


def _merge_leak_reports(reports: list[LeakReport]) -> LeakReport:
    return LeakReport(
        leaks=pl.concat(report.leaks for report in reports),
        findings=tuple(finding for report in reports for finding in report.findings),
        exclude=pl.concat(report.exclude for report in reports).unique(maintain_order=True),
    )


def _check_datasets(
    data: Read, datasets: dict[str, Dataset], training: dict[str, Dataset], evaluation: dict[str, Dataset]
) -> list[Finding]:
    findings = []
    for name, dataset in datasets.items():
        findings += check_dataset(name, dataset)
    findings += describe_independent_groups(evaluation or datasets)
    # An error of the reader may already explain why labels are missing.
    if not any(finding.severity == "error" and finding.kind != COLLAPSE for finding in findings):
        findings += get_unlabeled_errors(training, evaluation, {"data": (data, datasets["data"])})
        findings += get_unlabeled_warnings(training)
    if "no_labels" in data.accept:
        return findings
    return [replace(finding, severity="error") if finding.kind == "no_boxes" else finding for finding in findings]


def _get_gap_tables(
    source: Dataset, target: Dataset, imgsz: int, threads: int, cache: Cache
) -> dict[str, pl.DataFrame]:
    """Returns the result of `_measure_domain_gaps`, from `cache` if it is there."""
    contents = [(dataset.fingerprint, dataset.boxes["polygon"].to_list()) for dataset in (source, target)]
    namespace = cache.get_namespace("gaps", "datasets", "audit")
    return namespace.get_tables((contents, imgsz), lambda: _measure_domain_gaps(source, target, imgsz, threads))


def _measure_domain_gaps(source: Dataset, target: Dataset, imgsz: int, threads: int) -> dict[str, pl.DataFrame]:
    # Without a study's `class_map`, classes correspond if their names differ only in spelling.
    source_classes = source.objects["class"].unique().sort().to_list()
    target_classes = target.objects["class"].unique().sort().to_list()
    class_map = match_class_names(target_classes, source_classes)
    target = target.with_boxes(target.boxes.with_columns(pl.col("class").replace(class_map)))
    if not class_map:
        single_class = pl.lit("any").alias("class")
        source = source.with_boxes(source.boxes.with_columns(single_class))
        target = target.with_boxes(target.boxes.with_columns(single_class))
    tables = build_gap_tables(RepairPipeline(source, target, imgsz, 0, threads), ())
    return {f"audit/{name}": table for name, table in tables.items()}
