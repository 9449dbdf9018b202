"""Submits jobs and follows them through Slurm's queue. It reports the reason for every long wait."""

import shlex
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from synthtrial.core.errors import format_quantity
from synthtrial.slurm.commands import SlurmError, run_command
from synthtrial.slurm.queue import (
    PERMANENT_PENDING_REASON,
    TERMINAL_STATES,
    TRANSIENT_SUBMIT_ERROR,
    WALL_TIME_LIMIT,
    JobStatus,
    query_jobs,
)

MIN_POLL_SECONDS = 2.0
MAX_POLL_SECONDS = 30.0
SUBMIT_RETRY_SECONDS = 30.0
STUCK_TIMEOUT_SECONDS = 20.0  # Slurm may show a permanent pending reason for a moment and then start the job.
PENDING_NOTICE_SECONDS = 15.0
MIN_NOTICE_INTERVAL_SECONDS = 30.0
REMINDER_INTERVAL_SECONDS = 300.0
MAX_RESUBMISSIONS = 500
MAX_PREEMPTIONS_WITHOUT_PROGRESS = 10
JUST_SUBMITTED = JobStatus("PENDING", "None")
PURGED = JobStatus("UNKNOWN", "")  # `squeue` no longer lists the job.

# Slurm sends SIGTERM to every process of a job, and kills them all as soon as this script exits. The trap makes the
# script wait for the command, so that a training can save its state.
JOB_SCRIPT = """#!/bin/sh
trap : TERM
rm -f {status_path}
{command}
status=$?
echo $status > {temporary_path} && mv {temporary_path} {status_path}
exit $status
"""


class Outcome(NamedTuple):
    """How a submission ended. The default is success."""

    error: str | None = None
    is_final: bool = False  # A retry would fail in the same way.
    state: str | None = None  # The Slurm state in which the last job ended.
    reason: str | None = None  # Slurm's reason why the job can never start.


class QueueSummary(NamedTuple):
    """Why submissions are not running."""

    query_error: str | None
    submit_error: str | None
    deferred_count: int  # The submissions that have no Slurm job because of one of these errors.
    pending_reasons: Counter[str]  # It is empty until a job has been pending for `PENDING_NOTICE_SECONDS`.

    def format_message(self) -> str:
        """Returns the summary as sentences, or "" if there is nothing to report."""
        sentences = []
        if self.query_error:
            sentences.append(f"Slurm does not respond ({self.query_error}).")
        elif self.submit_error:
            sentences.append(f"Slurm accepts no more jobs at present ({self.submit_error}).")
        if self.deferred_count:
            sentences.append(f"{format_quantity(self.deferred_count, 'job')} will be submitted later.")
        if self.pending_reasons:
            reasons = ", ".join(f"{reason}: {count}" for reason, count in self.pending_reasons.most_common())
            sentences.append(
                f"{format_quantity(self.pending_reasons.total(), 'job')} pending in Slurm's queue ({reasons})."
            )
        return " ".join(sentences)


@dataclass(eq=False)
class Submission:
    """One attempt at a command. It is submitted again for as long as its Slurm jobs make progress.

    Attributes:
        label: The name of the work in messages.
        sbatch_command: The `sbatch` command, without a time limit.
        minutes: The time limit of each job.
        command: The shell command that the job runs.
        status_path: The file into which the job writes its exit status. It outlasts Slurm's record of the job.
        get_progress: Returns a value that changes whenever a job has saved work.
        cluster_options: The options that direct every Slurm command to another cluster.
    """

    label: str
    sbatch_command: list[str]
    minutes: int | None
    command: str
    status_path: Path
    get_progress: Callable[[], object] = lambda: None
    cluster_options: tuple[str, ...] = ()
    job_id: str | None = field(default=None, init=False)
    job_count: int = field(default=0, init=False)
    initial_progress: object = field(default=None, init=False)
    status: JobStatus = field(default=JUST_SUBMITTED, init=False)
    status_time: float = field(default_factory=time.monotonic, init=False)

    @property
    def status_age(self) -> float:
        """The seconds since the present `status` was first observed."""
        return time.monotonic() - self.status_time

    def update_status(self, status: JobStatus) -> None:
        if status != self.status:
            self.status = status
            self.status_time = time.monotonic()

    def record_job(self, job_id: str) -> None:
        """Records that the Slurm job `job_id` has just been submitted."""
        self.job_id = job_id
        self.job_count += 1
        self.status = JUST_SUBMITTED
        self.status_time = time.monotonic()

    def read_exit_status(self) -> str | None:
        """Returns the exit status of the last job, or None if it has not written one."""
        return self.status_path.read_text().strip() if self.status_path.exists() else None

    def format_script(self) -> str:
        return JOB_SCRIPT.format(
            command=self.command,
            status_path=shlex.quote(str(self.status_path)),
            temporary_path=shlex.quote(f"{self.status_path}.new"),
        )

    def reduce_time_limit(self) -> bool:
        """Halves `minutes`, and returns whether that was possible."""
        if not self.minutes or self.minutes < 2:
            return False
        self.minutes //= 2
        return True


