"""`synthtrial doctor` finds what would stop a study on this machine or on the cluster, before any job is queued."""

from collections.abc import Callable, Iterable

from synthtrial.core.errors import describe_error

Check = tuple[str, Callable[[], str]]  # A name, and a function that returns a summary or raises an error.


def run_checks(checks: Iterable[Check]) -> bool:
    """Runs `checks`, prints a line for each, and returns whether all passed."""
    has_passed = True
    for name, check in checks:
        try:
            summary = check()
        except Exception as error:  # A broken installation can raise any exception.
            has_passed = False
            print(f"FAIL {name}: {describe_error(error)}", flush=True)
        else:
            print(f"ok   {name}: {summary}", flush=True)
    return has_passed
