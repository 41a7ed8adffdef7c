"""The linear layer of src/int8.h."""

import torch
from torch import Tensor

from fsl_kernels.native import calls
from fsl_kernels.native.selection import can_select

STEP = 32  # both sizes of a layer must be multiples of it
MAX_INPUTS = 1 << 16  # more could overflow a sum


class Int8Linear:
    """`functional.linear` with weights and inputs rounded to 8 bits. It has no gradient."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        if not self.suits(weight):
            raise ValueError(f"There is no int8 layer for {weight.dtype} weights of shape {tuple(weight.shape)}.")
        self.outputs, self.inputs = weight.shape
        packed = calls.empty(weight.numel(), dtype=torch.uint8)
        self._weights = packed, calls.empty(self.outputs), calls.empty(self.outputs)
        self._bias = torch.zeros(self.outputs) if bias is None else bias.detach().float().view(self.outputs).clone()
        calls.run("fsl_pack_weights", weight.detach().contiguous(), *weight.shape, *self._weights)

    @staticmethod
    def suits(weight: Tensor) -> bool:
        is_matrix = weight.ndim == 2 and weight.dtype is calls.FLOAT and can_select(weight.detach())
        return is_matrix and not any(size % STEP for size in weight.shape) and weight.shape[1] <= MAX_INPUTS

    def __call__(self, rows: Tensor, *, gelu: bool = False) -> Tensor:
        if rows.shape[-1] != self.inputs or not rows.is_cpu:
            raise ValueError(f"The layer takes rows of {self.inputs} values on the CPU.")
        rows, out = rows.float().contiguous(), calls.empty(*rows.shape[:-1], self.outputs)
        count = rows.numel() // self.inputs
        if count:
            layer = *self._weights, self._bias, self.outputs
            calls.run("fsl_int8_linear", rows, count, self.inputs, *layer, int(gelu), out)
        return out
