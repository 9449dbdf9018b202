"""Which study file a results directory belongs to, and whether that study has changed since it was last run."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from synthtrial.core.errors import UserError
from synthtrial.core.files import list_files, read_checked_json, try_read_json, write_checked_json
from synthtrial.core.results import Results
from synthtrial.datasets.io.input_files import list_input_files
from synthtrial.design.model import Design
from synthtrial.study.loading import hash_settings, read_keys
from synthtrial.workflow.manifests import PLAN, Change, Manifest, SourceRecord, find_step_change
from synthtrial.workflow.study_loading import LoadedStudy, iter_detector_files, open_study

PROVENANCE_FILE_NAME = "origin.json"
RELEASE_0_2_KEYS = {"study", "folder", "overrides", "signature", "settings", "states", "contents"}
CHANGE_DESCRIPTIONS = {
    Change.SETTINGS: "The study file has changed since it was last run.",
    Change.SOURCES: "The study's data has changed since it was last run.",
}


@dataclass(frozen=True)
class Provenance:
    """The study as it was last run. It has a fixed file name, so that a command can start from the results alone.

    Attributes:
        study_path: The study file.
        study_directory: The directory that the study's relative paths start from.
        name: The study's `name`. Release 0.2 did not record it.
        is_module: Whether the workflow ran as a Snakemake module.
        overrides: The keys that replaced those of the study file.
        plan_signature: The signature of the step `PLAN`.
        manifest: The settings and the user's files of the whole study.
    """

    study_path: Path
    study_directory: Path
    name: str | None
    is_module: bool
    overrides: dict[str, Any]
    plan_signature: str
    manifest: Manifest

    def has_intact_plan(self, results: Results) -> bool:
        """Returns whether `results` hold the plan of the recorded study."""
        return find_step_change(results, PLAN, self.plan_signature) is None

    def read_study_keys(self, path: Path) -> dict[str, Any]:
        """Returns the keys of the study file at `path`, with the recorded overrides applied."""
        return _try_read_keys(path) | self.overrides

    def has_same_settings(self, path: Path, results: Results) -> bool:
        """Returns whether the study file at `path` has the settings that `results` were made with."""
        return self.manifest.find_change(results, hash_settings(self.read_study_keys(path))) is None


def record_provenance(study: LoadedStudy, results: Results, plan_signature: str, is_module: bool = False) -> None:
    """Records in `results` that they are made from `study`. The other parameters are fields of `Provenance`."""
    results_directory = results.directory.resolve()
    sources = SourceRecord.from_paths(_list_study_files(study.design))
    content = {
        # The paths are relative, so that a copy of a project is compared with its own study file.
        "study": os.path.relpath(study.file.path.resolve(), results_directory),
        "folder": os.path.relpath(study.file.directory, results_directory),
        "name": study.design.name,
        "is_module": is_module,
        "overrides": study.file.overrides,
        "signature": plan_signature,
        "settings": study.file.settings_hash,
        "states": sources.stats_hash,
        "contents": sources.content_hash,
    }
    write_checked_json(results.stamps / PROVENANCE_FILE_NAME, content)


def read_provenance(results: Results) -> Provenance | None:
    """Returns what `record_provenance` wrote in `results`, or None if that is missing or corrupt."""
    path = results.stamps / PROVENANCE_FILE_NAME
    content = try_read_json(path)
    if content and content.keys() != RELEASE_0_2_KEYS:  # Release 0.2 wrote no checksum.
        content = read_checked_json(path)
    if not content:
        return None
    results_directory = results.directory.resolve()
    sources = SourceRecord(content["states"], content["contents"])
    return Provenance(
        study_path=(results_directory / content["study"]).resolve(),
        study_directory=(results_directory / content["folder"]).resolve(),
        name=content.get("name"),
        is_module=content.get("is_module", False),
        overrides=content["overrides"],
        plan_signature=content["signature"],
        manifest=Manifest(sources=sources, settings_hash=content["settings"]),
    )


def is_recorded_study(study: LoadedStudy, results: Results) -> bool:
    """Returns whether `results` record the file of `study`, or an existing copy of it, as the one that made them."""
    provenance = read_provenance(results)
    return provenance is not None and _find_owner(provenance, study, results) == provenance.study_path


def require_same_study(study: LoadedStudy, results: Results) -> None:
    """Raises `UserError` if `results` belong to a study file that still exists, and is not that of `study`."""
    provenance = read_provenance(results)
    if provenance is None:
        return
    owner_path = _find_owner(provenance, study, results)
    if owner_path is None or owner_path == study.file.path.resolve():
        return
    has_same_directory = study.file.directory == provenance.study_directory
    if has_same_directory and _try_read_keys(owner_path) == _try_read_keys(study.file.path):
        return
    raise UserError(
        f"{results.directory} holds the results of another study file, {owner_path}. Give {study.file.path} another "
        "`name` or another --results directory. If it replaces that file, delete that file first."
    )


def has_study_file_changed(results: Results) -> bool:
    """Returns whether the study file now has other settings than those that `results` were made with."""
    provenance = read_provenance(results)
    if provenance is None or not provenance.study_path.is_file():
        return False
    return not provenance.has_same_settings(provenance.study_path, results)


def load_recorded_study(results: Results, study_path: Path | None = None) -> LoadedStudy | None:
    """Loads the study of `results` as it now is, with the overrides of its last run.

    Args:
        results: The results directory.
        study_path: The study file. By default it is the recorded one.

    Returns:
        The study, or None if its file is unknown or no longer exists.
    """
    provenance = read_provenance(results)
    study_directory = None
    if provenance and not study_path:
        study_path = provenance.study_path
        study_directory = provenance.study_directory
    if not study_path or not study_path.exists():
        return None
    return open_study(study_path, provenance.overrides if provenance else None, study_directory)


def describe_study_change(results: Results, study: LoadedStudy | None = None) -> str | None:
    """Returns a sentence if `study`, by default the recorded one, has changed since `results` were made from it.

    Data that no longer exists counts as unchanged.
    """
    try:
        study = study or load_recorded_study(results)
    except UserError:
        return CHANGE_DESCRIPTIONS[Change.SETTINGS]
    provenance = read_provenance(results)
    if study is None or provenance is None:
        return None
    source_paths = _list_study_files(study.design) if _has_all_data(study.design) else None
    change = provenance.manifest.find_change(results, study.file.settings_hash, source_paths)
    return CHANGE_DESCRIPTIONS[change] if change else None


def describe_stale_results(results: Results, study: LoadedStudy | None = None) -> str | None:
    """Returns a notice for the report if `study`, by default the recorded one, no longer matches `results`."""
    description = describe_study_change(results, study)
    if description is None:
        return None
    return f"{description} These results show its earlier state. Run it again to update them."


def _find_owner(provenance: Provenance, study: LoadedStudy, results: Results) -> Path | None:
    """Returns the study file that made the results, also after a rename, unless it is gone or has another `name`."""
    recorded_path = provenance.study_path
    own_path = study.file.path.resolve()
    if recorded_path == own_path:
        return own_path
    if recorded_path.is_file():
        # A file that is being edited may not parse, and then counts as unchanged.
        name = provenance.read_study_keys(recorded_path).get("name")
        if name is None or provenance.name in (None, str(name)):
            return recorded_path
    for path in [own_path, *recorded_path.parent.glob("*.y*ml"), *own_path.parent.glob("*.y*ml")]:
        if provenance.has_same_settings(path, results):
            return path.resolve()
    return None


def _try_read_keys(path: Path) -> dict[str, Any]:
    with suppress(UserError):
        return read_keys(path)
    return {}


def _has_all_data(design: Design) -> bool:
    paths = [path for _, path in iter_detector_files(design, required=True)]
    for spec in design.datasets.values():
        paths += [path for _, path in spec.get_paths()]
    return all(path.exists() for path in paths)


def _list_study_files(design: Design) -> list[Path]:
    paths: set[Path] = set()
    for spec in design.datasets.values():
        paths.update(list_input_files(spec))
    for _, detector_path in iter_detector_files(design):
        paths.update(list_files(detector_path))
    return sorted(filter(Path.is_file, paths))