class JobMonitor:
    """Submits and polls the Slurm jobs of one controller.

    Args:
        job_name: The Slurm job name that all submissions have.
        latency_seconds: How long a file that a job wrote may take to appear on this machine.
        log_warning: Receives the messages that the user should see.
        log_info: Receives the messages that belong only in the log.
    """

    def __init__(
        self,
        job_name: str,
        latency_seconds: float,
        log_warning: Callable[[str], None],
        log_info: Callable[[str], None],
    ) -> None:
        self.job_name = job_name
        self.latency_seconds = latency_seconds
        self._log_warning = log_warning
        self._log_info = log_info
        self._poll_interval = MIN_POLL_SECONDS
        self._last_query_time = 0.0
        self._next_submit_time = 0.0
        self._query_error: str | None = None
        self._submit_error: str | None = None
        self._last_notice = ""
        self._last_notice_time = 0.0
        self._exited: set[Submission] = set()

    def poll_jobs(self, submissions: Sequence[Submission]) -> dict[Submission, Outcome]:
        """Submits those of `submissions` that have no job, and returns the outcomes of those that have ended.

        It may be called often, because it queries Slurm only when the poll interval has passed.
        """
        submitted = [submission for submission in submissions if submission.job_id]
        exited = {submission for submission in submitted if submission.status_path.exists()}
        if exited - self._exited:
            self._poll_interval = MIN_POLL_SECONDS
        self._exited = exited

        outcomes = {}
        if time.monotonic() - self._last_query_time >= self._poll_interval:
            outcomes = self._query_outcomes(submitted)
            self._last_query_time = time.monotonic()
            self._poll_interval = min(self._poll_interval * 1.5, MAX_POLL_SECONDS)
        if outcomes:  # The queue has capacity again.
            self._next_submit_time = 0.0

        for submission in submissions:
            if not submission.job_id and submission not in outcomes and time.monotonic() >= self._next_submit_time:
                rejection = self._submit_job(submission)
                if rejection:
                    outcomes[submission] = rejection
        self._report_queue([submission for submission in submissions if submission not in outcomes])
        return outcomes

    def cancel_jobs(self, submissions: Sequence[Submission]) -> None:
        """Cancels the Slurm jobs of `submissions`. Errors are ignored, because a job may have ended already."""
        job_ids: dict[tuple[str, ...], list[str]] = {}
        for submission in submissions:
            if submission.job_id:
                job_ids.setdefault(submission.cluster_options, []).append(submission.job_id)
        for cluster_options, cluster_job_ids in job_ids.items():
            with suppress(SlurmError):
                run_command("scancel", *cluster_options, *cluster_job_ids)

    def summarize_queue(self, submissions: Sequence[Submission]) -> QueueSummary:
        """Returns why the unfinished `submissions` are not running."""
        pending = [
            submission for submission in submissions if submission.job_id and submission.status.state == "PENDING"
        ]
        pending_reasons: Counter[str] = Counter()
        if any(submission.status_age >= PENDING_NOTICE_SECONDS for submission in pending):
            pending_reasons.update(submission.status.reason.replace("None", "no reason yet") for submission in pending)
        deferred_count = 0
        if self._query_error or self._submit_error:
            deferred_count = sum(not submission.job_id for submission in submissions)
        return QueueSummary(self._query_error, self._submit_error, deferred_count, pending_reasons)

    def _submit_job(self, submission: Submission) -> Outcome | None:
        """Returns an outcome only if Slurm rejects the job permanently."""
        submission.status_path.unlink(missing_ok=True)
        submission.initial_progress = submission.get_progress()
        time_options = [f"--time={submission.minutes}"] if submission.minutes else []
        try:
            output = run_command(*submission.sbatch_command, *time_options, stdin=submission.format_script())
        except SlurmError as error:
            if WALL_TIME_LIMIT.search(str(error)) and submission.reduce_time_limit():
                return self._submit_job(submission)
            if not TRANSIENT_SUBMIT_ERROR.search(str(error)):
                return Outcome(f"Slurm rejected the job: {error}", is_final=True)
            self._next_submit_time = time.monotonic() + SUBMIT_RETRY_SECONDS
            self._submit_error = str(error)
            return None
        # Sites print notices before the job ID, and `;cluster` may follow it.
        submission.record_job(output.split()[-1].partition(";")[0])
        self._poll_interval = MIN_POLL_SECONDS
        self._query_error = None
        self._submit_error = None
        self._log_info(f"{submission.label} is Slurm job {submission.job_id}.")
        return None

    def _query_outcomes(self, submitted: list[Submission]) -> dict[Submission, Outcome]:
        clusters = {submission.cluster_options for submission in submitted}
        try:
            statuses = {options: query_jobs(self.job_name, *options) for options in clusters}
        except SlurmError as error:
            self._query_error = str(error)
            return {submission: Outcome() for submission in submitted if submission.read_exit_status() == "0"}
        self._query_error = None
        outcomes = {}
        for submission in submitted:
            submission.update_status(statuses[submission.cluster_options].get(str(submission.job_id), PURGED))
            outcome = self._handle_status(submission)
            if outcome:
                outcomes[submission] = outcome
        return outcomes

    def _handle_status(self, submission: Submission) -> Outcome | None:
        """Returns None while the submission is unfinished. Its `job_id` is cleared if it needs a new job."""
        state, reason = submission.status
        if state == "PENDING" and PERMANENT_PENDING_REASON.search(reason):
            return self._handle_stuck_job(submission) if submission.status_age >= STUCK_TIMEOUT_SECONDS else None
        if state in TERMINAL_STATES or state == PURGED.state:
            return self._handle_ended_job(submission)
        return None

    def _handle_stuck_job(self, submission: Submission) -> Outcome | None:
        reason = submission.status.reason
        self.cancel_jobs([submission])
        if WALL_TIME_LIMIT.search(reason) and submission.reduce_time_limit():
            submission.job_id = None
            return None
        return Outcome(f"Slurm job {submission.job_id} can never start: {reason}.", is_final=True, reason=reason)

    def _handle_ended_job(self, submission: Submission) -> Outcome | None:
        state = submission.status.state
        exit_status = submission.read_exit_status()
        if state == "COMPLETED" or exit_status == "0":
            return Outcome()
        has_progressed = submission.get_progress() != submission.initial_progress
        is_purged = state == PURGED.state
        if is_purged and exit_status is None and not has_progressed and submission.status_age < self.latency_seconds:
            return None
        if state in ("PREEMPTED", "SPECIAL_EXIT", "NODE_FAIL"):  # Slurm may be about to requeue the job.
            self.cancel_jobs([submission])

        description = f"Slurm job {submission.job_id} ended as {state}"
        if is_purged:
            description = f"Slurm job {submission.job_id} ended, and Slurm no longer lists it"
        if _should_resubmit(submission, has_progressed):
            self._log_warning(f"{submission.label}: {description}. It resumes in a new job, which is not a retry.")
            submission.job_id = None
            return None
        if state == "TIMEOUT":
            limit = f"{submission.minutes} min" if submission.minutes else "the partition's default time"
            description += f" after {limit}, with no progress saved"
        return Outcome(f"{description}.", state=state)

    def _report_queue(self, submissions: list[Submission]) -> None:
        notice = self.summarize_queue(submissions).format_message() if submissions else ""
        interval = REMINDER_INTERVAL_SECONDS if notice == self._last_notice else MIN_NOTICE_INTERVAL_SECONDS
        if notice and time.monotonic() - self._last_notice_time >= interval:
            self._log_warning(notice)
            self._last_notice = notice
            self._last_notice_time = time.monotonic()


def _should_resubmit(submission: Submission, has_progressed: bool) -> bool:
    """Returns whether a job that ended without success is followed by another that does not count as a retry."""
    state = submission.status.state
    if state in ("CANCELLED", "OUT_OF_MEMORY"):
        return False
    if has_progressed:
        return submission.job_count < MAX_RESUBMISSIONS
    return state == "PREEMPTED" and submission.job_count < MAX_PREEMPTIONS_WITHOUT_PROGRESS
