"""All contact with the device: what it is, and the one function that launches kernels on it."""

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
    # Triton launches on the current GPU, which need not be the one that holds the tensors.
    # The interpreter computes with NumPy, which would warn of each log(0) for an empty class.
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(device):
        kernel[(programs,)](**arguments, **COMPILER_OPTIONS)


def dot_precision(device: torch.device, dtype: torch.dtype) -> str:
    """How `tl.dot` treats float32. Its own default, TF32, is used only where the user has allowed it to PyTorch."""
    if describe(device).capability < 80:
        return "ieee"
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def cdiv(count: int, step: int) -> int:
    return -(-count // step)


def next_power_of_2(count: int) -> int:
    """Triton's own helper costs microseconds a call."""
    return 1 << max(count - 1, 0).bit_length()
