"""One study as the rules and the jobs see it. Creating it stats the user's files, and opens no image."""

import json
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from synthtrial.core.errors import UserError, describe_error
from synthtrial.core.files import compute_short_digest, write_bytes, write_text
from synthtrial.core.progress import log
from synthtrial.core.results import Results
from synthtrial.design.model import Design
from synthtrial.detectors.downloads import Download
from synthtrial.workflow import get_workflow_directory
from synthtrial.workflow.internals import Invocation
from synthtrial.workflow.manifests import AUDIT, PLAN, REPORT, Change, find_step_change, locate_manifest
from synthtrial.workflow.outputs import DATASET_TABLES, list_downloads
from synthtrial.workflow.provenance import is_recorded_study, read_provenance, record_provenance, require_same_study
from synthtrial.workflow.signatures import MEMO_DIRECTORY, compute_signatures
from synthtrial.workflow.study_loading import LoadedStudy, open_study

# `synthtrial run` passes its arguments to the Snakefile in these environment variables.
STUDY_VARIABLE = "SYNTHTRIAL_STUDY"
RESULTS_VARIABLE = "SYNTHTRIAL_RESULTS"
MAX_LOGIN_NODE_RUN_COUNT = 60


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Ends the process with only the message and status 2 if the block raises `UserError` or `OSError`.

    Snakemake would print a traceback for any exception, including `SystemExit`.
    """
    try:
        yield
    except (UserError, OSError) as error:
        log.error("%s", describe_error(error))
        os._exit(2)


def resolve_results(design: Design, directory: str | Path | None) -> Results:
    """Returns the results in `directory`, by default `results/<name of design>`, if they can be written there."""
    path = Path(directory).expanduser() if directory else Path("results", design.name)
    if set(str(path)) & set("{}"):
        raise UserError(f"{path}: Snakemake reads {{ and }} in a path as a wildcard. Choose another results directory.")
    results = Results(Path(os.path.normpath(path)))
    results.require_no_conflicts()
    return results


@dataclass(frozen=True)
class WorkflowContext:
    """A study, its results directory, and the paths that the rules declare.

    Attributes:
        study: The study file and its design.
        results: The results directory.
        signatures: The result of `compute_signatures` when the workflow was parsed.
        container: The image for `--sdm apptainer`.
        is_module: Whether another workflow uses this one as a Snakemake module.
    """

    study: LoadedStudy
    results: Results
    signatures: dict[str, str]
    container: str
    is_module: bool

    @property
    def design(self) -> Design:
        return self.study.design

    @property
    def is_small(self) -> bool:
        """Whether the study has few enough runs to be scored on a login node."""
        return len(self.design.runs) <= MAX_LOGIN_NODE_RUN_COUNT

    @property
    def is_provenance_current(self) -> bool:
        """Whether the results record this study file, in its present state, as the one that makes them."""
        provenance = read_provenance(self.results)
        if provenance is None or provenance.plan_signature != self.signatures[PLAN]:
            return False
        return is_recorded_study(self.study, self.results)

    def get_path(self, *components: str) -> str:
        """Returns the path with these `components` below the results directory."""
        return str(self.results.directory.joinpath(*components))

    def get_manifest_path(self, step: str) -> str:
        """Returns the path of the manifest that `step` writes for the study in its present state."""
        return str(locate_manifest(self.results, step, self._get_signature(step)))

    def has_manifest(self, step: str) -> bool:
        """Returns whether `step` has run for the study in its present state. Its outputs are not verified."""
        return Path(self.get_manifest_path(step)).exists()

    def find_change(self, step: str) -> Change | None:
        """Returns why `step` is stale, or None if it is up to date."""
        return find_step_change(self.results, step, self._get_signature(step))

    def is_up_to_date(self, step: str) -> bool:
        """Returns whether `step` has run for the study in its present state, and its files are intact."""
        return self.find_change(step) is None

    def list_dataset_tables(self, name: str) -> list[str]:
        """Returns the paths of the tables of the dataset `name`."""
        return [str(self.results.get_table_path(f"datasets/{name}/{table}")) for table in DATASET_TABLES]

    def list_dataset_outputs(self, names: Iterable[str]) -> list[str]:
        """Returns the paths of the tables and manifests of the datasets `names`."""
        paths = []
        for name in dict.fromkeys(names):
            paths += [*self.list_dataset_tables(name), self.get_manifest_path(name)]
        return paths

    def get_downloads(self) -> dict[str, Download]:
        """Returns the pretrained weights that the study downloads, by file name."""
        return {download.file: download for download in list_downloads(self.design)}

    def invalidate_stale_results(self) -> None:
        """Deletes the results of an earlier state of the study, and records the present one. It precedes every job."""
        # Conflicts were checked during parsing. Since then Snakemake may have created a module's output directories.
        self.results.write_marker()
        if not self.has_manifest(PLAN):
            self.results.discard_derived_results()
        if not self.has_manifest(AUDIT):
            self.results.discard_audit()
        if not self.is_provenance_current:
            record_provenance(self.study, self.results, self.signatures[PLAN], self.is_module)

    def _get_signature(self, step: str) -> str:
        return self.signatures.get(step, self.signatures[PLAN])


@dataclass(frozen=True)
class Snapshot:
    """A `WorkflowContext` that is pickled at `path`, so that jobs see the study as their controller did."""

    path: Path
    results: Results
    is_module: bool

    @cached_property
    def context(self) -> WorkflowContext:
        return pickle.loads(self.path.read_bytes())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "context"}

    def read_caption(self, figure_name: str) -> str:
        """Returns the caption of the figure `figure_name` as reStructuredText, for `snakemake --report`."""
        from PIL import Image

        with Image.open(self.results.directory / "figures" / f"{figure_name}.png") as image:
            text = " ".join(image.info.get("Description", "").split())
        return "".join(character if character.isalnum() or character == " " else f"\\{character}" for character in text)


def create_snapshot(invocation: Invocation, config: dict[str, Any]) -> Snapshot:
    """Loads the study and saves it for the jobs. A remote job gets the snapshot that its controller saved.

    Args:
        invocation: How Snakemake was started.
        config: The Snakefile's `config`.
    """
    suffix = compute_short_digest(config) if invocation.is_module else "MAIN"
    variable = f"SYNTHTRIAL_SNAPSHOT_{suffix}"
    if invocation.is_remote_job:
        path = Path(os.environ[variable])
        context = pickle.loads(path.read_bytes())
    else:
        with exit_on_user_error():
            context = _load_context(invocation, dict(config))
            path = MEMO_DIRECTORY.absolute() / f"study-{context.signatures[REPORT]}.pickle"
            write_bytes(path, pickle.dumps(context))
        os.environ[variable] = str(path)
    return Snapshot(path, context.results, context.is_module)


def _load_context(invocation: Invocation, keys: dict[str, Any]) -> WorkflowContext:
    if invocation.is_module:
        study_path = keys.pop("study", None)
        default_directory = None
    else:
        config_paths, keys = invocation.config
        study_path = _select_study_path(config_paths)
        default_directory = os.environ.get(RESULTS_VARIABLE)
    results_directory = keys.pop("results", default_directory)
    container = keys.pop("container", "synthtrial.sif")
    if study_path:
        study = open_study(Path(study_path), keys)
    elif "datasets" in keys:
        study = _load_inline_study(keys, results_directory)
    else:
        raise UserError('The module has no study. Give it `config: {"study": "study.yaml"}`, or the study\'s own keys.')
    results = resolve_results(study.design, str(results_directory) if results_directory else None)
    require_same_study(study, results)
    return WorkflowContext(study, results, compute_signatures(study, results), str(container), invocation.is_module)


def _select_study_path(config_paths: list[Path]) -> Path:
    if len(config_paths) > 1:
        raise UserError(f"--configfile has {len(config_paths)} files. Give one: a study is one file.")
    if config_paths:
        return config_paths[0]
    return Path(os.environ.get(STUDY_VARIABLE) or get_workflow_directory() / "config" / "config.yaml")


def _load_inline_study(keys: dict[str, Any], results_directory: object) -> LoadedStudy:
    """Writes the `config` of a module to a study file, which the commands can read later, and loads that."""
    path = MEMO_DIRECTORY / f"module-config-{compute_short_digest(keys.get('name'), results_directory)}.yaml"
    write_text(path, json.dumps(keys, indent=1, default=str, ensure_ascii=False))
    return open_study(path, directory=Path.cwd())
