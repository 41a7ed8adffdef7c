"""Pillow's resizing as ONNX nodes, equal to the last bit.

ONNX's own Resize has no Lanczos filter, and does not round to 8 bits between its two passes as Pillow does.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from fsl_fast.classifier.onnx_nodes import Value

ONE = 1 << 22  # Pillow's weights are whole multiples of one over this


class Axis(NamedTuple):
    """How one axis of a photo is resized. All are whole numbers in float64."""

    start: Value  # of the part of the photo that is resized
    length: Value  # of that part
    new_length: Value
    kept: Value  # [K]: the places in the resized part that make the result. One that lies outside it is black


def resized(pixels: Value, down: Axis, across: Axis, interpolation: str) -> Value:
    """Resize uint8 `[batch, height, width, channels]`, with the filter that Pillow has under that name."""
    down_terms, across_terms = _terms(down, interpolation), _terms(across, interpolation)

    def resize_across(pixels: Value) -> Value:
        columns = _summed_rows(pixels.apply("Transpose", perm=[0, 2, 1, 3]), *across_terms)
        return columns.apply("Transpose", perm=[0, 2, 1, 3])

    def across_first() -> Value:
        return _summed_rows(resize_across(pixels), *down_terms)

    def down_first() -> Value:
        return resize_across(_summed_rows(pixels, *down_terms))

    if not _pillow_may_go_down_first():
        return across_first()
    rows_lost, columns_lost = down.length - down.new_length, across.length - across.new_length
    return pixels.nodes.choose((rows_lost > 0) & (rows_lost > columns_lost * 2), down_first, across_first)


@cache
def _pillow_may_go_down_first() -> bool:
    """Return whether this Pillow, as version 13 does, starts with the height where that shrinks much more."""
    tall = Image.fromarray(np.random.default_rng(0).integers(256, size=(100, 20), dtype=np.uint8))
    return tall.resize((12, 12)).tobytes() != tall.resize((12, 100)).resize((12, 12)).tobytes()


def _terms(axis: Axis, interpolation: str) -> tuple[Value, Value]:
    """Return the photo's rows that make each new one, `[terms, K]`, and their whole weights, `[terms, K, 1, 1]`."""
    sources, weights = _nearest(axis) if interpolation == "nearest" else _filtered(axis, *FILTERS[interpolation])
    is_inside = (axis.kept > -1) & (axis.kept < axis.new_length)
    weights = weights.where(is_inside, 0) * ONE
    weights = (weights + weights.apply("Sign") * 0.5).to(np.int32).apply("Unsqueeze", [2, 3])
    return (sources.at_most(axis.length - 1) + axis.start).to(np.int64), weights


def _summed_rows(pixels: Value, sources: Value, weights: Value) -> Value:
    """Resize along axis 1. A loop adds the terms one after another, so that a large photo takes little memory."""

    def rows(term: Value | np.int64) -> Value:
        return pixels.apply("Gather", sources.apply("Gather", term), axis=1)

    def add_term(term: Value, total: Value) -> Value:
        return total + rows(term).to(np.int32) * weights.apply("Gather", term)

    half = pixels.nodes.add("Expand", np.int32(ONE // 2), rows(np.int64(0)).apply("Shape"))
    total = pixels.nodes.loop(sources.length(0), half, add_term)
    return (total / np.int32(ONE)).at_least(np.int32(0)).at_most(np.int32(255)).to(np.uint8)


def _filtered(axis: Axis, radius: float, weight_at: Callable[[Value], Value]) -> tuple[Value, Value]:
    """Return `[terms, K]` each: the old rows that make each new one, and their weights."""
    nodes = axis.length.nodes
    scale = axis.length / axis.new_length
    stretch = scale.at_least(1)  # a filter widens where it shrinks a photo
    centres = (axis.kept.at_least(0).at_most(axis.new_length - 1) + 0.5) * scale
    firsts = (centres - stretch * radius + 0.5).floor().at_least(0)
    ends = (centres + stretch * radius + 0.5).floor().at_most(axis.length)
    terms = nodes.add("Range", 0, (ends - firsts).apply("ReduceMax", keepdims=0), 1)
    sources = firsts + terms.apply("Unsqueeze", [1])
    weights = weight_at((sources - centres + 0.5) * stretch.apply("Reciprocal")).where(sources < ends, 0)
    return sources, weights / weights.apply("ReduceSum", [0])


def _nearest(axis: Axis) -> tuple[Value, Value]:
    """Return the one old row of each new one, with a weight of 1. Pillow adds up its steps, rounding errors and all."""
    scale = axis.length / axis.new_length
    places = axis.length.nodes.add("Range", 0, axis.new_length, 1)
    centres = scale.where(places > 0, scale * 0.5).apply("CumSum", np.int64(0))
    kept = axis.kept.at_least(0).at_most(axis.new_length - 1).to(np.int64)
    sources = centres.apply("Gather", kept).floor().apply("Unsqueeze", [0])
    return sources, sources * 0 + 1


def _box(x: Value) -> Value:
    return ((x > -0.5) & (x > 0.5).apply("Not")).to(np.float64)


def _triangle(x: Value) -> Value:
    return (x.apply("Abs") * -1 + 1).at_least(0)


def _hamming(x: Value) -> Value:
    cosine = ((x + 0.5) * math.pi).apply("Sin")
    window = cosine * float(np.float32(0.46)) + float(np.float32(0.54))
    return (_sinc(x) * window).where(x.apply("Abs") < 1, 0)


def _cubic(x: Value) -> Value:
    x = x.apply("Abs")
    near = (x * 1.5 - 2.5) * x * x + 1
    far = (((x - 5) * x + 8) * x - 4) * -0.5
    return near.where(x < 1, far.where(x < 2, 0))


def _lanczos(x: Value) -> Value:
    return (_sinc(x) * _sinc(x / 3)).where(x.apply("Abs") < 3, 0)


def _sinc(x: Value) -> Value:
    angle = x * math.pi
    return (angle.apply("Sin") / angle).where(x.apply("Abs") > 0, 1)


# Each filter's radius, and its weight at a distance.
FILTERS: dict[str, tuple[float, Callable[[Value], Value]]] = {
    "box": (0.5, _box),
    "bilinear": (1, _triangle),
    "hamming": (1, _hamming),
    "bicubic": (2, _cubic),
    "lanczos": (3, _lanczos),
}
INTERPOLATIONS = ("nearest", *FILTERS)
