"""What this machine gives a process."""

import ctypes
import functools
import platform


def usable_cores() -> int:
    """Within the limits of a Slurm job or a container."""
    import joblib  # a tenth of a second, which a finished run need not pay

    return joblib.cpu_count()


@functools.cache
def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, so each CPU step would fault its activations in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for setting in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(setting, 2**31 - 1)
