"""Process-wide settings for speed. They suit a command, but a library may not impose them on its caller."""

import ctypes
import gc
import platform

# Parameters of `mallopt`, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def tune_process() -> None:
    """Import the library, and set the garbage collector, cuDNN and malloc for speed."""
    # Importing makes a million objects that never die. Going over them costs half a second, then and at the exit.
    gc.disable()
    import torch

    import fsl_fast  # noqa: F401

    gc.freeze()
    gc.enable()
    torch.backends.cudnn.benchmark = True  # shapes are static, so the search is paid once
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each large activation goes back to the system when freed, and is faulted in again the next step.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
