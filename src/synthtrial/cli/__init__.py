"""The `synthtrial` command. `arguments.py` declares the subcommands, and each has a module with `run_command`."""

import logging
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from synthtrial.cli.arguments import build_parser
from synthtrial.core.errors import UserError, describe_error
from synthtrial.core.memory import configure_malloc
from synthtrial.core.progress import log


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the subcommand in `arguments`, by default those of the process, and returns its exit status."""
    parser = build_parser()
    options, unknown_arguments = parser.parse_known_args(arguments)
    if "snakemake_arguments" in options:
        options.snakemake_arguments = unknown_arguments
    elif unknown_arguments:
        parser.error(f"unrecognized arguments: {' '.join(unknown_arguments)}")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    configure_malloc()
    try:
        run_command = resolve_name(options.handler)
        return run_command(options)
    except (UserError, OSError, ImportError) as error:
        print(describe_error(error), file=sys.stderr)
        return 2
