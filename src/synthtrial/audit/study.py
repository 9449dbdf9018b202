"""Audits the datasets of a study.

The audit succeeds whatever it finds, so that its tables and its report are kept. `gate` is what stops the study.
"""

from collections.abc import Iterable
from dataclasses import replace

import polars as pl

from synthtrial.audit.label_sources import COLLAPSE, LabelSources
from synthtrial.audit.leakage import find_leaks
from synthtrial.audit.supervision import SUPERVISION_SCHEMA, compute_supervision_measures
from synthtrial.audit.tables import build_audit_tables, check_dataset, describe_independent_groups, write_exclusions
from synthtrial.audit.unlabeled import get_unlabeled_errors, get_unlabeled_warnings
from synthtrial.core.errors import UserError
from synthtrial.core.progress import log
from synthtrial.core.results import Results
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.repairs.tables import GAP_IMAGES_SCHEMA, GAPS_SCHEMA
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.model import Design
from synthtrial.study.reading import Read
from synthtrial.study.references import DatasetReference
from synthtrial.study.repairs import Diagnosis
from synthtrial.study.selections import Template
from synthtrial.study.splitting import Fold


def audit_study(design: Design, store: DatasetStore, results: Results, threads: int) -> dict[str, pl.DataFrame]:
    """Returns the audit tables for the datasets of `design`, which `store` holds, by name.

    It also writes the list of images to exclude into `results`. The search for data leakage uses `threads`.
    """
    datasets = {name: store[name] for name, spec in design.datasets.items() if not isinstance(spec, Fold | Diagnosis)}
    training: dict[str, Dataset] = {reference: store[reference] for reference in design.training_sets}
    validation = _load_folds(design, store, [design.validation] if design.validation else [])
    tests = _load_folds(design, store, design.tests)
    pooled_eval_sets = _pool_folds(design, store, design.eval_sets)
    pooled_tests: dict[str, Dataset] = {name: pooled_eval_sets[name] for name in design.tests}
    label_sources = LabelSources(design, store)

    source_datasets = [datasets[name] for name in design.purposes if name in datasets]
    leak_report = find_leaks(training, validation, tests, source_datasets, design.leakage, threads, store.cache)
    trained_references = [reference for reference, is_trained_here in design.training_sets.items() if is_trained_here]
    collapses = _find_blocking_collapses(label_sources, [*trained_references, *validation, *tests])
    read_datasets = {name: (spec, datasets[name]) for name, spec in design.datasets.items() if isinstance(spec, Read)}
    blocking_findings = [
        *collapses,
        *(finding for finding in leak_report.findings if finding.severity == "error"),
        *get_unlabeled_errors(training, validation | tests, read_datasets),
    ]
    findings = [
        *blocking_findings,
        *get_unlabeled_warnings(training),
        *describe_independent_groups(pooled_eval_sets),
        *leak_report.findings,
        *_check_datasets(datasets, label_sources, blocked_names={finding.dataset for finding in collapses}),
    ]

    declared_references = dict.fromkeys(DatasetReference(reference).declared for reference in training)
    pooled_training = _pool_folds(design, store, declared_references)
    tables = build_audit_tables(datasets, pooled_training, pooled_tests, leak_report, findings, set(blocking_findings))
    write_exclusions(leak_report, results)
    for finding in describe_independent_groups(pooled_tests):
        log.info("%s", finding)
    log.info("%d findings, of which %d stop the study", tables["audit/findings"].height, len(set(blocking_findings)))
    tables |= _collect_gap_tables(design, store)
    tables["audit/roles"] = _build_role_table(
        label_sources, {"train": training, "validation": validation, "test": tests}
    )
    tables["audit/supervision"] = _build_supervision_table(design, store)
    return tables


def _load_folds(design: Design, store: DatasetStore, references: Iterable[str]) -> dict[str, Dataset]:
    """Returns the dataset of each of `references` in each fold, by resolved reference."""
    datasets: dict[str, Dataset] = {}
    for reference in references:
        for resolved in design.folds.resolve_all(reference):
            datasets[resolved] = store[resolved]
    return datasets


def _pool_folds(design: Design, store: DatasetStore, references: Iterable[str]) -> dict[str, Dataset]:
    """Returns the union of all folds for each of `references`."""
    return {reference: store.merge_folds(design.folds.resolve_all(reference)) for reference in references}


def _find_blocking_collapses(label_sources: LabelSources, references: list[str]) -> list[Finding]:
    collapses = [finding for reference in references for finding in label_sources.find_collapses(reference)]
    return [
        finding for finding in collapses if not label_sources.is_accepted(DatasetReference(finding.dataset).dataset)
    ]


def _check_datasets(
    datasets: dict[str, Dataset], label_sources: LabelSources, blocked_names: set[str]
) -> list[Finding]:
    """Returns the findings of each dataset. Repeated labels are reported once, at their origin.

    Those of the datasets in `blocked_names` are omitted, since they are reported as blocking findings.
    """
    findings = []
    for name, dataset in datasets.items():
        for finding in check_dataset(name, dataset):
            if finding.kind not in (COLLAPSE, "repeated_labels"):
                findings.append(finding)
            elif label_sources.is_origin(name) and name not in blocked_names:
                findings.append(_explain_repeated_labels(finding, label_sources))
    return findings


def _explain_repeated_labels(finding: Finding, label_sources: LabelSources) -> Finding:
    """Returns `finding` with the reason why its repeated labels do not stop the study."""
    if isinstance(label_sources.design.datasets[finding.dataset], Template):
        message = "has one fixed bounding box, as the study specifies."
        return replace(finding, severity="note", kind="template", message=message)
    if finding.kind != COLLAPSE:
        return finding
    if label_sources.is_accepted(finding.dataset):
        reason = "The study accepts this"
    else:
        reason = "Nothing is trained or tested on them"
    return replace(finding, message=f"{finding.message} {reason}, so the study continues.")


def _build_role_table(label_sources: LabelSources, datasets_by_role: dict[str, dict[str, Dataset]]) -> pl.DataFrame:
    rows = []
    for role, datasets in datasets_by_role.items():
        rows += [(reference, role, label_sources.get_status(reference)) for reference in datasets]
    return pl.DataFrame(rows, schema=["dataset", "role", "labels"], orient="row")


def _collect_gap_tables(design: Design, store: DatasetStore) -> dict[str, pl.DataFrame]:
    """Returns the domain gaps that `diagnose` has measured, with the example images of the first fold.

    Its datasets need no audit of their own, since all their pixels come from audited datasets.
    """
    names = [DatasetReference(name) for name, spec in design.datasets.items() if isinstance(spec, Diagnosis)]
    gaps = [store.read_table(name, "gaps").with_columns(fold=pl.lit(name.fold, pl.Int64)) for name in names]
    images = store.read_table(names[0], "gap_pictures") if names else pl.DataFrame(schema=GAP_IMAGES_SCHEMA)
    return {"audit/gaps": pl.concat([pl.DataFrame(schema=GAPS_SCHEMA), *gaps]), "audit/gap_pictures": images}


def _build_supervision_table(design: Design, store: DatasetStore) -> pl.DataFrame:
    rows = []
    for dataset, reference in design.supervision:
        try:
            measures = compute_supervision_measures(store[dataset], store[reference])
        except UserError as error:
            raise UserError(f"supervision: [{dataset}, {reference}]: {error}") from None
        for measure, value in measures.items():
            rows.append((dataset, reference, measure, None if value is None else float(value)))
    return pl.DataFrame(rows, schema=SUPERVISION_SCHEMA, orient="row")
