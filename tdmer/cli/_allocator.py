"""Tuning of the C allocator, which only the owner of a process should do."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Stop glibc from returning a step's activations to the system, to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
