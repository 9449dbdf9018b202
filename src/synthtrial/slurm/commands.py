"""Runs Slurm's command-line tools."""

import os
import subprocess

COMMAND_TIMEOUT_SECONDS = 90
# These say how to reach Slurm. The other `SLURM_` variables of a job describe its allocation.
CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class SlurmError(Exception):
    """A Slurm command failed. The message is the command's standard error."""


def run_command(*command: str, stdin: str = "") -> str:
    """Runs `command` with the input `stdin` and returns its standard output.

    Raises:
        SlurmError: If the program is missing, times out or exits with a non-zero status.
    """
    program = command[0]
    try:
        process = subprocess.run(
            command,
            input=stdin,
            env=_build_environment(),
            capture_output=True,
            text=True,
            timeout=COMMAND_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{program} timed out after {COMMAND_TIMEOUT_SECONDS} s") from None
    except FileNotFoundError:
        raise SlurmError(f"`{program}` is not on the PATH. Run this on a login node") from None
    if process.returncode:
        raise SlurmError(" ".join(process.stderr.split()) or f"{program} exited with status {process.returncode}")
    return process.stdout


def _build_environment() -> dict[str, str]:
    # Users set these to filter what `squeue` and `sinfo` list.
    excluded_prefixes = ["SQUEUE_", "SINFO_"]
    if "SLURM_JOB_ID" in os.environ:
        # The controller itself runs in a job, whose allocation the submitted jobs must not inherit.
        excluded_prefixes.append("SLURM_")
    return {
        name: value
        for name, value in os.environ.items()
        if name in CLIENT_VARIABLES or not name.startswith(tuple(excluded_prefixes))
    }
