"""The pool of forked workers. Each test starts a new process, as a job does, because this one has used Polars."""

import subprocess
import sys

import psutil

PREAMBLE = """
import os, sys, time
import polars as pl
from synthtrial.core.errors import UserError
from synthtrial.core.processes import fork_workers

def sum_up_to(number):
    if number < 0:
        raise UserError("negative number")
    return pl.select(pl.int_range(number + 1).sum()).item(), os.getpid()

with fork_workers(2) as workers:
    pl.DataFrame({"a": [2, 1]}).sort("a")
"""


def build_command(*lines):
    return [sys.executable, "-c", PREAMBLE + "".join(f"    {line}\n" for line in lines)]


def test_results_arrive_in_order_from_other_processes_and_errors_keep_their_type():
    command = build_command(
        "totals, pids = zip(*workers.map(sum_up_to, range(100), 'adding'))",
        "print(list(totals), os.getpid() in pids)",
        "list(workers.map(sum_up_to, [1, -1], 'adding'))",
    )
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert process.stdout == f"{[number * (number + 1) // 2 for number in range(100)]} False\n"
    assert process.stderr.endswith("UserError: negative number\n")


def test_workers_exit_when_their_job_is_killed():
    with psutil.Popen(build_command("print(flush=True)", "time.sleep(120)"), stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        assert len(job.children()) == 2
        job.kill()
        assert job.communicate(timeout=60)[0] == b""  # The pipe closes only when the workers have exited too.
