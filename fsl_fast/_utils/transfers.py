"""Copies between the host and a GPU, and checks of a GPU's values, for which the host does not have to wait.

A plain `tensor.to(device)`, `tensor.cpu()` or `bool(tensor)` waits until the GPU has finished all that it was given,
and the GPU then idles until the host gives it more. A non-blocking copy to or from pinned memory only joins the queue.
All copies use the current stream, so they are ordered with the kernels.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

MAX_PINNED = 1 << 27  # bytes in one copy; PyTorch keeps pinned memory until the process ends
Result = TypeVar("Result")

# Inside a `PendingResult`: each check's verdict, which is still on the GPU, and the error to raise if it is false.
_deferred_checks: ContextVar[list[tuple[Tensor, Exception]] | None] = ContextVar("deferred_checks", default=None)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on the device. From the host to a GPU, the copy is only queued."""
    if device.type != "cuda" or not tensor.is_cpu or tensor.nbytes > MAX_PINNED:
        return tensor.to(device)
    # PyTorch does not hand out this pinned memory again until the copy has finished.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


def stack_on_device(images: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Stack decoded images as `[N, C, H, W]` on the device. For a GPU they go straight into pinned memory."""
    channels, height, width = images[0].shape
    # Decoders put the channels last, and any other order would make this a slow transposition.
    dtype = torch.uint8 if images[0].dtype == np.uint8 else torch.float32
    stacked = torch.empty(len(images), height, width, channels, dtype=dtype, pin_memory=device.type == "cuda")
    np.stack([image.transpose(1, 2, 0) for image in images], out=stacked.numpy())
    return stacked.to(device, non_blocking=True).permute(0, 3, 1, 2)


def require(condition: Tensor, error: Exception) -> None:
    """Raise the error unless the condition holds. Inside a `PendingResult`, that happens when its result is read."""
    deferred = _deferred_checks.get()
    if deferred is not None and not condition.is_cpu:
        deferred.append((condition, error))
    elif not condition:
        raise error


@dataclass(frozen=True)
class OnDevice(Generic[Result]):
    """A wrapper for a part of a result that is not to be downloaded."""

    value: Result


class PendingResult(Generic[Result]):
    """Queues `work` on a GPU, and after it the download of the tensors in its result, unless those are to stay."""

    def __init__(self, work: Callable[[], Result], device: torch.device, *, download: bool) -> None:
        checks: list[tuple[Tensor, Exception]] = []
        token = _deferred_checks.set(checks)
        try:
            result = work()
        finally:
            _deferred_checks.reset(token)
        self._checks = [(_start_download(condition), error) for condition, error in checks]
        self._result = map_tensors(_start_download, result) if download else result
        self._is_downloaded = download
        self._finished = torch.cuda.Event(blocking=True)  # a spinning wait would take a core from the decoders
        self._finished.record(torch.cuda.current_stream(device))

    def result(self) -> Result:
        """Wait for this work alone, while the GPU goes on with whatever has been queued since."""
        self._finished.synchronize()
        for condition, error in self._checks:
            if not condition:
                raise error
        if not self._is_downloaded:
            return self._result
        return map_tensors(Tensor.clone, self._result)  # what the caller keeps must not stay pinned


def map_tensors(function: Callable[[Tensor], Tensor], result: Result) -> Result:
    """Apply a function to the tensors in tuples, lists and dictionaries, and in records that have `map_tensors`."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        return leaf.map_tensors(function) if hasattr(leaf, "map_tensors") else leaf

    return tree_map(of_leaf, result)


def _start_download(tensor: Tensor) -> Tensor:
    """Queue a copy to pinned memory. It may be read once a later event has been waited for."""
    return tensor.contiguous().to("cpu", non_blocking=True)
