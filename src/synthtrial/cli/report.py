"""The `report` command, which regenerates the report from the stored tables."""

import argparse

from synthtrial.core.results import Results
from synthtrial.report import regenerate_report
from synthtrial.workflow import count_usable_cores
from synthtrial.workflow.provenance import describe_stale_results

MAX_THREADS = 4


def run_command(options: argparse.Namespace) -> int:
    """Regenerates the report of the results in `options.directory`, and returns the exit status."""
    results = Results(options.directory)
    thread_count = min(count_usable_cores(), MAX_THREADS)
    report_path, notices = regenerate_report(results, thread_count, describe_stale_results(results))
    for notice in notices:
        print(f"OUT OF DATE. {notice}")
    print(f"Report: {report_path.absolute()}")
    return 0
