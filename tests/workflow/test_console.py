"""The terminal output of `synthtrial run`, which the logger plug-in produces."""

import os
import pty
import shutil
import subprocess
from contextlib import suppress

import pytest
from builders import BIN, ROOT, run_command, write_tiny_study
from cluster import copy_workflow

CONSTANT_DETECTORS = {"net": {"type": "constant", "box": [0.5, 0.5, 0.3, 0.3]}}
ERASE_LINE = "\x1b[2K"
LOG_PATH = "results/trial/logs/snakemake.log"
FAILING_RULE = """

def fail_after_checkpoint(wildcards):
    checkpoints.plan.get()
    raise ValueError("injected error")


rule injected:
    input:
        fail_after_checkpoint,
"""


def run_on_terminal(directory):
    """Runs the study with a pseudo-terminal as its output. Returns the exit status and the output."""
    master_descriptor, slave_descriptor = pty.openpty()
    arguments = [BIN / "synthtrial", "run", "study.yaml"]
    environment = os.environ | {"TERM": "xterm"}
    output = b""
    with subprocess.Popen(
        arguments, cwd=directory, env=environment, stdout=slave_descriptor, stderr=slave_descriptor
    ) as process:
        os.close(slave_descriptor)
        # Reading raises `OSError` once the terminal is closed.
        with os.fdopen(master_descriptor, "rb", buffering=0) as terminal, suppress(OSError):
            while chunk := terminal.read(4096):
                output += chunk
    return process.returncode, output.decode()


def run_with_console(directory, *arguments, **options):
    return run_command("synthtrial", "run", "study.yaml", *arguments, cwd=directory, **options)


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    """The directory of a study that has run on a terminal, and its output."""
    directory = tmp_path_factory.mktemp("console")
    write_tiny_study(directory, detectors=CONSTANT_DETECTORS)
    exit_status, output = run_on_terminal(directory)
    assert exit_status == 0, output
    return directory, output


@pytest.fixture
def edit_workflow(tmp_path):
    """A function that appends text to a file of a copy of the workflow, and returns the environment to run it in."""
    shutil.copytree(ROOT / "src", copy_workflow(tmp_path) / "src")
    write_tiny_study(tmp_path, detectors=CONSTANT_DETECTORS)

    def append_text(name, text):
        with (tmp_path / name).open("a") as stream:
            stream.write(text)
        return {"PYTHONPATH": str(tmp_path / "src")}

    return append_text


def test_on_a_terminal_the_summary_replaces_a_live_progress_line(finished_study):
    directory, output = finished_study
    live_output, _, final_output = output.replace("\r\n", "\n").rpartition(ERASE_LINE)
    assert "0 of 3" in live_output
    assert "rule " not in live_output
    assert "profile" not in live_output
    assert (directory / "results/trial/tables/summary.txt").read_text() in final_output
    assert final_output.rstrip().endswith("results/trial/report.html")


def test_the_log_has_the_output_of_snakemake_and_of_the_jobs(finished_study):
    log_text = (finished_study[0] / LOG_PATH).read_text()
    assert str(ROOT / "profiles" / "local") in log_text
    assert "localrule draw_report:" in log_text
    assert "[plan] " in log_text


def test_a_run_with_nothing_to_do_prints_one_line_and_the_summary(finished_study):
    directory, _ = finished_study
    first_line, _, remainder = run_with_console(directory).partition("\n")
    assert first_line.startswith("Nothing to be done")
    assert remainder.startswith("\n" + (directory / "results/trial/tables/summary.txt").read_text())
    assert remainder.rstrip().endswith("results/trial/report.html")


def test_a_dry_run_prints_the_jobs(finished_study):
    assert "rule score_runs:" in run_with_console(finished_study[0], "-n", "--forceall")


@pytest.mark.parametrize(("argument", "exit_status"), [("--no-such-option", 2), ("no_such_target", 1)])
def test_an_invalid_argument_is_named(finished_study, argument, exit_status):
    output = run_with_console(finished_study[0], argument, status=exit_status)
    assert argument in output
    assert "Nothing to be done" not in output


def test_an_exception_after_the_checkpoint_is_shown(tmp_path, edit_workflow):
    environment = edit_workflow("Snakefile", FAILING_RULE)
    output = run_with_console(tmp_path, "injected", status=1, env=environment)
    assert "injected error" in output
    assert output.rstrip().endswith(LOG_PATH)


def test_a_job_that_dies_without_an_error_file_is_explained_by_the_log(tmp_path, edit_workflow):
    crash = "import os\nos.write(2, b'injected crash\\n')\nos._exit(3)\n"
    environment = edit_workflow("scripts/build_dataset.py", crash)
    output = run_with_console(tmp_path, "read_first", status=1, env=environment)
    assert "Error in rule read_first" in output
    assert output.rstrip().endswith(LOG_PATH)
    assert "injected crash" in (tmp_path / LOG_PATH).read_text()
