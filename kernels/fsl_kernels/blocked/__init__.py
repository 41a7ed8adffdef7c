"""The operations in PyTorch, a cache-sized block of scores at a time: for CPUs, and wherever Triton cannot run."""

from fsl_kernels.blocked.backward import gradients
from fsl_kernels.blocked.blocks import prepare
from fsl_kernels.blocked.forward import solve
from fsl_kernels.blocked.means import prototypes, prototypes_gradient
from fsl_kernels.blocked.top_k import nearest
from fsl_kernels.reference import find_centre as centre

__all__ = ["centre", "gradients", "nearest", "prepare", "prototypes", "prototypes_gradient", "solve"]
