"""The entry point of `init`. It imports the heavy libraries only to read datasets."""

import argparse
import shlex
from pathlib import Path

from synthtrial.core.errors import UserError
from synthtrial.core.files import write_text
from synthtrial.workflow import get_workflow_directory

SLURM_PROFILE_PATH = Path("slurm/config.yaml")


def run_command(options: argparse.Namespace) -> int:
    """Writes the study file or the Slurm profile that `options` describe, and returns the exit status."""
    path = SLURM_PROFILE_PATH if options.slurm else options.study
    if path.exists():
        raise UserError(f"{path} exists already, and is not overwritten.")
    if options.synthetic or options.real:
        _write_study(options)
    elif options.slurm:
        _write_slurm_profile()
    else:
        write_text(options.study, _read_template("config/template.yaml"))
        print(f"Wrote {options.study}. Edit it, then: synthtrial run {shlex.quote(str(options.study))}")
    return 0


def _write_study(options: argparse.Namespace) -> None:
    if not (options.synthetic and options.real) or options.slurm:
        raise UserError("Give both --synthetic and --real, and --slurm in a command of its own.")
    from synthtrial.cli.init.study import initialize_study

    paths = {"synthetic": options.synthetic, "real": options.real}
    for line in initialize_study(options.study, paths, options.set, options.gpu):
        print(line, flush=True)
    print(f"Next: synthtrial run {shlex.quote(str(options.study))}")


def _write_slurm_profile() -> None:
    from synthtrial.slurm.profile import fill_profile

    text, summary = fill_profile(_read_template("profiles/slurm/config.yaml"))
    write_text(SLURM_PROFILE_PATH, text)
    print(f"Wrote {SLURM_PROFILE_PATH}. {summary} Check it with: synthtrial doctor --profile slurm")


def _read_template(name: str) -> str:
    return (get_workflow_directory() / name).read_text(encoding="utf-8")
