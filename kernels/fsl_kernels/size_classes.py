"""The classes of size by which a GPU's tiles and its backend are chosen."""

from typing import NamedTuple

import torch

FEW_QUERIES = 16
EPISODE_SCORES = 1 << 18
NARROW = 128  # up to this width a tile holds whole rows
FLOAT32_NARROW = 64  # each operand is held as two TF32 halves, so many longer rows would spill registers


class SizeClass(NamedTuple):
    precision: str  # "half" or "float32"
    size: str  # "few", "episode" or "large"
    width: str  # "narrow" or "wide"


def class_of(query_dtype: torch.dtype, support_dtype: torch.dtype, queries: int, rows: int, width: int) -> SizeClass:
    is_half = query_dtype == support_dtype != torch.float32
    size = size_of(queries, rows)
    is_narrow = width <= narrow_width(is_half, size)
    return SizeClass("half" if is_half else "float32", size, "narrow" if is_narrow else "wide")


def narrow_width(is_half: bool, size: str) -> int:
    """Return the greatest width of rows that a tile holds whole."""
    return NARROW if is_half or size == "few" else FLOAT32_NARROW


def size_of(queries: int, rows: int) -> str:
    """Name the class of an episode with these numbers of queries and support rows."""
    if queries <= FEW_QUERIES:
        return "few"
    return "episode" if queries * rows <= EPISODE_SCORES else "large"
