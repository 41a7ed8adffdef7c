"""The buffers that the scoring kernels work on, and the arguments that all those kernels take."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from fsl_kernels.fused import terms, tiles
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.plans import Buffer, Number, Plan, spaced
from fsl_kernels.fused.shapes import Shape

TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class Operands(NamedTuple):
    """The buffers from which a kernel makes its `Episode`, under the same names."""

    query: Buffer | None = None
    support: Buffer | None = None
    labels: Buffer | None = None
    targets: Buffer | None = None
    shift: Buffer | None = None
    centre: Buffer | None = None
    ready: Buffer | None = None
    query_terms: Buffer | None = None
    row_terms: Buffer | None = None
    learned_scale: Buffer | None = None
    fixed_scale: Number | float = 1.0


def kept_sizes(shape: Shape, with_ready: bool) -> dict[str, tuple[int, torch.dtype]]:
    """Return the number of elements and the dtype of each buffer that the forward pass keeps for the backward pass."""
    scored, episodes = shape.of_prototypes(), shape.episodes
    sizes = {}
    if shape.is_loss:
        sizes["divisor"] = 1, torch.float32
    elif shape.is_attention:
        sizes["result"] = episodes * shape.queries * shape.classes, torch.float32
    else:  # first, so that it can be found without the rest
        sizes["lse"] = episodes * shape.queries * shape.classes, torch.float32
    if with_ready:
        sizes["ready"] = episodes * shape.queries * shape.width, scored.dot_dtype
    sizes["query_terms"] = episodes * terms.QUERY_PLANES.value * terms.plane_length(shape.queries), torch.float32
    if not shape.is_prepared:
        sizes["row_terms"] = episodes * terms.ROW_PLANES.value * terms.plane_length(scored.rows), torch.float32
    if scored.finds_centre and scored.centre_dtype is not None:
        sizes["centre"] = episodes * shape.width, scored.centre_dtype
    if shape.prototypes:
        sizes["means"] = episodes * shape.classes * shape.width, torch.float32
        sizes["counts"] = episodes * shape.classes, torch.int64
    return sizes


def kept_floats(shape: Shape, *, with_ready: bool = True) -> int:
    """Return the length of the one float32 tensor that holds all the kept buffers."""
    return sum([spaced(count * dtype.itemsize) for count, dtype in kept_sizes(shape, with_ready).values()]) // 4


def kept_buffers(shape: Shape, whole: Buffer, *, with_ready: bool = True) -> dict[str, Buffer]:
    buffers, offset = {}, whole.offset
    for name, (count, dtype) in kept_sizes(shape, with_ready).items():
        buffers[name] = Buffer(whole.slot, dtype, offset, count)
        offset += spaced(count * dtype.itemsize)
    return buffers


def with_kept(given: Operands, kept: dict[str, Buffer]) -> Operands:
    """Return the operands of the scoring kernels. Where there are class means, those stand in for the support rows."""
    return given._replace(
        support=kept.get("means", given.support),
        centre=kept.get("centre", given.centre),
        ready=kept.get("ready"),
        query_terms=kept["query_terms"],
        row_terms=kept.get("row_terms", given.row_terms),
    )


def episode_arguments(shape: Shape, operands: Operands) -> dict[str, Any]:
    """Return the arguments from which a kernel makes its `Episode`."""
    return operands._asdict() | {
        "queries": shape.queries,
        "rows": shape.rows,
        "classes": shape.classes,
        "label_stride": shape.label_stride,
        "target_stride": shape.target_stride,
        "METRIC": shape.metric,
        "DIM": shape.width,
        "DTYPE": TRITON_DTYPES[shape.dot_dtype],
    }


def scoring_arguments(shape: Shape, operands: Operands, tile: tiles.Tile, *, finds_row_terms: bool) -> dict[str, Any]:
    """Return a scoring kernel's arguments. It gets the queries and the labels only if it is to find their terms."""
    operands = operands._replace(
        query=operands.query if shape.is_narrow else None, labels=operands.labels if finds_row_terms else None
    )
    return episode_arguments(shape, operands) | {
        "STEP": shape.step,
        "PRECISION": shape.dot_precision,
        "FINDS_CENTRE": shape.finds_centre and operands.labels is not None,
        "QUERIES": tile.queries,
        "ROWS": tile.rows,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


class Walk:
    """A launch in which each program takes one tile of queries through one of `splits` parts of the support set.

    With several `strips`, that many programs take the same walk.
    """

    def __init__(self, shape: Shape, tile: tiles.Tile, min_steps: int = 1, *, strips: int = 1) -> None:
        self._shape, self.tile = shape, tile
        programs = shape.episodes * cdiv(shape.queries, tile.queries) * strips
        self.splits, self._steps = tiles.split(cdiv(shape.rows, tile.rows), programs, tile, shape.device, min_steps)
        self.programs = programs * self.splits

    def launch(self, plan: Plan, kernel: Any, operands: Operands, **arguments: Any) -> None:
        shared = scoring_arguments(self._shape, operands, self.tile, finds_row_terms=self._shape.is_small)
        plan.launch(kernel, self.programs, **shared, **arguments, splits=self.splits, span=self._steps)
