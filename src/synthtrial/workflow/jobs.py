"""The setup and teardown of every job: its thread limits, its log, its progress, its manifest and its error message.

A script imports its libraries inside `run_job`, because they read their thread limits when they are imported.
"""

import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from synthtrial.core.errors import CorruptFileError, UserError, describe_error
from synthtrial.core.files import write_text
from synthtrial.core.memory import configure_malloc
from synthtrial.core.ownership import ANY_CONTENT
from synthtrial.core.progress import log, publish_progress
from synthtrial.core.results import Results
from synthtrial.design.model import Design
from synthtrial.experiments import add_experiments
from synthtrial.workflow.context import Snapshot
from synthtrial.workflow.job_stderr import redirect_stderr
from synthtrial.workflow.manifests import (
    ESTIMATE,
    PLAN,
    REPORT,
    SCORE,
    Manifest,
    SourceRecord,
    delete_manifests,
    get_progress_path,
    list_step_outputs,
    record_files,
)
from synthtrial.workflow.sources import require_unchanged_sources

MAX_ERROR_LINE_COUNT = 25
STEPS_WITH_SCORES = (SCORE, ESTIMATE, REPORT)
THREAD_LIMIT_VARIABLES = ("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


class Job:
    """What a script works with.

    Attributes:
        snapshot: The study as the controller saw it.
        results: The results directory.
        inputs: The named inputs of the rule.
        outputs: The named outputs of the rule.
        dataset_store: The built datasets, if the rule has `datasets` among its inputs or outputs.
        sources: The state of the user's files, which a script that reads them sets for its manifest.
        stored_inputs: The files of the run store, which a script that reads them sets for its manifest.
    """

    def __init__(self, snakemake: Any) -> None:
        import polars as pl

        from synthtrial.core.cache import Cache
        from synthtrial.core.tables import Tables
        from synthtrial.datasets.store import DatasetStore

        pl.Config.reload_env_vars()  # The fork server imported Polars before the thread limit was known.
        self.snapshot: Snapshot = snakemake.params.study
        self.results: Results = self.snapshot.results
        self.inputs = Tables(_get_named_paths(snakemake.input))
        self.outputs = Tables(_get_named_paths(snakemake.output))
        dataset_paths = snakemake.input.get("datasets") or snakemake.output.get("datasets")
        datasets_directory = Path(dataset_paths[0]).absolute().parents[1] if dataset_paths else Path()
        self.dataset_store = DatasetStore(datasets_directory, cache=Cache(self.results.cache))
        self.sources: SourceRecord | None = None
        self.stored_inputs: list[Path] = []

    @property
    def design(self) -> Design:
        return self.snapshot.context.design

    @cached_property
    def expanded_design(self) -> Design:
        """The design with the final runs of its experiments, which need the built datasets."""
        return add_experiments(self.design, self.dataset_store)


@contextmanager
def run_job(snakemake: Any, label: str | None = None) -> Iterator[Job]:
    """Wraps the body of a script. After a success it writes the manifest, and after an error it ends the process.

    Args:
        snakemake: The object that Snakemake gives to a script.
        label: The job's name in log lines and error messages. By default it is the rule's name.
    """
    snapshot: Snapshot = snakemake.params.study
    results = snapshot.results
    label = label or snakemake.rule
    log_path = Path(snakemake.log[0])
    manifest_output = snakemake.output.get("manifest")
    redirect_stderr()
    os.environ.update(dict.fromkeys(THREAD_LIMIT_VARIABLES, str(max(snakemake.threads, 1))))
    configure_malloc()
    try:
        if snapshot.is_module:  # Snakemake does not run a module's `onstart` handler.
            results.write_marker()
        results.files.record_file(log_path, ANY_CONTENT)
        _configure_logging(log_path, label)
        if manifest_output:
            delete_manifests(Path(manifest_output).parent)
            if snapshot.is_module and not snapshot.context.is_provenance_current:
                snapshot.context.invalidate_stale_results()
        results.files.delete_files([results.get_error_path(log_path)])
        with results.files.record_writes(), publish_progress(get_progress_path(results, log_path)):
            job = Job(snakemake)
            yield job
        if manifest_output:
            _write_manifest(job, Path(manifest_output))
    except Exception as error:
        _report_failure(error, label, log_path, snapshot)


def set_log_label(label: str) -> None:
    """Makes each line of the job's log, and of its standard error, begin with `label`."""
    stderr_handler, file_handler = log.handlers
    stderr_handler.setFormatter(logging.Formatter(f"[{label}] %(message)s"))
    file_handler.setFormatter(logging.Formatter(f"%(asctime)s [{label}] %(message)s"))


def _get_named_paths(files: Any) -> dict[str, Path]:
    return {name: Path(path) for name, path in files.items() if isinstance(path, str)}


def _configure_logging(log_path: Path, label: str) -> None:
    log.setLevel(logging.INFO)
    log.handlers = [logging.StreamHandler(), logging.FileHandler(log_path)]
    logging.raiseExceptions = False  # A full disk is reported once, by the write of a result.
    set_log_label(label)


def _write_manifest(job: Job, path: Path) -> None:
    step = path.parent.name
    if step in STEPS_WITH_SCORES:
        require_unchanged_sources(job.snapshot.context)
    manifest = Manifest(
        outputs=record_files(list_step_outputs(step, job.results), job.results),
        inputs=record_files(job.stored_inputs, job.results),
        sources=job.sources,
    )
    manifest.save(path)


def _report_failure(error: Exception, label: str, log_path: Path, snapshot: Snapshot) -> NoReturn:
    """Writes `error` to the log and to the error file, which the controller prints last, and ends the process."""
    results = snapshot.results
    if isinstance(error, CorruptFileError):  # Planning again verifies every file of the run store.
        delete_manifests(results.stamps / PLAN)
    lines = describe_error(error).splitlines()
    if len(lines) > MAX_ERROR_LINE_COUNT:
        lines[MAX_ERROR_LINE_COUNT:] = [f"... and {len(lines) - MAX_ERROR_LINE_COUNT} more lines in the log"]
    message = f"{label} failed (log: {log_path})\n" + "".join(f"  {line}\n" for line in lines)
    log_text = f"{error}\n" if isinstance(error, UserError) else "".join(traceback.format_exception(error))
    try:
        with results.files.record_writes():
            write_text(results.get_error_path(log_path), message)
        with log_path.open("a") as stream:
            stream.write(log_text)
    except OSError:
        sys.exit(message)
    sys.exit(message if snapshot.is_module else 1)  # A module has no `onerror` handler to print the message.
