"""The code behind the Snakefile, its rules and its scripts."""

import os
import sys
from pathlib import Path


def count_usable_cores() -> int:
    """Returns the number of CPU cores that this process may run on."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def get_workflow_directory() -> Path:
    """Returns the directory of the Snakefile, which is inside an installed package or is the root of a checkout."""
    package_directory = Path(__file__).resolve().parents[1]
    bundled_directory = package_directory / "bundled_workflow"
    if (bundled_directory / "Snakefile").exists():
        return bundled_directory
    return package_directory.parents[1]
