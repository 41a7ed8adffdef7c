"""Images that stay in a memory-mapped file or in their own files, for data sets too big for memory."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fsl_fast._utils.prefetch import decoding_threads
from fsl_fast.io.decoding import Decoding
from fsl_fast.io.image_files import ImageFile, refuse_losses

CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class DecodedOnDemand:
    """Image files that are decoded each time that they are asked for."""

    files: Sequence[ImageFile]
    decoding: Decoding

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.files), *self.decoding.shape])

    def decode(self, rows: Tensor, threads: int) -> Tensor:
        files = [self.files[row] for row in rows.tolist()]
        with ThreadPoolExecutor(threads) as pool:
            pixels, losses = zip(*pool.map(self.decoding.read, files), strict=True)
        refuse_losses([loss for loss in losses if loss])
        return torch.from_numpy(np.ascontiguousarray(np.stack(pixels)))


@dataclass(frozen=True)
class MappedImages:
    """A stand-in for an `[N, C, H, W]` tensor, with those of its methods that sampling and embedding use."""

    stored: Tensor | DecodedOnDemand
    rows: Tensor  # [N]: each image's index in `stored`
    turns: Tensor  # [N]: each image's number of quarter turns
    device: torch.device = CPU  # where images go once they have been read

    @classmethod
    def of(cls, stored: Tensor | DecodedOnDemand) -> "MappedImages":
        """Return all the stored images, in their order and not turned."""
        count = stored.shape[0]
        return cls(stored, rows=torch.arange(count), turns=torch.zeros(count, dtype=torch.int64))

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.rows), *self.stored.shape[1:]])

    def to(self, device: torch.device) -> "MappedImages":
        return replace(self, device=device)

    def __getitem__(self, rows: Tensor) -> "MappedImages":
        return replace(self, rows=self.rows[rows], turns=self.turns[rows])

    def with_rotations(self) -> "MappedImages":
        return replace(self, rows=self.rows.repeat(4), turns=torch.cat([self.turns + turns for turns in range(4)]))

    def index_select(self, dim: int, rows: Tensor) -> Tensor:
        assert dim == 0
        return self.read(rows.cpu()).to(self.device)

    def read(self, rows: Tensor) -> Tensor:
        """Return these images on the host."""
        chosen = self[rows]
        if isinstance(self.stored, DecodedOnDemand):
            # An encoder on the CPU waits for these images, and so can spare all its threads.
            threads = decoding_threads(self.device) if self.device.type == "cuda" else torch.get_num_threads()
            images = self.stored.decode(chosen.rows, threads)
        else:
            images = self.stored.index_select(0, chosen.rows)
        for turns in set(chosen.turns.tolist()) - {0}:
            is_turned = chosen.turns == turns
            images[is_turned] = images[is_turned].rot90(turns, (2, 3))
        return images

    def split(self, size: int) -> Iterator[Tensor]:
        return (self.index_select(0, rows) for rows in torch.arange(len(self.rows)).split(size))
