"""Runs the checks that every audit has, and builds their tables."""

from collections.abc import Collection, Mapping, Sequence
from itertools import product

import polars as pl

from synthtrial.audit import label_health, provenance
from synthtrial.audit.leakage import LeakReport
from synthtrial.audit.thumbnails import build_leak_thumbnails, build_sample_thumbnails, sample_boxes
from synthtrial.core.files import atomic_write
from synthtrial.core.results import Results
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.findings import SEVERITIES, Finding, build_findings_table
from synthtrial.datasets.units import describe_units


def check_dataset(name: str, dataset: Dataset) -> list[Finding]:
    """Returns the findings that `dataset` has from reading, and those for `name` on its provenance and labels."""
    return [*dataset.findings, *provenance.check_provenance(name, dataset), *label_health.check_labels(name, dataset)]


def describe_independent_groups(datasets: Mapping[str, Dataset]) -> list[Finding]:
    """Returns a note for each of `datasets` with the number of its independent groups."""
    return [
        Finding("note", "units", None, None, describe_units(dataset.images), dataset=name)
        for name, dataset in datasets.items()
    ]


def build_audit_tables(
    datasets: Mapping[str, Dataset],
    training: Mapping[str, Dataset],
    tests: Mapping[str, Dataset],
    leak_report: LeakReport,
    findings: Sequence[Finding],
    blocking_findings: Collection[Finding],
) -> dict[str, pl.DataFrame]:
    """Returns the tables that describe `datasets`, `leak_report` and `findings`, by name.

    The box geometry of each set of `training` is compared with that of each of `tests`, which may add findings.
    `blocking_findings` are those of `findings` that stop the study.
    """
    findings = list(findings)
    geometry = [pl.DataFrame(schema=label_health.GEOMETRY_SCHEMA)]
    for (name, dataset), (test_name, test) in product(training.items(), tests.items()):
        findings += label_health.check_geometry(name, dataset, test_name, test)
        geometry.append(label_health.compare_geometry(name, dataset, test_name, test))
    measures = []
    for name, dataset in datasets.items():
        measures += [provenance.compute_measures(name, dataset), label_health.compute_measures(name, dataset)]
    tables = {
        "inventory": pl.concat(provenance.build_inventory(name, dataset) for name, dataset in datasets.items()),
        "counts": pl.concat(provenance.count_images_and_boxes(name, dataset) for name, dataset in datasets.items()),
        "duplicates": pl.concat(provenance.find_duplicates(name, dataset) for name, dataset in datasets.items()),
        "measures": pl.concat(measures).unique(["dataset", "measure"], keep="first", maintain_order=True),
        "geometry": pl.concat(geometry),
        "boxes": sample_boxes(datasets),
        "samples": build_sample_thumbnails(datasets),
        "leaks": leak_report.leaks,
        "leak_pictures": build_leak_thumbnails(leak_report.leaks, datasets.values()),
        "findings": _build_sorted_findings(findings, blocking_findings),
    }
    return {f"audit/{name}": table for name, table in tables.items()}


def _build_sorted_findings(findings: list[Finding], blocking_findings: Collection[Finding]) -> pl.DataFrame:
    """Returns the table of the distinct `findings`: `blocking_findings` first, and then by severity."""
    ordered = sorted(
        dict.fromkeys(findings),
        key=lambda finding: (finding not in blocking_findings, SEVERITIES.index(finding.severity)),
    )
    is_blocking = pl.Series([finding in blocking_findings for finding in ordered], dtype=pl.Boolean)
    return build_findings_table(ordered).with_columns(stops=is_blocking)


def write_exclusions(leak_report: LeakReport, results: Results) -> None:
    """Writes the images that `leak_report` would exclude into `results`, as a CSV file for the study key `exclude`.

    The file is not a declared output of a rule, because Snakemake would delete it while a study refers to it.
    """
    with atomic_write(results.audit / "exclude.csv") as temporary_path:
        leak_report.exclude.write_csv(temporary_path)
