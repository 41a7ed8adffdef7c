"""How much memory there is, and how much a call takes."""

import ctypes
import os
import platform
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import torch

from fsl_kernels.native import library

ASSUMED_FREE = 2**31  # bytes, where the system does not say
# The files with a container's limit and its use, in each version of cgroups.
CONTAINER_FILES = [("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes")]


def peak_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """Return the most that PyTorch and the native backend hold during a call, beyond what they held before.

    The call's results count too.
    """
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    # The process's resident size would not do: it misses whatever malloc serves from memory that it has kept.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        scratch = library.scratch_bytes(call)
    if profile.kineto_results is None:
        return None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(accumulate(changes, initial=0)) + scratch


def fits(needed: int, device: torch.device) -> bool:
    if device.type == "cpu" and needed > free_bytes(device) and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # what malloc keeps from earlier cases looks taken; only now is it given back
    return needed <= free_bytes(device)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = _system_free_bytes()
    for names in CONTAINER_FILES:
        with suppress(OSError, ValueError):  # not in a container, or in one with no limit
            limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in names)
            free = min(free, limit - used)
    return free


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"


def _system_free_bytes() -> int:
    with suppress(OSError):
        match = re.search(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text())
        if match:
            return int(match[1]) * 1024
    with suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    return ASSUMED_FREE
