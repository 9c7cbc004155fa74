"""Keeps freed memory in the process, for the next layer's activations."""

import ctypes
import platform

_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3  # from malloc.h


def keep_freed_memory() -> None:
    """Otherwise glibc returns memory between layers, and page faults take a tenth of a network's time on a CPU.

    The setting holds for the whole process, which then keeps up to 128 MB. So only the package's own processes call
    this, and never a library function.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TOP_PAD, 128 << 20)
