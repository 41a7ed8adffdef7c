"""A transformer is mostly linear layers, so those decide its speed.

On AMD processors with AVX-512, oneDNN runs them twice as fast as MKL does. Fewer bits are faster still.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, wrap_torch_function

from fsl_kernels.blocked import products
from fsl_kernels.native.int8 import Int8Linear

_precision: ContextVar["Precision | None"] = ContextVar("precision", default=None)


@wrap_torch_function(lambda rows, weight, bias: (rows,))
def linear_gelu(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """One function, so that int8 can do both in one pass."""
    return functional.gelu(functional.linear(rows, weight, bias))


class Precision:
    """In which a library's model computes, `with precision.applied():`. It keeps the weights that it has converted."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._converted: dict[Tensor, tuple[int, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Precision, (self.name,)

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = _precision.set(None if self.name == "float32" else self)
        try:
            yield
        finally:
            _precision.reset(token)

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None, *, gelu: bool) -> Tensor | None:
        """None for a layer that stays as it is."""
        if not isinstance(weight, torch.nn.Parameter):  # it is computed anew for each call
            return None
        version = 0 if weight.is_inference() else weight._version
        if self._converted.get(weight, (None,))[0] != version:
            self._converted[weight] = version, self._convert(weight, bias)
        if isinstance(layer := self._converted[weight][1], Int8Linear):
            return layer(rows, gelu=gelu)
        return layer and _then_gelu(functional.linear(rows, *layer), gelu)

    def _convert(self, weight: Tensor, bias: Tensor | None) -> Any:
        if self.name == "bfloat16":
            return weight.bfloat16(), bias
        return Int8Linear(weight, bias) if Int8Linear.suits(weight) else None


@contextmanager
def faster_linear_layers(images: Tensor) -> Iterator[None]:
    """For inference only: these operators have no gradient, and autocast takes oneDNN anyway."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled(images.device.type):
        yield
        return
    precision = _precision.get()
    mode = _LinearLayers(precision) if precision or (products.PREFERS_ONEDNN and images.is_cpu) else nullcontext()
    is_bfloat16 = precision is not None and precision.name == "bfloat16"
    autocast: AbstractContextManager = torch.autocast(images.device.type, torch.bfloat16, is_bfloat16)
    with autocast, mode:
        yield


class _LinearLayers(TorchFunctionMode):
    def __init__(self, precision: Precision | None) -> None:
        super().__init__()
        self.precision = precision

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if (function is functional.linear or function is linear_gelu) and len(args) == 3:
            linear = self.precision.linear if self.precision else _through_onednn
            if (result := linear(*args, gelu=function is linear_gelu)) is not None:
                return result
        return function(*args, **(kwargs or {}))


def _through_onednn(rows: Tensor, weight: Tensor, bias: Tensor | None, *, gelu: bool) -> Tensor | None:
    is_matrix = weight.ndim == 2 and weight.is_contiguous() and weight.dtype == rows.dtype
    if is_matrix and rows.ndim > 1 and products.suits_onednn(rows, rows.dtype, rows.numel() * len(weight)):
        return _then_gelu(torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], ""), gelu)
    return None


def _then_gelu(rows: Tensor, gelu: bool) -> Tensor:
    return functional.gelu(rows) if gelu else rows
