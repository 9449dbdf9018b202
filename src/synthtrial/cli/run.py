"""The `run` command, which starts Snakemake."""

import argparse
import logging
import os
import sys
from contextlib import nullcontext
from pathlib import Path

from synthtrial.core.progress import log
from synthtrial.workflow import get_workflow_directory
from synthtrial.workflow.console import RunConsole, buffer_startup_output, format_final_summary
from synthtrial.workflow.context import RESULTS_VARIABLE, STUDY_VARIABLE, resolve_results
from synthtrial.workflow.study_loading import open_study

BUNDLED_PROFILES = ("slurm", "local")


def run_command(options: argparse.Namespace) -> int:
    """Runs the study `options.study`, and returns Snakemake's exit status."""
    results = resolve_results(open_study(options.study).design, options.results)
    os.environ[STUDY_VARIABLE] = str(options.study.absolute())
    if options.results:
        os.environ[RESULTS_VARIABLE] = str(results.directory)
    log.setLevel(logging.WARNING)

    has_own_logger = any(argument.partition("=")[0] == "--logger" for argument in options.snakemake_arguments)
    use_console = not options.verbose and not has_own_logger
    arguments = [*_build_arguments(options.profile, use_console), *options.snakemake_arguments]
    exit_status = _run_snakemake(arguments, use_console)

    console = RunConsole.active
    had_nothing_to_do = exit_status == 0 and console is not None and console.log_path is None
    if had_nothing_to_do and not options.snakemake_arguments:
        print(format_final_summary(results), flush=True)
    return exit_status


def resolve_profile(name: str) -> str:
    """Returns the bundled profile `name`, unless the working directory has a directory of that name, or else `name`."""
    if name in BUNDLED_PROFILES and not Path(name).is_dir():
        return str(get_workflow_directory() / "profiles" / name)
    return name


def _build_arguments(profile: str | None, use_console: bool) -> list[str]:
    workflow_directory = get_workflow_directory()
    # --logger takes any number of values, so another option must follow it.
    arguments = ["--logger", "synthtrial"] if use_console else []
    arguments += ["--snakefile", str(workflow_directory / "Snakefile")]
    # Without the full path, a profiles/default in the working directory would replace ours.
    arguments += ["--workflow-profile", str(workflow_directory / "profiles" / "default")]
    arguments += ["--profile", resolve_profile(profile or str(workflow_directory / "profiles" / "local"))]
    return arguments


def _run_snakemake(arguments: list[str], use_console: bool) -> int:
    """Runs Snakemake in this process, so that it receives the signals, and returns its exit status."""
    from snakemake.cli import main

    sys.argv = ["snakemake", *arguments]
    try:
        with buffer_startup_output() if use_console else nullcontext():
            main(arguments)
    except SystemExit as error:
        return int(error.code or 0)
    return 0
