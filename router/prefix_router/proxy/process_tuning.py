"""Process-wide settings that a proxy needs: the file limit, malloc's thresholds and the garbage collector."""

import ctypes
import gc
import platform
import resource
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    _raise_open_file_limit()
    configure_malloc(mmap_threshold=4 << 20, trim_threshold=32 << 20)
    # Requests leave no cycles behind, and each collection would walk every open stream.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def _raise_open_file_limit() -> None:
    """A stream takes two file descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (hard, 10_240):  # macOS refuses an unlimited one.
        with suppress(ValueError, OSError):
            if limit == resource.RLIM_INFINITY or limit > soft:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return


def configure_malloc(mmap_threshold: int, trim_threshold: int) -> None:
    """glibc returns large blocks to the kernel at once, so each large body would fault in new pages."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, mmap_threshold)
        mallopt(_M_TRIM_THRESHOLD, trim_threshold)
