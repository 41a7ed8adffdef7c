"""Room for features as they are computed. What is too large for memory goes to temporary files."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fsl_fast.store.features import Features, Patches
from fsl_kernels.cache import cache_dir

MAX_IN_MEMORY = 1 << 25  # values
WRITE_CHUNK = 1 << 20  # bytes that are written at a time


def fits_in_memory(values: int) -> bool:
    return values <= MAX_IN_MEMORY


def empty_tensor(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Return an empty tensor, which is backed by a temporary file if it is large."""
    if fits_in_memory(math.prod(shape)):
        return torch.empty(*shape, dtype=dtype)
    return _file_backed(shape, dtype)


def _file_backed(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_dir()) as file:  # /tmp is often memory itself
        # The space is written first, since a full disk is an error here, but a crash in a mapping.
        size = math.prod(shape) * dtype.itemsize
        file.writelines(bytes(min(WRITE_CHUNK, size - start)) for start in range(0, size, WRITE_CHUNK))
        file.flush()
        return torch.from_numpy(np.memmap(file, mode="r+")).view(dtype).view(*shape)


class FeatureBuffer:
    """Gathers the features of up to `capacity` images. One thread may append while others read."""

    def __init__(self, capacity: int) -> None:
        self.count = 0
        self._capacity = capacity
        self._storage: Features | None = None
        self._patches: list[Patches] = []
        self._patch_values = 0
        self._unused = torch.empty(0)  # the rest of the last file of patches

    def append(self, batch: Features) -> None:
        if self._storage is None:
            self._storage = batch.without_patches().map_pooled(lambda x: empty_tensor((self._capacity, *x.shape[1:])))
        self._storage[self.count : self.count + len(batch)].copy_pooled(batch)
        for photo in batch.patches or ():
            self._patches.append(self._stored(photo))
        self.count += len(batch)

    @property
    def features(self) -> Features:
        """The features that have been appended so far, as views."""
        assert self._storage is not None
        count = self.count
        return replace(self._storage[:count], patches=self._patches[:count] or None)

    def _stored(self, photo: Patches) -> Patches:
        """Return the photo's patches as they are or, once memory holds enough, as a copy in a file."""
        size = photo.rows.numel()
        self._patch_values += size
        if fits_in_memory(self._patch_values // 2):  # they are in half precision
            return photo
        if len(self._unused) < size:
            self._unused = _file_backed([max(size, 2 * MAX_IN_MEMORY)], photo.rows.dtype)
        rows, self._unused = self._unused[:size], self._unused[size:]
        return replace(photo, rows=rows.view_as(photo.rows).copy_(photo.rows))
