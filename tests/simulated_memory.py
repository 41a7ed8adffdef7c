"""The simulated GPU's memory: the bytes of its live tensors, with no cache, workspaces or fragments."""

import gc
import math
import weakref
from contextlib import contextmanager
from unittest.mock import patch

import torch

TOTAL = 2**32  # what it reports as free while nothing limits it


class Memory:
    def __init__(self):
        self.used, self.peak, self.refusals = 0, 0, 0
        self._capacity, self._is_reported = math.inf, False

    def allocate(self, storage):
        size = storage.nbytes()
        if self.used + size > self._capacity:
            self.refusals += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self._free, size)

    def info(self, device=None):
        """As `torch.cuda.mem_get_info`."""
        return (self._capacity - self.used if self._is_reported else TOTAL), TOTAL

    @contextmanager
    def limited(self, free, *, reported=True):
        """Only `free` further bytes can be had. Unless that is `reported`, a job finds out by running into it."""
        gc.collect()  # or what earlier jobs have left would make room later
        with patch.multiple(self, _capacity=self.used + free, _is_reported=reported):
            self.refusals = 0
            yield

    def needed_by(self, job):
        """Run the job, and return the most bytes that it held at once."""
        gc.collect()
        self.peak = before = self.used
        job()
        return self.peak - before

    def _free(self, size):
        self.used -= size
