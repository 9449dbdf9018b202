"""Runs Snakemake jobs as Slurm jobs, through `synthtrial.slurm`.

Snakemake's own Slurm plug-in waits indefinitely for a job that is preempted, hidden, purged or too large for its
partition, and it counts every time-out as a failure.

A rule whose jobs can resume lists the files and directories that they save in the parameter `progress_paths`. If one
of those has changed when a job ends early, the job is submitted again, and that does not count as a retry.
"""

import asyncio
import re
import shlex
import sys
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor

from synthtrial.core.files import hash_file_stats, write_text
from synthtrial.core.progress import log
from synthtrial.core.results import Results
from synthtrial.slurm.commands import SlurmError
from synthtrial.slurm.monitor import JobMonitor, Outcome, Submission
from synthtrial.slurm.partitions import ResourceRequest, query_partitions
from synthtrial.slurm.sbatch import JobSpec

LOG_DIRECTORY = Path(".snakemake", "slurm_logs")
MAX_LOG_AGE_SECONDS = 10 * 24 * 3600
MAX_NAME_LENGTH = 200  # The wildcards become a directory name, which is limited to 255 bytes.


class Executor(RemoteExecutor):
    """Snakemake calls `run_job` in its scheduler's thread. `check_active_jobs` submits and polls in another."""

    def __post_init__(self) -> None:
        if self.workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("The executor synthtrial-slurm does not support --immediate-submit.")
        latency_seconds = self.workflow.execution_settings.latency_wait
        self._monitor = JobMonitor(str(uuid.uuid4()), latency_seconds, log.warning, self.logger.info)
        self._submissions: dict[Any, Submission] = {}  # by Snakemake's job ID
        self._final_failures: dict[Any, Outcome] = {}  # likewise
        self._is_cancelled = False
        self._query_partitions = cache(query_partitions)

    def run_job(self, job: Any) -> None:
        if job.jobid in self._final_failures:
            # The interface cannot withdraw a job's retries, so they fail here without reaching Slurm.
            self._report_failure(SubmittedJobInfo(job), self._final_failures[job.jobid])
            return
        self._submissions[job.jobid] = self._build_submission(job)
        results = _find_results(job)
        if results:
            results.files.delete_files([_get_error_path(job, results)])
        self.report_job_submission(SubmittedJobInfo(job))

    async def check_active_jobs(self, active_jobs: list[SubmittedJobInfo]) -> AsyncIterator[SubmittedJobInfo]:
        # The first call has no jobs, and may precede `__post_init__`.
        outcomes = {}
        if active_jobs and not self._is_cancelled:
            outcomes = self._monitor.poll_jobs([self._submissions[info.job.jobid] for info in active_jobs])
        for job_info in active_jobs:
            outcome = outcomes.get(self._submissions[job_info.job.jobid])
            if outcome is None:
                yield job_info
                continue
            job_info.external_jobid = self._submissions.pop(job_info.job.jobid).job_id
            if outcome.error:
                self._report_failure(job_info, outcome)
            else:
                self.report_job_success(job_info)

    async def sleep(self) -> None:
        await asyncio.sleep(1)  # The monitor limits its own queries.

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        # `active_jobs` omits the jobs that the other thread is polling.
        self._is_cancelled = True
        self._monitor.cancel_jobs(list(self._submissions.values()))

    def shutdown(self) -> None:
        super().shutdown()
        self.cancel_jobs([])  # The other thread may have submitted jobs after `cancel`.
        _delete_old_logs()

    def get_python_executable(self) -> str:
        return shlex.quote(sys.executable)

    def _build_submission(self, job: Any) -> Submission:
        resources = dict(job.resources.items())
        spec = JobSpec.from_resources(resources, self.executor_settings, self._list_default_names(resources))
        try:
            partitions = self._query_partitions(*spec.cluster_options)
        except SlurmError:  # `sbatch` reports the cause, and the monitor still detects a request that is too large.
            partitions = {}
        request = ResourceRequest(resources.get("runtime"), max(job.threads, 1), resources.get("mem_mb"))
        request = spec.fit_request(request, partitions)

        log_directory = _get_log_directory(job)
        log_directory.mkdir(parents=True, exist_ok=True)
        wildcards = _format_wildcards(job)
        sbatch_command = spec.build_command(
            request,
            f"--job-name={self._monitor.job_name}",
            f"--comment=rule_{job.name}_wildcards_{wildcards}" if wildcards else f"--comment=rule_{job.name}",
            f"--output={str(log_directory).replace('%', '%%')}/%j.log",
            f"--chdir={self.workflow.workdir_init}",
        )
        return Submission(
            label=_get_label(job),
            sbatch_command=sbatch_command,
            minutes=request.minutes,
            command=f"{self.format_job_exec(job)} --cores {request.cores}",
            status_path=Path(self.tmpdir, f"{job.jobid}.status"),
            get_progress=partial(_hash_progress, _list_progress_paths(job)),
            cluster_options=spec.cluster_options,
        )

    def _list_default_names(self, resources: Mapping[str, Any]) -> list[str]:
        """Returns the names of the `resources` that have their value from `--default-resources`."""
        names = []
        for name, default in (self.workflow.resource_settings.default_resources or {}).items():
            text = str(getattr(default, "raw", default)).strip("'\"")
            if text == str(resources.get(name)):
                names.append(name)
        return names

    def _report_failure(self, job_info: SubmittedJobInfo, outcome: Outcome) -> None:
        job = job_info.job
        if outcome.is_final:
            self._final_failures[job.jobid] = outcome
            message = f"{outcome.error} `synthtrial doctor --profile slurm` checks the profile."
        else:
            message = f"{outcome.error} Its log: {_get_log_directory(job)}/{job_info.external_jobid}.log"
        results = _find_results(job)
        if results and outcome.state != "FAILED":  # A job that failed by itself has written its own message.
            with results.files.record_writes():
                write_text(_get_error_path(job, results), f"{_get_label(job)} failed\n  {message}\n")
        self.report_job_error(job_info, msg=f"{message}\n")


