"""A transformer is mostly linear layers, and on AMD processors oneDNN runs those twice as fast as MKL does."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fsl_kernels.blocked import products


def faster_linear_layers(images: Tensor) -> AbstractContextManager:
    """For inference in float32 only: the operator has no gradient, and autocast takes oneDNN anyway."""
    is_plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
    return _OneDnnLinear() if is_plain and products.PREFERS_ONEDNN and images.is_cpu else nullcontext()


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is functional.linear and len(args) == 3:
            rows, weight, bias = args
            is_matrix = weight.ndim == 2 and weight.is_contiguous() and weight.dtype == rows.dtype
            if is_matrix and rows.ndim > 1 and products.suits_onednn(rows, rows.dtype, rows.numel() * len(weight)):
                return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
        return function(*args, **(kwargs or {}))
