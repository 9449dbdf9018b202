"""The controller's part of the workflow: the rules' input functions, and the handlers before and after the jobs.

A dry run calls no handler, and so writes nothing to the results directory.
"""

import atexit
import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from snakemake.io import ancient

import synthtrial
from synthtrial.core.errors import UserError
from synthtrial.core.files import compute_short_digest, write_text
from synthtrial.core.leases import Lease
from synthtrial.core.ownership import FileState
from synthtrial.core.progress import log
from synthtrial.design.model import RunName
from synthtrial.study.validation import KeyPath
from synthtrial.workflow import count_usable_cores, get_workflow_directory
from synthtrial.workflow.console import FailureReport, RunConsole, format_final_summary, print_audit_summary
from synthtrial.workflow.context import WorkflowContext, exit_on_user_error
from synthtrial.workflow.internals import Invocation, mark_figures_for_report
from synthtrial.workflow.job_stderr import set_job_stderr
from synthtrial.workflow.manifests import (
    AUDIT,
    CHECK,
    JOB_PROGRESS,
    JOB_TOKENS,
    ORIGIN,
    PLAN,
    REPORT,
    SCORE,
    Change,
    delete_manifests,
)
from synthtrial.workflow.outputs import get_log_path, move_modified_outputs, require_no_conflicts, reserve_logs
from synthtrial.workflow.progress_monitor import ProgressMonitor
from synthtrial.workflow.provenance import has_study_file_changed
from synthtrial.workflow.signatures import MEMO_DIRECTORY
from synthtrial.workflow.sources import find_changed_datasets
from synthtrial.workflow.study_loading import iter_detector_files

InputFunction = Callable[[Any], str | list[str]]  # Snakemake calls it with a job's wildcards.
SHELL_SAFE_PATH = re.compile(r"[\w./+-]+")  # Snakemake puts inputs into a job's shell command, and quotes them badly.
TRAINING_TARGETS = {"all", "plan", "metrics", "edge"}
RENDERING_TARGETS = {"figures", "partial"}


