"""Configures glibc's allocator to reduce the time spent on page faults."""

import ctypes
import os
import platform

# These parameters of `mallopt` are defined in malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def configure_malloc() -> None:
    """Makes this process retain freed memory.

    By default each large array is returned to the kernel, and the page faults of the next take up to 20% of the time.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)


def get_huge_page_environment() -> dict[str, str]:
    """Returns the variables that give a new process 2 MB pages. The user's own `GLIBC_TUNABLES` take precedence."""
    return {"GLIBC_TUNABLES": ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")]))}