def _list_members(job: Any) -> list[Any]:
    return list(job.jobs) if job.is_group() else [job]


def _list_progress_paths(job: Any) -> list[Path]:
    paths: list[Path] = []
    for member in _list_members(job):
        value = member.params.get("progress_paths") or []
        paths += map(Path, [value] if isinstance(value, str | Path) else value)
    return paths


def _find_results(job: Any) -> Results | None:
    """Returns the results directory of a job of our workflow, whose controller prints the error files in it last."""
    candidates = (getattr(member.params.get("study"), "results", None) for member in _list_members(job))
    return next((results for results in candidates if isinstance(results, Results)), None)


def _get_error_path(job: Any, results: Results) -> Path:
    return results.error_directory / f"slurm-{job.jobid}.txt"


def _hash_progress(paths: list[Path]) -> str:
    files: list[Path] = []
    for path in paths:
        files += path.glob("*") if path.is_dir() else [path]
    return hash_file_stats(files)


def _get_label(job: Any) -> str:
    run = None if job.is_group() or not _find_results(job) else job.wildcards.get("run")
    return str(run or job.name)


def _format_wildcards(job: Any) -> str:
    values = [] if job.is_group() else map(str, job.wildcards)
    return re.sub(r"[^\w.+-]", "_", "_".join(values), flags=re.ASCII)[:MAX_NAME_LENGTH]


def _get_log_directory(job: Any) -> Path:
    return LOG_DIRECTORY.absolute() / f"rule_{job.name}" / _format_wildcards(job)


def _delete_old_logs() -> None:
    for path in LOG_DIRECTORY.glob("rule_*/**/*.log"):
        with suppress(OSError):
            if path.stem.isdecimal() and time.time() - path.stat().st_mtime > MAX_LOG_AGE_SECONDS:
                path.unlink()
                path.parent.rmdir()  # This fails unless it was the last log.
