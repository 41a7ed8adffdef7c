"""Helpers for modules and tensors: evaluation mode, a module's own weights, ranks and shapes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from fsl_fast._utils.devices import without_tf32
from fsl_kernels import custom_ops

# Mixed precision is for the backbone. A head is too small to gain from it.
in_float32 = custom_ops.without_autocast

MAX_CHANNELS = 4  # of an image; a longer axis is no axis of channels


# The module of the innermost `evaluating`.
_evaluated: ContextVar[nn.Module | None] = ContextVar("evaluated", default=None)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put the module in evaluation mode, and turn off gradients and TF32."""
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
    """Put the module in evaluation mode, and afterwards give each of its parts the mode that it had."""
    in_training = [part for part in module.modules() if part.training]
    if in_training:
        module.eval()
    try:
        yield
    finally:
        for part in in_training:
            part.training = True


def own_tensors(module: nn.Module, other: nn.Module | None) -> dict[str, Tensor]:
    """Return the weights and buffers of `module` that are not also those of `other`."""
    shared_ids = set()
    if other:
        shared_ids = {id(tensor) for tensor in other.state_dict(keep_vars=True).values()}
    state = module.state_dict(keep_vars=True)
    return {key: value for key, value in state.items() if isinstance(value, Tensor) and id(value) not in shared_ids}


def set_tensors(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load tensors as `load_state_dict` does, but let the shapes differ, and pass over names that the module lacks."""
    for key, tensor in module.state_dict(keep_vars=True).items():
        if key in tensors:
            tensor.data = tensors[key].to(tensor.device)


def ranks_in_class(labels: Tensor) -> Tensor:
    """Return for each label how many equal labels come before it."""
    in_order, order = labels.sort(stable=True)
    ranks = torch.arange(len(labels), device=labels.device) - torch.searchsorted(in_order, in_order)
    return torch.empty_like(order).scatter(0, order, ranks)


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """Return whether this is the shape of one image as NumPy and OpenCV have it, `[height, width, channels]`."""
    return len(shape) == 3 and shape[2] <= MAX_CHANNELS < shape[0]
