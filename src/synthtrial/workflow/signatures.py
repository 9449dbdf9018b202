"""Signatures: hashes of the settings, the code and the file stats that each step other than training depends on.

A signature is the name of a step's manifest, which is one of the rule's outputs, so a change makes the step run again.
"""

from collections.abc import Mapping
from pathlib import Path

from synthtrial.core.files import compute_short_digest, hash_file_stats, hash_packages, list_files
from synthtrial.core.results import Results
from synthtrial.datasets.io.input_files import get_input_states, list_input_files
from synthtrial.design.model import Design
from synthtrial.experiments import add_experiments
from synthtrial.workflow.manifests import AUDIT, AUDIT_PAGE, CHECK, GATE, PLAN, REPORT, find_step_change
from synthtrial.workflow.study_loading import LoadedStudy, iter_detector_files

MEMO_DIRECTORY = Path(".snakemake", "synthtrial")
# The packages whose code goes into the signatures, so that an upgrade runs the affected steps again.
DATASET_PACKAGES = ("core", "study", "design", "duplicates", "datasets")
DETECTOR_PACKAGES = ("detectors", "run_store")
RESULT_PACKAGES = ("evaluation", "training", "statistics", "analyses", "experiments", "deployment", "summary")


def compute_signatures(
    study: LoadedStudy, results: Results, memo_directory: Path | None = MEMO_DIRECTORY
) -> dict[str, str]:
    """Computes the signatures of a study. It opens no image.

    Args:
        study: The study.
        results: Its results directory.
        memo_directory: The directory that caches the layouts of the datasets, or None to write nothing.

    Returns:
        A signature for each dataset name, each path that a detector names, and each step. The steps after `PLAN` that
        have no entry use its signature.
    """
    design = study.design
    signatures = _compute_dataset_signatures(design, results, memo_directory)
    roles = (design.tests, design.validation, design.leakage.model_dump(), design.supervision, design.training_sets)
    signatures[AUDIT] = compute_short_digest(hash_packages("audit"), signatures, roles)
    file_signatures = {str(path): hash_file_stats(list_files(path)) for _, path in iter_detector_files(design)}
    signatures[CHECK] = compute_short_digest(
        hash_packages(*DETECTOR_PACKAGES), design.classes, design.detectors, file_signatures, list(design.runs)
    )
    study_json = study.file.study.model_dump_json(serialize_as_any=True)
    signatures[PLAN] = compute_short_digest(hash_packages(*RESULT_PACKAGES), signatures, study_json)
    report_code_hash = hash_packages("report")
    signatures[GATE] = signatures[AUDIT]
    signatures[AUDIT_PAGE] = compute_short_digest(report_code_hash, signatures[AUDIT])
    signatures[REPORT] = compute_short_digest(report_code_hash, signatures[PLAN])
    return signatures | file_signatures


def resolve_design(design: Design, results: Results, signatures: Mapping[str, str]) -> Design:
    """Returns `design` with the final runs of its experiments, if their datasets in `results` match `signatures`.

    Otherwise it returns `design` itself, whose experiments have provisional runs.
    """
    names = _list_experiment_datasets(design)
    if not names or any(find_step_change(results, name, signatures[name]) for name in names):
        return design
    from synthtrial.datasets.store import DatasetStore  # Imported late, since most invocations need no Polars.

    return add_experiments(design, DatasetStore(results.datasets))


def _compute_dataset_signatures(design: Design, results: Results, memo_directory: Path | None) -> dict[str, str]:
    # Tables hold the absolute paths of generated images, so the datasets of moved results are built again.
    environment = (hash_packages(*DATASET_PACKAGES), results.directory.absolute(), design.classes)
    signatures: dict[str, str] = {}
    for name, purpose in design.purposes.items():
        spec = design.datasets[name]
        spec_hash = compute_short_digest(environment, name, spec.model_dump())
        parent_signatures = [signatures[parent.dataset] for _, parent in spec.get_references()]
        if memo_directory:
            stats_hash = get_input_states(spec, memo_directory / "layouts" / spec_hash)
        else:
            stats_hash = hash_file_stats(list_input_files(spec))
        signatures[name] = compute_short_digest(spec_hash, purpose, parent_signatures, stats_hash)
    return signatures


def _list_experiment_datasets(design: Design) -> set[str]:
    references: list[str] = []
    for experiment in design.experiments.values():
        references += [reference for _, reference in experiment.get_references()]
        references += experiment.get_datasets(design.detectors)
    names: set[str] = set()
    for reference in references:
        names.update(fold_reference.dataset for fold_reference in design.folds.resolve_all(reference))
    return names