class Controller:
    """Connects the study `context` to the Snakemake process that `invocation` describes."""

    def __init__(self, context: WorkflowContext, invocation: Invocation) -> None:
        self.context = context
        self.invocation = invocation
        self.manifest_directory = context.results.stamps.absolute()
        # A step must not change its state while Snakemake evaluates the DAG again, as it does after a checkpoint.
        self._is_stale = cache(self._check_staleness)
        self._find_change = cache(context.find_change)
        self._has_protected_files = False
        self._has_ended = False
        self._trigger_path = MEMO_DIRECTORY / f"out-of-date-{compute_short_digest(self.manifest_directory)}"
        if invocation.is_remote_job:
            set_job_stderr(None)  # Appending to one file from several nodes is not atomic.
        else:
            write_text(self._trigger_path, str(time.time_ns()))
            if invocation.has_software_deployment:
                self._link_package()
        if not context.is_module:
            invocation.set_default_cores(count_usable_cores())

    def trigger_if_stale(self, step: str) -> InputFunction:
        """Returns an input function whose file is newer than the outputs of `step` if the step is stale.

        A missing manifest is not enough: Snakemake does not make a missing intermediate file if the target exists.
        """
        return lambda wildcards: self._get_trigger(self._is_stale(step))

    def trigger_if_corrupt(self, wildcards: Any) -> str:
        """Returns a file that is newer than the download `wildcards.file` if that is corrupt and the plan is stale."""
        path = self.context.results.downloads / wildcards.file
        download = self.context.get_downloads()[wildcards.file]
        if not self._is_stale(PLAN) or not path.exists():
            return self._get_trigger(False)
        files = self.context.results.files
        is_corrupt = files.get_state(path) is FileState.MODIFIED or not download.is_intact(path)
        if is_corrupt:
            with exit_on_user_error():
                files.require_not_foreign([path])
        return self._get_trigger(is_corrupt)

    def trigger_if_study_changed(self, wildcards: Any) -> list[str]:
        """Returns a missing input if the study has changed, so that `on_start` runs even if a target is up to date."""
        return [] if self.context.is_provenance_current else [self.context.get_manifest_path(ORIGIN)]

    def require_before_planning(self, path: str) -> InputFunction:
        """Returns an input function for a `path` that must be made first, but whose change is no reason to plan again.

        `ancient` would not do: while such an input is being made, Snakemake overlooks a job's other reasons to run.
        """
        return lambda wildcards: [path] if self.context.is_module or self._is_stale(PLAN) else []

    def require_detector_check(self, step: str) -> InputFunction:
        """Returns an input function that keeps `step` out of the cluster's queue until the detectors are checked."""
        check_path = self.context.get_manifest_path(CHECK)
        return lambda wildcards: [check_path] if self._will_queue_runs and self._is_stale(step) else []

    def list_dataset_paths(self, name: str) -> InputFunction:
        """Returns an input function for the paths that the dataset `name` reads.

        They must exist only if a target needs the dataset, so `figures` works without the data.
        """
        spec = self.context.design.datasets[name]
        entries = [(("datasets", name, field), path) for field, path in spec.get_paths()]
        return lambda wildcards: self._to_rule_inputs(entries)

    def list_detector_files(self, wildcards: Any) -> list[str]:
        """Returns the user's weights, code and predictions that the detectors need."""
        return self._to_rule_inputs(iter_detector_files(self.context.design, required=True))

    def list_exported_runs(self) -> list[RunName]:
        """Returns the runs that the target `edge` exports. It ends the process if the study has no key `edge`."""
        with exit_on_user_error():
            if not self.context.design.edge:
                raise UserError("The study exports nothing. Add, for example, edge: {regimes: [NAME]}.")
        return self.context.design.exported_runs

    def list_report_figures(self, wildcards: Any) -> list[Any]:
        """Returns the directory of figures as an input while Snakemake makes its own report, and else nothing."""
        directory = self.context.results.directory / "figures"
        if (self._has_ended or not self.invocation.has_executor) and directory.is_dir():
            return [mark_figures_for_report(directory, get_workflow_directory() / "rules" / "captions" / "figure.rst")]
        return []

    def on_start(self) -> None:
        """Locks the results directory, deletes the results that are stale, and starts the progress display."""
        design = self.context.design
        results = self.context.results
        self._protect_user_files()
        with exit_on_user_error():
            results.initialize_directory()
            if not self._is_read_only:
                self._acquire_lease()
                results.files.clear_directory(results.error_directory)
                delete_manifests(self.manifest_directory / JOB_PROGRESS)
            reserve_logs(design, results)
            if not self._targets or self._targets - RENDERING_TARGETS:
                delete_manifests(self.manifest_directory / ORIGIN)
                move_modified_outputs(design, results)
                self.context.invalidate_stale_results()
            if RunConsole.active:
                monitor = ProgressMonitor(self.context, self._targets)
                RunConsole.active.start_progress(get_log_path(results, "snakemake"), monitor.read_progress)

    def on_success(self) -> None:
        """Prints the summary of the report, or that of the audit if the targets include no report."""
        results = self.context.results
        self._finalize_run()
        has_report = self._targets & RENDERING_TARGETS or self.context.is_up_to_date(REPORT)
        if has_report and not self._targets & {"datasets", "audit"}:
            print(format_final_summary(results.partial if self._is_read_only else results), flush=True)
        elif self._targets - {"datasets"} and self.context.is_up_to_date(AUDIT):
            print_audit_summary(results, is_complete="audit" in self._targets)
        if not self._is_read_only and has_study_file_changed(results):
            print("OUT OF DATE. The study file was edited during this run. Run it again to apply the edit.", flush=True)

    def on_error(self) -> None:
        """Prints the errors of the failed jobs last, so that they are not lost in Snakemake's own output."""
        results = self.context.results
        if not self._is_read_only and any(find_changed_datasets(self.context)):
            results.discard_derived_results()
        self._finalize_run()
        error_paths = sorted(results.files.list_files(results.error_directory), key=lambda path: path.stat().st_mtime)
        job_errors = [path.read_text(encoding="utf-8") for path in error_paths]
        hint = None
        if self.context.has_manifest(PLAN) and not self._is_read_only:
            hint = (
                f"Finished runs are kept. `synthtrial status {results.directory}` lists them, the same command resumes "
                "the study, and the target `partial` reports on them.\n"
            )
        if RunConsole.active:
            RunConsole.active.report_failure(FailureReport(job_errors, hint))
            return
        for job_error in job_errors:
            log.error("\n%s", job_error)
        if hint:
            log.error("%s", hint)

    @property
    def _targets(self) -> set[str]:
        return self.invocation.targets

    @property
    def _will_queue_runs(self) -> bool:
        has_training_target = not self._targets or bool(self._targets & TRAINING_TARGETS)
        return has_training_target and self.invocation.is_cluster and not self.context.is_module

    @property
    def _is_read_only(self) -> bool:
        """Whether the only target is `partial`, which may run beside the study's own controller."""
        return self._targets == {"partial"}

    def _check_staleness(self, step: str) -> bool:
        if self.invocation.is_remote_job:
            return False
        self._protect_user_files()
        if self._find_change(step):
            return True
        if step != PLAN:
            return False
        # Planning verifies the run store and the downloads, so it is repeated if either may have changed.
        return self._find_change(SCORE) in (Change.INPUTS, Change.CORRUPT_MANIFEST) or self._has_corrupt_download()

    def _has_corrupt_download(self) -> bool:
        """Returns whether a download was modified after the plan was made. Older downloads are not hashed."""
        results = self.context.results
        plan_time_ns = results.plan.stat().st_ctime_ns
        paths = [results.downloads / name for name in self.context.get_downloads()]
        newer_paths = [path for path in paths if path.exists() and path.stat().st_ctime_ns > plan_time_ns]
        return any(results.files.get_state(path) is FileState.MODIFIED for path in newer_paths)

    def _protect_user_files(self) -> None:
        """Runs once, while the DAG is built: by then a dry run is known, and Snakemake has deleted nothing yet."""
        if self._has_protected_files:
            return
        self._has_protected_files = True
        design = self.context.design
        results = self.context.results
        with exit_on_user_error():
            self.invocation.require_supported_profile(self.context.is_module)
            if not self.invocation.is_dry_run:
                results.migrate_journals()
            if results.is_migrated:
                require_no_conflicts(design, results)
            if self.context.is_module and self.invocation.has_executor and not self.invocation.is_dry_run:
                move_modified_outputs(design, results)  # Snakemake does not run a module's `onstart` handler.

    def _get_trigger(self, is_stale: bool) -> str:
        return str(self._trigger_path) if is_stale else ancient(str(self._trigger_path))

    def _to_rule_inputs(self, entries: Iterable[tuple[KeyPath, Path]]) -> list[str]:
        """Returns the user's paths in `entries` as inputs.

        Their times are ignored, since the signatures track them better. For a module they are ordinary inputs, which
        the rules of the enclosing workflow may still have to make.
        """
        entries = list(entries)
        if self.context.is_module:
            names = [os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path) for _, path in entries]
            return list(filter(SHELL_SAFE_PATH.fullmatch, names))
        with exit_on_user_error():
            self.context.study.file.require_paths(entries)
        return [ancient(str(path)) for _, path in entries if SHELL_SAFE_PATH.fullmatch(str(path))]

    def _acquire_lease(self) -> None:
        # The lease replaces Snakemake's lock, which stays behind when a controller is killed.
        lease = Lease(self.manifest_directory)
        if not lease.acquire(wait=False):
            host = lease.get_holder_host() or "another machine"
            raise UserError(
                f"Another synthtrial process is running in {self.context.results.directory}, on {host}. Wait for it, "
                "or stop it."
            )
        atexit.register(lease.release)

    def _link_package(self) -> None:
        """Puts only this package on the jobs' `PYTHONPATH`. Their conda environment or container has the rest."""
        link_path = MEMO_DIRECTORY.absolute() / f"package-{compute_short_digest(synthtrial.__file__)}" / "synthtrial"
        if not link_path.exists():
            link_path.parent.mkdir(exist_ok=True)
            link_path.symlink_to(Path(synthtrial.__file__).parent)
        os.environ["PYTHONPATH"] = str(link_path.parent)

    def _finalize_run(self) -> None:
        self._has_ended = True
        if RunConsole.active:
            RunConsole.active.stop_progress()
        if not self._is_read_only:
            delete_manifests(self.manifest_directory / JOB_TOKENS)
            with suppress(OSError):  # The disk may be full.
                self.context.results.files.compact_journals()
