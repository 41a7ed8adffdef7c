"""Matrix products, from whichever of PyTorch's two CPU libraries is the faster on this processor.

`torch.mm` calls MKL, which leaves AVX-512 unused on AMD processors. oneDNN uses it, and is twice as fast there.
"""

import torch
from torch import Tensor

MIN_PRODUCTS = 1 << 21  # below this, oneDNN's longer call costs more than it gains

PREFERS_ONEDNN = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and bool(torch.cpu.get_capabilities().get("sse4a"))  # only AMD has it
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")  # the operator that torch.compile emits
)


def suits_onednn(like: Tensor, dtype: torch.dtype, products: int) -> bool:
    return (
        PREFERS_ONEDNN
        and products >= MIN_PRODUCTS
        and like.is_cpu
        and dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
    )


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, contiguous. `left` is copied if it is not contiguous itself."""
    if not (right.is_contiguous() or right.mT.is_contiguous()):
        right = right.contiguous()  # other layouts fall to a slow kernel
    return torch.ops.mkldnn._linear_pointwise.default(left, right.mT, None, "none", [], "")


def add_products_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `total`, for a batch. oneDNN takes one episode, in whichever layout is cheaper."""
    if len(left) > 1 or not suits_onednn(left, left.dtype, left.numel() * right.shape[2]):
        total.baddbmm_(left, right)
    elif left.is_contiguous() or left.numel() <= right.numel():
        total[0].add_(onednn_product(left[0], right[0]))
    else:
        total[0].add_(onednn_product(right[0].mT, left[0].mT).mT)
