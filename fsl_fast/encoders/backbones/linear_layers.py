"""Faster linear layers. A transformer is mostly made of those, so they decide its speed.

On AMD processors with AVX-512, oneDNN runs them twice as fast as MKL does. Fewer bits are faster still.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, wrap_torch_function

from fsl_kernels.blocked import products
from fsl_kernels.native.int8 import Int8Linear

# A layer in int8, or a weight in bfloat16 with its bias, or None for a layer that does not suit int8.
ConvertedLayer: TypeAlias = Int8Linear | tuple[Tensor, Tensor | None] | None

_precision: ContextVar["Precision | None"] = ContextVar("precision", default=None)


@wrap_torch_function(lambda rows, weight, bias: (rows,))
def linear_gelu(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply a linear layer and GELU. They are one function so that int8 can do both in one pass."""
    return functional.gelu(functional.linear(rows, weight, bias))


class Precision:
    """The precision in which a library's model computes inside `with precision.applied():`.

    It keeps the weights that it has converted, each with the version of the weight that it was made from.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._converted: dict[Tensor, tuple[int, ConvertedLayer]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the converted weights out of a pickle or a copy."""
        return Precision, (self.name,)

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = _precision.set(None if self.name == "float32" else self)
        try:
            yield
        finally:
            _precision.reset(token)

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None, *, gelu: bool) -> Tensor | None:
        """Return the layer's output in this precision, or None for a layer that stays as it is."""
        if not isinstance(weight, torch.nn.Parameter):  # it is computed anew for each call
            return None
        version = 0 if weight.is_inference() else weight._version
        converted_version, layer = self._converted.get(weight, (None, None))
        if converted_version != version:
            layer = self._convert(weight, bias)
            self._converted[weight] = (version, layer)
        if layer is None:
            return None
        if isinstance(layer, Int8Linear):
            return layer(rows, gelu=gelu)
        converted_weight, converted_bias = layer
        return _then_gelu(functional.linear(rows, converted_weight, converted_bias), gelu)

    def _convert(self, weight: Tensor, bias: Tensor | None) -> ConvertedLayer:
        if self.name == "bfloat16":
            return weight.bfloat16(), bias
        return Int8Linear(weight, bias) if Int8Linear.suits(weight) else None


@contextmanager
def faster_linear_layers(images: Tensor) -> Iterator[None]:
    """Run linear layers in the applied `Precision`, or else through oneDNN where that is faster.

    It acts only in inference: these operators have no gradient, and autocast takes oneDNN anyway.
    """
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled(images.device.type):
        yield
        return
    precision = _precision.get()
    replaces_layers = precision is not None or (products.PREFERS_ONEDNN and images.is_cpu)
    mode = _LinearLayers(precision) if replaces_layers else nullcontext()
    is_bfloat16 = precision is not None and precision.name == "bfloat16"
    autocast: AbstractContextManager = torch.autocast(images.device.type, torch.bfloat16, is_bfloat16)
    with autocast, mode:
        yield


class _LinearLayers(TorchFunctionMode):
    """A mode that intercepts the calls of linear layers, so that any library's network can stay as it is."""

    def __init__(self, precision: Precision | None) -> None:
        super().__init__()
        self.precision = precision

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if (function is functional.linear or function is linear_gelu) and len(args) == 3:
            linear = self.precision.linear if self.precision else _through_onednn
            result = linear(*args, gelu=function is linear_gelu)
            if result is not None:
                return result
        return function(*args, **(kwargs or {}))


def _through_onednn(rows: Tensor, weight: Tensor, bias: Tensor | None, *, gelu: bool) -> Tensor | None:
    """Return the layer's output as oneDNN computes it, or None where oneDNN does not suit."""
    is_matrix = weight.ndim == 2 and weight.is_contiguous() and weight.dtype == rows.dtype
    if is_matrix and rows.ndim > 1 and products.suits_onednn(rows, rows.dtype, rows.numel() * len(weight)):
        return _then_gelu(torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], ""), gelu)
    return None


def _then_gelu(rows: Tensor, gelu: bool) -> Tensor:
    return functional.gelu(rows) if gelu else rows
