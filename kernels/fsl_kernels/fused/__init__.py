"""The operations as Triton kernels. Every tensor that a kernel sees is contiguous, and every grid has one axis."""

from fsl_kernels.fused.centres import centre
from fsl_kernels.fused.columns import prepare
from fsl_kernels.fused.forward import solve
from fsl_kernels.fused.gradient import gradients
from fsl_kernels.fused.means import prototypes, prototypes_gradient
from fsl_kernels.fused.top_k import nearest

__all__ = ["centre", "gradients", "nearest", "prepare", "prototypes", "prototypes_gradient", "solve"]
