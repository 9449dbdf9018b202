"""Determines how much of a node's temporary directory a run may use for copies of images."""

import shutil
import tempfile
from pathlib import Path

import psutil

# These limits apply to one run, because other runs may share the node.
MAX_TEMPORARY_BYTES = 20_000_000_000
MAX_FREE_SPACE_FRACTION = 0.25
MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")


def is_memory_backed(directory: Path) -> bool:
    """Returns whether `directory` is in memory, so that its files count against the job's memory limit."""
    resolved_directory = directory.resolve()
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if resolved_directory.is_relative_to(mount.mountpoint)
    ]
    # The sort is stable, so the last of several mounts at one point is selected, which hides the others.
    mounts.sort(key=lambda mount: len(mount.mountpoint))
    return bool(mounts) and mounts[-1].fstype in MEMORY_FILE_SYSTEMS


def get_temporary_capacity() -> int:
    """Returns the number of bytes that one run may write to the temporary directory."""
    directory = Path(tempfile.gettempdir())
    if is_memory_backed(directory):
        return 0
    return min(int(shutil.disk_usage(directory).free * MAX_FREE_SPACE_FRACTION), MAX_TEMPORARY_BYTES)
