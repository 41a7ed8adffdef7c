"""Runs batches on a device. A GPU is given the next one before the last is waited for, in sizes that fit its memory."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Protocol, Self, TypeVar

import torch

from fsl_fast._utils.transfers import PendingResult

MEMORY_SHARE = 0.5  # of a GPU's free memory, which a batch is expected to take at most
BYTES_PER_VALUE = 16  # that a head holds: float32, and a few intermediate results of the same size

logger = logging.getLogger(__name__)


class Sliceable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> Self: ...


Batch = TypeVar("Batch", bound=Sliceable)
Result = TypeVar("Result")


class GpuMemoryError(torch.OutOfMemoryError):
    """A batch does not fit on the GPU and cannot be made smaller. The message names the fix."""


class BatchRunner:
    """Applies a function to batches of at most `size` items.

    `size` starts at `most`. On a GPU it is halved until items of about `bytes_each` fit in the free memory, and again
    whenever the memory runs out. `item` and `fix` are for the messages.
    """

    def __init__(self, device: torch.device, most: int, bytes_each: int, *, item: str, fix: str) -> None:
        self.device, self.size, self._item, self._fix = device, most, item, fix
        if device.type == "cuda":
            budget = MEMORY_SHARE * free_memory(device)
            while self.size > 1 and self.size * bytes_each > budget:
                self.size //= 2

    def map(
        self, work: Callable[[Batch], Result], batches: Iterable[Batch], *, download: bool = True
    ) -> Iterator[tuple[Batch, Result]]:
        """Yield each batch with its result, in order. One that is larger than `size` comes back in parts.

        The tensors in a result are on the CPU, or without `download` where `work` left them. `work` may be called
        again for items on which it ran out of memory, so it must change nothing.
        """
        if self.device.type != "cuda":
            for batch in batches:
                for start in range(0, len(batch), self.size):
                    part = batch[start : start + self.size]
                    yield part, work(part)
            return
        previous = None
        for current in self._queued(work, batches, download):
            if previous:
                yield previous[0], previous[1].result()
            previous = current
        if previous:
            yield previous[0], previous[1].result()

    def _queued(
        self, work: Callable[[Batch], Result], batches: Iterable[Batch], download: bool
    ) -> Iterator[tuple[Batch, PendingResult[Result]]]:
        for batch in batches:
            start = 0
            while start < len(batch):
                part = batch[start : start + self.size]
                try:
                    pending = PendingResult(partial(work, part), self.device, download=download)
                except torch.OutOfMemoryError as error:
                    if len(part) == 1:
                        raise GpuMemoryError(
                            f"The GPU is out of memory, even with one {self._item} at a time. "
                            f"Free some of it, {self._fix}, or use --device cpu."
                        ) from error
                    # The next try comes after this block, whose traceback still holds the failed try's tensors.
                    self.size = len(part) // 2
                    logger.info("The GPU ran out of memory. Going on with batches of %s", f"{self.size:,}")
                else:
                    start += len(part)
                    yield part, pending


def free_memory(device: torch.device) -> int:
    """Return the bytes that PyTorch can still allocate on a GPU, including those that it holds in its cache."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
