"""Small things that PyTorch lacks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from fsl_fast._utils.devices import without_tf32
from fsl_kernels import custom_ops

# Mixed precision is for the backbone. A head is too small to gain from it.
in_float32 = custom_ops.without_autocast


_evaluated: ContextVar[nn.Module | None] = ContextVar("evaluated", default=None)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode, without gradients or TF32."""
    if _evaluated.get() is module and not torch.is_grad_enabled():  # going over its parts again would cost each batch
        yield
        return
    device = next((weight.device for weight in module.parameters()), torch.device("cpu"))
    token = _evaluated.set(module)
    try:
        with in_evaluation_mode(module), torch.no_grad(), without_tf32(device):
            yield
    finally:
        _evaluated.reset(token)


@contextmanager
def in_evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Afterwards each part is in the mode that it was in."""
    in_training = [part for part in module.modules() if part.training]
    if in_training:
        module.eval()
    try:
        yield
    finally:
        for part in in_training:
            part.training = True


def own_tensors(module: nn.Module, other: nn.Module | None) -> dict[str, Tensor]:
    """The weights and buffers of `module` that are not also those of `other`."""
    shared = {id(x) for x in other.state_dict(keep_vars=True).values()} if other else set()
    state = module.state_dict(keep_vars=True)
    return {key: x for key, x in state.items() if isinstance(x, Tensor) and id(x) not in shared}


def set_tensors(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """As `load_state_dict`, but the shapes may differ, and a name that the module lacks is passed over."""
    for key, tensor in module.state_dict(keep_vars=True).items():
        if key in tensors:
            tensor.data = tensors[key].to(tensor.device)


def ranks_in_class(labels: Tensor) -> Tensor:
    """How many of the same label come before each."""
    in_order, order = labels.sort(stable=True)
    ranks = torch.arange(len(labels), device=labels.device) - torch.searchsorted(in_order, in_order)
    return torch.empty_like(order).scatter(0, order, ranks)
