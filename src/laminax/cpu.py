"""A process-wide allocator setting that speeds up XLA on a CPU."""

import ctypes
import platform

__all__ = ["tune_cpu"]

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def tune_cpu() -> bool:
    """Makes glibc keep freed memory, which XLA would otherwise map and fault in again at every step.

    Call it before JAX's first computation. The process then stays at its peak memory. Returns whether
    the setting took: other C libraries do not have it.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return all([mallopt(_M_MMAP_MAX, 0), mallopt(_M_TRIM_THRESHOLD, -1), mallopt(_M_ARENA_MAX, 1)])
