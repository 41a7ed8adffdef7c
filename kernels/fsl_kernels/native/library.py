"""Finds or builds the compiled library for this processor, and loads it.

It is plain C behind ctypes and links against nothing of PyTorch's or Python's, so one build serves all their versions.
"""

import ctypes
import os
import warnings
from collections.abc import Callable
from ctypes import c_int, c_int64, c_void_p
from functools import cache

import torch

from fsl_kernels.cache import cache_dir
from fsl_kernels.native import build

_loaded: list[ctypes.CDLL] = []
_is_forked = False


def instruction_sets() -> list[str]:
    """Return those that this processor has, fastest first. As for PyTorch, ATEN_CPU_CAPABILITY limits them."""
    names, best = list(build.INSTRUCTION_SETS), torch.backends.cpu.get_cpu_capability().lower()
    return names[names.index(best) :] if best in names else ["portable"]


@cache
def current() -> ctypes.CDLL:
    return load(instruction_sets()[0])


@cache
def failure() -> str | None:
    """Return why there is no library, or None if there is one."""
    try:
        current()
    except build.NoCompilerError as error:
        return str(error)
    except (build.BuildError, OSError) as error:
        warnings.warn(f"The native backend is not available, and blocked is as exact but slower: {error}", stacklevel=2)
        return str(error)
    return None


@cache
def load(instruction_set: str) -> ctypes.CDLL:
    """Load the installed library. If the source has changed since, or there was no compiler then, build one first."""
    name, folder = build.file_name(instruction_set), cache_dir() / "native"
    found = [path for path in (build.INSTALLED / name, folder / name) if path.exists()]
    library = ctypes.CDLL(str(found[0] if found else build.compile_library(instruction_set, folder)))
    if library.fsl_self_check() != 0:
        raise build.BuildError(
            f"{library._name} gives wrong results. Delete it, set CXX to another compiler, and retry"
        )
    library.fsl_meter_memory.argtypes, library.fsl_meter_memory.restype = [c_int], c_int64
    library.fsl_use_openmp.argtypes, library.fsl_use_openmp.restype = [c_void_p], None
    library.fsl_use_openmp(None if _is_forked else getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None))
    _loaded.append(library)
    return library


def scratch_bytes(call: Callable[[], object]) -> int:
    """Return the most that the library itself holds during a call. PyTorch's profiler cannot see that memory."""
    for library in _loaded:
        library.fsl_meter_memory(True)
    try:
        call()
    finally:
        peaks = [library.fsl_meter_memory(False) for library in _loaded]
    return sum(peaks)


def _leave_openmp() -> None:
    """Stop using OpenMP in a forked child, which has the parent's pool without its threads, and would hang."""
    global _is_forked
    _is_forked = True
    for library in _loaded:
        library.fsl_use_openmp(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_openmp)
