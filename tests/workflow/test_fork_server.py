"""Forked jobs behave like new processes, and the workflow also runs without the fork server."""

import os
import signal
from contextlib import nullcontext
from importlib.util import find_spec

import psutil
import pytest
from builders import run_command, run_study, write_tiny_study

from synthtrial.workflow.fork_server import COMMON_MODULES, NETWORK_MODULES, TABLE_MODULES, ForkServer

SNAKEFILE = """
from snakemake.script import PythonScript
from synthtrial.workflow.fork_server import ForkServer
from synthtrial.workflow.internals import Invocation

{change}
server = ForkServer(["this"])
Invocation(workflow).install_fork_server(lambda rule, wildcards: server)

rule job:
    output: "is_forked.txt"
    script: "job.py"
"""
# Each of these simulates a Snakemake release whose private names differ.
RENAMED_METHOD = """
execute_script = PythonScript.execute_script
evaluate = PythonScript.evaluate
def evaluate_without_method(script, edit=False):
    script.execute_script = execute_script.__get__(script)
    evaluate(script, edit)
PythonScript.evaluate = evaluate_without_method
del PythonScript.execute_script, PythonScript.__base__.execute_script
"""
CHANGED_SIGNATURE = """
execute_script = PythonScript.execute_script
PythonScript.execute_script = lambda self, path, **options: execute_script(self, path, **options)
"""
REMOVED_ATTRIBUTE = """
write_script = PythonScript.write_script
def write_script_and_remove_attribute(script, *arguments):
    write_script(script, *arguments)
    del script.rulename
PythonScript.write_script = write_script_and_remove_attribute
"""


@pytest.fixture(scope="module")
def server():
    return ForkServer([*NETWORK_MODULES, "synthtrial.detectors.yolo.network", "no_such_module"])


def run_code(server, directory, code, monitor_process=nullcontext):
    (directory / "script.py").write_text(code)
    return server.run_script(str(directory / "script.py"), {"TMPDIR": str(directory)}, monitor_process)


@pytest.mark.parametrize("module", [*COMMON_MODULES, *TABLE_MODULES, *NETWORK_MODULES])
def test_a_preloaded_module_exists(module):
    """The server ignores import errors, so a renamed module would only make jobs slower."""
    assert find_spec(module)


@pytest.mark.parametrize(
    ("code", "expected_status"),
    [
        ("import sys; assert 'ultralytics' in sys.modules and __name__ == '__main__'", 0),
        ("import os, tempfile; assert os.path.dirname(__file__) == tempfile.gettempdir()", 0),
        ("import subprocess; assert subprocess.run('false').returncode == 1", 0),
        ("raise SystemExit('message')", 1),
        ("1 / 0", 1),
        ("import os; os.kill(os.getpid(), 9)", -9),
    ],
)
def test_a_job_has_the_exit_status_of_the_script(server, tmp_path, code, expected_status):
    assert run_code(server, tmp_path, code) == expected_status


def test_a_job_can_set_the_thread_count(server, tmp_path):
    code = """
import os, polars as pl, torch
os.environ["POLARS_MAX_THREADS"] = "3"
pl.Config.reload_env_vars()
torch.set_num_threads(3)
assert pl.thread_pool_size() == 3
assert not torch.cuda.is_initialized()
assert pl.int_range(10**6, eager=True).sort(descending=True)[0] == torch.ones(10**6 - 1).sum()
"""
    assert run_code(server, tmp_path, code) == 0


def test_a_killed_server_is_restarted(tmp_path):
    server = ForkServer([])
    server_pids = []

    def record_parent(job_pid):
        server_pids.append(psutil.Process(job_pid).ppid())
        return nullcontext()

    for _ in range(2):
        assert run_code(server, tmp_path, "import time; time.sleep(0.5)", record_parent) == 0
        os.kill(server_pids[-1], signal.SIGKILL)
        os.waitid(os.P_PID, server_pids[-1], os.WEXITED | os.WNOWAIT)
    assert len(set(server_pids)) == 2


@pytest.mark.parametrize(
    ("change", "variable", "is_forked"),
    [
        ("", "", True),
        ("", "0", False),
        (RENAMED_METHOD, "", False),
        (CHANGED_SIGNATURE, "", False),
        (REMOVED_ATTRIBUTE, "", False),
    ],
    ids=["default", "disabled", "renamed method", "changed signature", "removed attribute"],
)
def test_a_script_starts_as_a_new_process_if_the_server_is_disabled_or_unsupported(
    tmp_path, change, variable, is_forked
):
    (tmp_path / "Snakefile").write_text(SNAKEFILE.format(change=change))
    (tmp_path / "job.py").write_text("with open(snakemake.output[0], 'w') as f: f.write(str('this' in sys.modules))")
    run_command("snakemake", "--cores", 1, cwd=tmp_path, env={"SYNTHTRIAL_FORK_SERVER": variable})
    assert (tmp_path / "is_forked.txt").read_text() == str(is_forked)


def test_a_study_is_planned_without_the_fork_server(tmp_path):
    detectors = {"box": {"type": "constant", "box": [0.5, 0.5, 0.4, 0.4]}}
    write_tiny_study(tmp_path, datasets={"held": {"read": "held"}}, detectors=detectors, regimes={"one": {}})
    run_study(tmp_path, "plan", env={"SYNTHTRIAL_FORK_SERVER": "0"})
    assert (tmp_path / "results/trial/plan.json").exists()
