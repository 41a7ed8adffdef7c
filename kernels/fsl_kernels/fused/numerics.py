"""Arithmetic that all kernels share."""

import triton
import triton.language as tl

from fsl_kernels.fused import gpu

INTERPRETED = tl.constexpr(gpu.INTERPRETED)
INF = tl.constexpr(float("inf"))
# A running maximum starts here, and masked scores are -inf: their difference is then -inf, and never NaN.
LOWEST = tl.constexpr(-3.4e38)
# Scores and log-sum-exps are kept in bits, not in nats, since a GPU's exponential is `exp2`.
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# Sums of powers of two from 2⁻⁸⁰ to 2⁸⁰ neither overflow nor lose digits in float32, for any number of rows.
SAFE_BITS = tl.constexpr(80.0)


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return `total + left @ right`. Mixed types meet in float32, as must bfloat16 in the interpreter."""
    if INTERPRETED or left.dtype != right.dtype:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=PRECISION)


@triton.jit
def rounded(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest `dtype`, with ties to even. The interpreter's own cast to bfloat16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        result = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(dtype)
    return result


@triton.jit
def in_two_bfloat16s(values: tl.tensor) -> tl.tuple:
    """Split values into a high and a low part, of 16 bits together. Their two products cost less than a float32 one."""
    bits = values.to(tl.int32, bitcast=True)
    low = rounded(values - (bits & -0x10000).to(tl.float32, bitcast=True), tl.bfloat16)
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), low


@triton.jit
def split_power(values: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Factor positive values into a part near 1, and a power of two by which rows of `dtype` can be scaled exactly.

    Float16 has too few exponents for that, and too few to overflow a product, so there the power is 1.
    """
    power = tl.full(values.shape, 1.0, tl.float32)
    if dtype != tl.float16:
        bits = tl.minimum(tl.maximum(values.to(tl.int32, bitcast=True) & 0x7F800000, 0x00800000), 0x7E800000)
        power = bits.to(tl.float32, bitcast=True)
        values *= (0x7F000000 - bits).to(tl.float32, bitcast=True)
    return values, power


@triton.jit
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return `mask & condition` for a scalar condition. Triton 3.9's interpreter refuses the bare result as a mask."""
    return (mask & condition) != 0


@triton.jit
def nan_where(values: tl.tensor, bad: tl.tensor) -> tl.tensor:
    """Return the values with NaN where `bad`. A kernel cannot raise, and reports a label out of range in this way."""
    return tl.where(bad, float("nan"), values)


@triton.jit
def accumulate(maximum: tl.tensor, total: tl.tensor, values: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """Add values to a running log-sum-exp, `maximum + log2(total)`. A NaN that `max` skips shows in the total."""
    new_max = tl.maximum(maximum, tl.max(values, AXIS))
    added = tl.sum(tl.exp2(values - tl.expand_dims(new_max, AXIS)), AXIS)
    return new_max, total * tl.exp2(maximum - new_max) + added


@triton.jit
def merged(parts: tl.tensor, valid: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Return the log-sum-exp of the `count` values that start at each of the pointers `parts`, in a fixed order."""
    maximum, total = tl.full(valid.shape, LOWEST, tl.float32), tl.zeros(valid.shape, tl.float32)
    for start in range(0, count, BLOCK):
        k = start + tl.arange(0, BLOCK)
        values = tl.load(parts[:, None] + k[None, :], mask=valid[:, None] & (k < count)[None, :], other=-INF)
        maximum, total = accumulate(maximum, total, values, 1)
    return maximum + tl.log2(total)


@triton.jit
def unravel(program: tl.tensor, tiles: tl.tensor, splits: tl.tensor) -> tl.tuple:
    """Return a program's episode, split and tile. Neighbours walk the same rows, and so share them in the L2 cache.

    The episode is 64 bits wide, which makes every offset that is derived from it so.
    """
    return (program // tiles // splits).to(tl.int64), program // tiles % splits, program % tiles
