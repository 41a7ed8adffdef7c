"""The operations as Triton kernels. Every tensor that a kernel sees is contiguous, and every grid has one axis."""

from fsl_kernels.fused import calls
from fsl_kernels.fused.steps import (
    centre,
    gradients,
    kept_size,
    nearest,
    prepare,
    prototypes,
    prototypes_gradient,
    solve,
)

__all__ = [
    "calls",
    "centre",
    "gradients",
    "kept_size",
    "nearest",
    "prepare",
    "prototypes",
    "prototypes_gradient",
    "solve",
]
