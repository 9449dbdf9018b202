"""Queries the state of jobs, and classifies Slurm's states, pending reasons and errors."""

import re
from typing import NamedTuple

from synthtrial.slurm.commands import run_command

TERMINAL_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "REVOKED",
    "SPECIAL_EXIT",
    "TIMEOUT",
}
# A job that is pending for one of these reasons never starts.
PERMANENT_PENDING_REASON = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed|MaxMemPerLimit|"
    r"DependencyNeverSatisfied|PerJob|Max\w+PerNode|QOSMin|launch.failed"
)
# The time limit of an account or a QOS, which users often have no permission to query.
WALL_TIME_LIMIT = re.compile("MaxWallDurationPerJob")
# `sbatch` has met a limit on the number of queued jobs, or `slurmctld` does not respond.
TRANSIENT_SUBMIT_ERROR = re.compile(
    r"(?i)Submit\w*Job|temporarily|try again|unable to contact|timed out|connection refused|zero bytes"
)


class JobStatus(NamedTuple):
    """The state of a job and its reason, as `squeue` prints them."""

    state: str
    reason: str


def query_jobs(job_name: str, *options: str) -> dict[str, JobStatus]:
    """Returns the status of the user's jobs named `job_name`, by job ID. `options` are passed to `squeue`.

    Slurm purges a job from this list `MinJobAge` seconds after it ends.
    """
    filters = ["--all", "--states=all", "--me", f"--name={job_name}"]
    output = run_command("squeue", *options, *filters, "--noheader", "--format=%i|%T|%r")
    rows = (line.strip().split("|", 2) for line in output.splitlines())
    return {row[0]: JobStatus(*row[1:]) for row in rows if len(row) == 3}
