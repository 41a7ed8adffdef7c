"""The simulated GPU's queue. Operators run at once, but count as unfinished until the host has waited for them."""

import traceback
from typing import NamedTuple

from torch import UntypedStorage


class Copy(NamedTuple):
    """An asynchronous one. Holding its pinned memory keeps that from being reused, as PyTorch's allocator does."""

    number: int
    pinned: UntypedStorage
    content: bytes | None  # of an upload's source; None for a download


class Mark(NamedTuple):
    """A place in the queue: how much had been put into it."""

    operators: int
    copies: int


class Queue:
    def __init__(self):
        self.stalls = []  # the waits that left the GPU with nothing to do, each with its place in the source
        self.operators, self.copies, self.in_flight = 0, 0, []

    def mark(self):
        return Mark(self.operators, self.copies)

    def start_copy(self, pinned, content):
        self.copies += 1
        self.in_flight.append(Copy(self.copies, pinned, content))

    def wait(self, what, mark, read):
        """Finish all that was queued before `mark`. `read` gives a storage's bytes."""
        if mark.operators == self.operators:
            self.stalls.append(f"{what} in {_caller()}")
        finished = [copy for copy in self.in_flight if copy.number <= mark.copies]
        self.in_flight = [copy for copy in self.in_flight if copy.number > mark.copies]
        # NumPy writes past the dispatcher, so only the content can tell.
        if any(copy.content not in (None, read(copy.pinned)) for copy in finished):
            raise RuntimeError("The source of an asynchronous copy was changed before the copy was waited for.")

    def check_arrived(self, storages):
        if any(copy.content is None and copy.pinned is storage for copy in self.in_flight for storage in storages):
            raise RuntimeError("The destination of an asynchronous copy was used before the copy was waited for.")


def _caller():
    for frame, line in traceback.walk_stack(None):
        if (module := frame.f_globals.get("__name__", "")).startswith("fsl_"):
            return f"{module}:{line}"
    return "a test"
