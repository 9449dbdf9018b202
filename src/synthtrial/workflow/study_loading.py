"""Loading a study file and building its design, with every installed operation and detector type."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from synthtrial.core.errors import UserError
from synthtrial.datasets.operations import OPERATIONS
from synthtrial.design.checks import find_design_errors
from synthtrial.design.expansion import build_design
from synthtrial.design.model import Design
from synthtrial.detectors import DETECTOR_TYPES, get_detectors
from synthtrial.experiments import add_experiments
from synthtrial.study.loading import StudyFile, load_study
from synthtrial.study.model import ModelRegistry
from synthtrial.study.validation import KeyPath

MODEL_REGISTRY = ModelRegistry(OPERATIONS, DETECTOR_TYPES)


class LoadedStudy(NamedTuple):
    """A validated study file, and the design that it expands to."""

    file: StudyFile
    design: Design


def open_study(path: Path, overrides: dict[str, Any] | None = None, directory: Path | None = None) -> LoadedStudy:
    """Loads and validates a study file.

    Args:
        path: The study file.
        overrides: Top-level keys that replace those of the file.
        directory: The directory that relative paths start from. By default it is that of `path`.

    Raises:
        UserError: If the study is invalid.
    """
    base_directory = (directory or path.absolute().parent).resolve()
    study_file = load_study(path, MODEL_REGISTRY, overrides or {}, base_directory)
    try:
        design = add_experiments(build_design(study_file.study))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    study_file.raise_errors(find_design_errors(study_file.study, design))
    return LoadedStudy(study_file, design)


def iter_detector_files(design: Design, required: bool = False) -> Iterator[tuple[KeyPath, Path]]:
    """Yields each path of weights, code or predictions that a detector names, once, after its key in the study file.

    Args:
        design: The study's design.
        required: Whether to yield only the paths that must exist.
    """
    detectors = get_detectors(design)
    entries: dict[tuple[KeyPath, Path], None] = {}
    for run in design.runs.values():
        name = run.name.detector
        for key, path, is_required in detectors[name].sources(run):
            if is_required or not required:
                entries[("detectors", name, key), path] = None
    yield from entries
