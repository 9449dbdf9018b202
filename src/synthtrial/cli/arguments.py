"""The subcommands and their options.

A subcommand names its handler by import path, so that `--help` and `status` import none of the heavy libraries.
"""

import argparse
from pathlib import Path
from typing import TypeAlias

from synthtrial import __version__

ACCEPT_CHOICES = ("no_labels", "transparent", "lookalikes", "outside_paths")
Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser of the `synthtrial` command."""
    parser = argparse.ArgumentParser(
        prog="synthtrial",
        description="Audit object detection datasets, and test whether synthetic data improves mAP on real images.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_run_command(commands)
    _add_init_command(commands)
    _add_audit_command(commands)
    _add_export_command(commands)
    _add_status_command(commands)
    _add_doctor_command(commands)
    _add_prune_command(commands)
    _add_report_command(commands)
    return parser


def _add_run_command(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "run",
        help="run a study",
        usage="synthtrial run STUDY.yaml [--results DIR] [targets] [Snakemake options]",
        description="Runs on this machine's CPU cores or GPUs, unless --profile is given. -n is a dry run.",
        epilog="Targets: datasets, audit, plan, metrics, edge, figures, partial.",
        allow_abbrev=False,
    )
    parser.add_argument("study", type=Path, help="the study file")
    parser.add_argument(
        "--results", type=Path, metavar="DIR", help="the results directory (default: results/<the study's name>)"
    )
    parser.add_argument("--profile", help="slurm, local, or the directory of a Snakemake profile")
    parser.add_argument(
        "--verbose", action="store_true", help="show Snakemake's output, which otherwise goes to logs/snakemake.log"
    )
    parser.set_defaults(handler="synthtrial.cli.run:run_command", snakemake_arguments=[])


def _add_init_command(commands: Subparsers) -> None:
    parser = commands.add_parser("init", help="read a synthetic and a real dataset, and write a study file for them")
    parser.add_argument(
        "study", type=Path, nargs="?", default=Path("study.yaml"), help="the file to write (default: study.yaml)"
    )
    parser.add_argument(
        "--synthetic", type=Path, nargs="+", metavar="PATH", help="the synthetic images and their annotations"
    )
    parser.add_argument(
        "--real",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="the real images and their annotations. Without --synthetic and --real, a template is written",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="DATASET.KEY=VALUE",
        help="a key of `read` for one dataset, as in real.format=coco",
    )
    parser.add_argument("--gpu", action="store_true", help="size the study for a GPU, even if this machine has none")
    parser.add_argument("--slurm", action="store_true", help="write slurm/config.yaml, a profile for your cluster")
    parser.set_defaults(handler="synthtrial.cli.init.command:run_command")


def _add_audit_command(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "audit",
        help="check a dataset for annotation errors, duplicates and data leakage, without training",
        epilog="Exit status: 0 for no errors, 1 for errors found, 2 for unusable input.",
    )
    parser.add_argument("path", type=Path, help="a dataset's directory or annotation file")
    parser.add_argument(
        "--against",
        type=Path,
        metavar="PATH",
        help="real test images, to check for data leakage and to measure the sim-to-real domain gap",
    )
    parser.add_argument(
        "--imgsz", type=int, default=640, metavar="N", help="the detector's input size for --against (default: 640)"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", required=True, help="the output directory for the tables and the report"
    )
    parser.add_argument(
        "--group",
        metavar="PATTERN",
        help="a regular expression that captures an image's independent group in its file name, as in '^(.*)_mp4'",
    )
    parser.add_argument("--manifest", type=Path, metavar="FILE", help="the expected SHA-256 hashes of the images")
    parser.add_argument(
        "--accept", action="append", choices=ACCEPT_CHOICES, help="a finding that is intended, as `accept` in a study"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="any other key of `read`, as in format=coco. For the dataset of --against, write against.format=coco",
    )
    parser.add_argument("--names", metavar="A,B,...", help="the names of the class ids 0, 1 and so on")
    parser.add_argument(
        "--allow", action="append", default=[], metavar="KIND", help="a kind of data leakage that is allowed"
    )
    parser.set_defaults(handler="synthtrial.cli.audit:run_command")


def _add_export_command(commands: Subparsers) -> None:
    parser = commands.add_parser("export", help="write a built dataset in YOLO or COCO format, for any trainer")
    parser.add_argument("directory", type=Path, metavar="RESULTS", help="a results directory")
    parser.add_argument(
        "dataset", metavar="DATASET", help="its name in the study, one split as in photos.train, or `repaired`"
    )
    parser.add_argument(
        "--format", choices=("yolo", "coco"), required=True, type=str.lower, help="the annotation format"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="a new or empty output directory")
    parser.add_argument("--fold", type=int, metavar="N", help="the cross-validation fold or repeat, counted from 1")
    parser.set_defaults(handler="synthtrial.cli.export:run_command")


def _add_status_command(commands: Subparsers) -> None:
    parser = commands.add_parser("status", help="list the runs that are done, running, failed and waiting")
    parser.add_argument(
        "path", type=Path, metavar="RESULTS", help="a results directory, or a study file whose results are in results/"
    )
    parser.set_defaults(handler="synthtrial.cli.status:run_command")


def _add_doctor_command(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check this machine, or the cluster, before a study",
        epilog="Exit status: 0 if all checks pass, 1 if one fails.",
    )
    parser.add_argument(
        "study", type=Path, nargs="?", help="also check this study's data and weights (default: study.yaml, if any)"
    )
    parser.add_argument("--profile", help="slurm, or the directory of a Slurm profile: check it, and run one small job")
    parser.add_argument("--cpu", action="store_true", help="request no GPU from the cluster")
    parser.add_argument(
        "--wait", type=float, default=120, metavar="SECONDS", help="the timeout for that job to start (default: 120)"
    )
    parser.add_argument("--as-job", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--gpu", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(handler="synthtrial.cli.doctor.command:run_command")


def _add_prune_command(commands: Subparsers) -> None:
    parser = commands.add_parser("prune", help="list the stored runs that a study no longer uses, or delete them")
    parser.add_argument("directory", type=Path, metavar="RESULTS", help="a results directory")
    parser.add_argument("--yes", action="store_true", help="delete them, and the cache")
    parser.set_defaults(handler="synthtrial.cli.prune:run_command")


def _add_report_command(commands: Subparsers) -> None:
    parser = commands.add_parser("report", help="regenerate the tables, figures and report from the Parquet files")
    parser.add_argument("directory", type=Path, metavar="RESULTS", help="a results directory")
    parser.set_defaults(handler="synthtrial.cli.report:run_command")
