"""Detection of images and labels that change while a study runs, after their dataset was read."""

import os
from collections.abc import Iterator
from pathlib import Path

from synthtrial.core.errors import UserError, format_list
from synthtrial.core.results import Results
from synthtrial.datasets.io.input_files import list_input_files
from synthtrial.study.annotations import AnnotationOperation
from synthtrial.study.operation import Operation
from synthtrial.workflow.context import WorkflowContext
from synthtrial.workflow.manifests import Change, Manifest, SourceRecord


def record_sources(spec: Operation, results: Results) -> SourceRecord | None:
    """Returns the state of the user's files that the dataset `spec` reads, or None if it reads no annotations."""
    if not isinstance(spec, AnnotationOperation):
        return None
    return SourceRecord.from_paths(_list_sources(spec, results))


def require_unchanged_sources(context: WorkflowContext) -> None:
    """Raises `UserError` if the files of a dataset of `context` have changed since it was read."""
    for name, changed_paths in find_changed_datasets(context):
        detail = format_list(changed_paths, 3) or "files were removed"
        raise UserError(
            f"The files of dataset '{name}' have changed since this run read them ({detail}), so its scores would be "
            "out of date. Run the study again: training runs whose data is unchanged are reused."
        )


def find_changed_datasets(context: WorkflowContext) -> Iterator[tuple[str, list[Path]]]:
    """Yields the name of each dataset of `context` whose files have changed since it was read, and the newer files.

    A dataset whose directory no longer exists counts as unchanged.
    """
    for name, spec in context.design.datasets.items():
        if not isinstance(spec, AnnotationOperation) or not all(path.exists() for _, path in spec.get_paths()):
            continue
        manifest = Manifest.load(Path(context.get_manifest_path(name)))
        if manifest is None or manifest.sources is None:
            continue
        paths = _list_sources(spec, context.results)
        if manifest.find_change(context.results, source_paths=paths) is Change.SOURCES:
            yield name, [path for path in paths if path.stat().st_ctime_ns > manifest.sources.time_ns]


def _list_sources(spec: Operation, results: Results) -> list[Path]:
    exclusions_path = Path(os.path.realpath(results.audit / "exclude.csv"))  # The audit itself rewrites it.
    return sorted(path for path in list_input_files(spec) if path != exclusions_path and path.is_file())
