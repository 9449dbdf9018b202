"""The standard error of local jobs, which goes to the run's log while the console shows the progress."""

import os
import sys
from contextlib import suppress
from pathlib import Path

STDERR_VARIABLE = "SYNTHTRIAL_JOB_STDERR"


def set_job_stderr(path: Path | None) -> None:
    """Makes the jobs that this process starts append their standard error to `path`, or with None inherit it."""
    if path is None:
        os.environ.pop(STDERR_VARIABLE, None)
    else:
        os.environ[STDERR_VARIABLE] = str(path.absolute())


def redirect_stderr() -> None:
    """Sends the standard error of this job, and of its child processes, to the path that the controller has set."""
    path = os.environ.pop(STDERR_VARIABLE, None)
    if path:
        with suppress(OSError), Path(path).open("ab") as stream:
            sys.stderr.flush()
            os.dup2(stream.fileno(), sys.stderr.fileno())
