"""Checks a Slurm profile against its cluster, and then runs one small job."""

import shlex
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from synthtrial.cli.doctor import Check
from synthtrial.core.errors import UserError, format_list, suggest_choice
from synthtrial.core.leases import Lease
from synthtrial.slurm.commands import SlurmError, run_command
from synthtrial.slurm.monitor import JobMonitor, Outcome, Submission
from synthtrial.slurm.partitions import Partition, ResourceRequest, query_partitions, select_partitions
from synthtrial.slurm.profile import Profile
from synthtrial.slurm.sbatch import JobSpec
from synthtrial.slurm.settings import get_profile_key
from synthtrial.workflow.resources import GPU_THREADS, MAX_JOB_MINUTES, MEMORY_MB_PER_RUN

# The largest request of a training's first attempt.
TRAINING_REQUEST = ResourceRequest(MAX_JOB_MINUTES, GPU_THREADS, 2 * MEMORY_MB_PER_RUN)
PROBE_REQUEST = ResourceRequest(minutes=5, cores=2, mem_mb=4_000)
PROBE_LATENCY_SECONDS = 20


class ClusterChecks:
    """The checks of one profile.

    Args:
        profile_path: The profile's `config.yaml`.
        needs_gpu: Whether GPU jobs are checked too.
        start_timeout_seconds: How long the probe job may be pending.
    """

    def __init__(self, profile_path: Path, needs_gpu: bool, start_timeout_seconds: float) -> None:
        self.profile = Profile.from_file(profile_path)
        self.site = self.profile.site
        self.needs_gpu = needs_gpu
        self.start_timeout_seconds = start_timeout_seconds
        self.partitions: dict[str, Partition] = {}
        self._is_probe_accepted = False

    def iter_checks(self) -> Iterator[Check]:
        """Yields the checks. Each must be run before the next is requested, because later ones depend on its result."""
        yield "profile", self._check_profile
        if self.profile.list_outdated_keys():
            return
        yield "Slurm", self._check_slurm
        if not self.partitions:
            return
        yield "CPU jobs", partial(self._check_request, has_gpu=False)
        if self.needs_gpu:
            yield "GPU jobs", partial(self._check_request, has_gpu=True)
        if self._is_probe_accepted:
            yield "probe job", self._run_probe_job

    def _check_profile(self) -> str:
        outdated_keys = self.profile.list_outdated_keys()
        if outdated_keys:
            raise UserError(
                f"{self.profile.path} is not written for our executor ({format_list(outdated_keys, 20)}). Replace its "
                f"content with these lines, which hold your values:\n\n{self.profile.format_converted()}"
            )
        return str(self.profile.path)

    def _check_slurm(self) -> str:
        try:
            self.partitions = query_partitions()
        except SlurmError as error:
            raise UserError(f"It cannot be queried: {error}.") from None
        return f"{run_command('sinfo', '--version').strip()}, with partitions {format_list(self.partitions, 10)}"

    def _check_request(self, has_gpu: bool) -> str:
        partitions = self._require_partitions(has_gpu)
        if has_gpu:
            self._require_gpus(partitions)
        spec = self._build_spec(has_gpu)
        request = spec.fit_request(PROBE_REQUEST, self.partitions)
        try:
            run_command(*spec.build_command(request, f"--time={request.minutes}", "--test-only"), stdin="#!/bin/sh\n")
        except SlurmError as error:
            setting = self._find_rejected_setting(str(error), has_gpu)
            raise self._build_error(setting, f"Slurm would reject them: {error}.") from None
        self._is_probe_accepted = has_gpu == self.needs_gpu
        limits = spec.fit_request(TRAINING_REQUEST, self.partitions)
        return (
            f"accepted on {_format_names(partitions)}, with up to {limits.minutes} min, {limits.cores} cores and "
            f"{limits.mem_mb} MB in the first attempt"
        )

    def _require_partitions(self, has_gpu: bool) -> list[Partition]:
        """Returns the partitions that jobs are submitted to, which must exist. One of them must be up."""
        setting = self._get_partition_setting(has_gpu)
        names = getattr(self.site, setting) or ""
        for name in filter(None, names.split(",")):
            if name not in self.partitions:
                suggestion = suggest_choice(name, self.partitions)
                raise self._build_error(setting, f"There is no partition '{name}'. {suggestion}")
        partitions = select_partitions(self.partitions, names)
        if not partitions:
            suggestion = suggest_choice("", self.partitions)
            raise self._build_error(setting, f"The cluster has no default partition. {suggestion}")
        if not any(partition.is_up for partition in partitions):
            raise self._build_error(setting, f"The partition {_format_names(partitions)} is not up.")
        return partitions

    def _require_gpus(self, partitions: list[Partition]) -> None:
        names = _format_names(partitions)
        gpu_types = sorted({gpu_type for partition in partitions for gpu_type in partition.gpu_types})
        if not gpu_types:
            alternatives = [partition for partition in self.partitions.values() if partition.gpu_types]
            hint = "No partition has any, so set `device: cpu` for your detectors."
            if alternatives:
                hint = f"These have GPUs: {_format_names(alternatives)}."
            raise self._build_error("gpu_partition", f"The partition {names} has no GPUs. {hint}")
        if self.site.gpu_type and self.site.gpu_type not in gpu_types:
            suggestion = suggest_choice(self.site.gpu_type, filter(None, gpu_types))
            raise self._build_error("gpu_type", f"The partition {names} has no '{self.site.gpu_type}'. {suggestion}")

    def _get_partition_setting(self, has_gpu: bool) -> str:
        if has_gpu and (self.site.gpu_partition or not self.site.partition):
            return "gpu_partition"
        return "partition"

    def _find_rejected_setting(self, sbatch_error: str, has_gpu: bool) -> str:
        """Returns the setting that `sbatch_error` most likely concerns."""
        settings_by_word = {
            "account": "account",
            "qos": "qos",
            "feature": "gpu_constraint" if has_gpu else "cpu_constraint",
        }
        for word, setting in settings_by_word.items():
            if word in sbatch_error.lower():
                return setting
        return self._get_partition_setting(has_gpu)

    def _build_error(self, setting: str, message: str) -> UserError:
        key = get_profile_key(setting)
        line_number = self.profile.find_line_number(key)
        location = f"{self.profile.path}, line {line_number}" if line_number else self.profile.path
        return UserError(f"{message} Set `{key}` in {location}.")

    def _build_spec(self, has_gpu: bool) -> JobSpec:
        resources = {"gpu": int(has_gpu), "slurm_extra": self.profile.default_resources.get("slurm_extra")}
        return JobSpec.from_resources(resources, self.site)

    def _run_probe_job(self) -> str:
        """Runs a job that checks its node, and that the node sees a lease that this process holds."""
        job_name = f"synthtrial-doctor-{uuid.uuid4()}"
        spec = self._build_spec(self.needs_gpu)
        request = spec.fit_request(PROBE_REQUEST, self.partitions)
        with tempfile.TemporaryDirectory(prefix=".synthtrial-", dir=Path.cwd()) as directory:
            log_path = Path(directory, "log")
            arguments = [sys.executable, "-m", "synthtrial", "doctor", "--as-job", directory]
            if self.needs_gpu:
                arguments.append("--gpu")
            submission = Submission(
                label="The probe",
                sbatch_command=spec.build_command(request, f"--job-name={job_name}", f"--output={log_path}"),
                minutes=request.minutes,
                command=shlex.join(arguments),
                status_path=Path(directory, "status"),
            )
            lease = Lease(Path(directory))
            lease.acquire()
            try:
                outcome = self._wait_for_job(submission, job_name)
            finally:
                lease.release()
            log_lines = log_path.read_text().splitlines() if log_path.exists() else []
        log_text = "".join(f"\n     {line}" for line in log_lines)
        if outcome.error and submission.job_id and not log_lines:
            raise UserError(f"{outcome.error} It wrote no log, so the node may have no access to {Path.cwd()}.")
        if outcome.error:
            raise UserError(f"{outcome.error}{log_text}")
        return f"Slurm job {submission.job_id} passed{log_text}"

    def _wait_for_job(self, submission: Submission, job_name: str) -> Outcome:
        monitor = JobMonitor(job_name, PROBE_LATENCY_SECONDS, _print_indented, _print_indented)
        deadline = time.monotonic() + self.start_timeout_seconds
        try:
            while True:
                outcomes = monitor.poll_jobs([submission])
                if outcomes:
                    return outcomes[submission]
                if time.monotonic() > deadline and submission.status.state != "RUNNING":
                    raise UserError(
                        f"It has not started within {self.start_timeout_seconds:g} s ({submission.status.reason}). "
                        "Increase --wait."
                    )
                time.sleep(1)
        finally:
            monitor.cancel_jobs([submission])


def check_lease_visible(directory: Path) -> str:
    """Checks, on a compute node, that the login node's lease on `directory` excludes this process."""
    if Lease(directory).acquire(wait=False):
        raise UserError(
            f"This node acquired the lease on {directory}, which the login node holds. Work on a file system that "
            "both share."
        )
    return "this node sees the login node's lease"


def _format_names(partitions: list[Partition]) -> str:
    return format_list(partition.name for partition in partitions)


def _print_indented(line: str) -> None:
    print(f"     {line}", flush=True)
