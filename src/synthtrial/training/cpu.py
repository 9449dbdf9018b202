"""Identifies the machine's CPU, without importing PyTorch."""

import platform
import re
from pathlib import Path

CPU_INFO_PATH = Path("/proc/cpuinfo")


def get_processor_name() -> str:
    """Returns the model name of the CPU, or its architecture if the name is unknown."""
    match = re.search(r"model name\s*: (.*)", CPU_INFO_PATH.read_text()) if CPU_INFO_PATH.exists() else None
    return match[1] if match else platform.machine()
