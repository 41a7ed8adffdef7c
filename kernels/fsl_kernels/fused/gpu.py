"""All contact with the device: what it is, and how a kernel is launched on it."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

# Triton decides when it is imported, whatever the environment says afterwards.
INTERPRETED = not isinstance(tl.sum, triton.runtime.JITFunction)

# Without a register limit, ptxas spills a few to reach an occupancy of its own choosing. Fused multiply-add is asked
# for by name because Triton is changing its default.
COMPILER_OPTIONS = {"maxnreg": 255, "enable_fp_fusion": True}
STREAM = object()  # stands for the current stream among a launcher's arguments


class Properties(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int


@cache
def describe(device: torch.device) -> Properties:
    if device.type != "cuda":
        return Properties(capability=90, multiprocessors=2)  # the interpreter is quickest with few, large tiles
    properties = torch.cuda.get_device_properties(device)
    return Properties(10 * properties.major + properties.minor, properties.multi_processor_count)


def launch(kernel: Any, programs: int, device: torch.device, **arguments: Any) -> None:
    """Launch a kernel in Triton's ordinary way, on tensors. The interpreter knows no other."""
    # The interpreter computes with NumPy, which would warn of each log(0) for an empty class.
    with np.errstate(all="ignore"):
        kernel[(programs,)](**arguments, **COMPILER_OPTIONS)


def compile_launcher(kernel: Any, programs: int, **arguments: Any) -> tuple[Callable[..., None], list[Any]]:
    """Build a kernel for the current GPU, and return its launcher and what that takes before the kernel's parameters.

    This is the call that `CompiledKernel[grid](...)` ends in, less the hooks of Triton's profiler.
    """
    compiled = kernel.warmup(**arguments, **COMPILER_OPTIONS, grid=(programs,))
    compiled._init_handles()  # `run` would load it too, but raise OutOfResources only the first time
    return compiled.run, [programs, 1, 1, STREAM, compiled.function, compiled.packed_metadata, None, None, None]


def allows_tf32() -> bool:
    """Return whether PyTorch's matrix products may use TF32. The public attribute takes six times as long to read."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def cdiv(count: int, step: int) -> int:
    return -(-count // step)


def next_power_of_2(count: int) -> int:
    """Return the least power of two that is at least `count`. Triton's own helper costs microseconds a call."""
    return 1 << max(count - 1, 0).bit_length()
