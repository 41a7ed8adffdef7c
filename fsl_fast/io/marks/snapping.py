"""The real colours of a mask that has JPEG noise or soft edges."""

from functools import partial
from itertools import combinations

import numpy as np

from fsl_fast._utils.errors import InputError
from fsl_fast.io.marks.colours import pack, unpack
from fsl_fast.io.marks.pixels import CLEAR, Pixels
from fsl_fast.io.marks.strips import by_strips, count_values, look_up

MAX_VALUES = 100  # in one mask, unless they number single things
NOISE = 20  # by which a pixel's channels may be off
SAME_COLOUR = 44  # by which noisy colours may differ, and yet be one
MIN_THIN_PIXELS = 20  # that a colour needs among soft edges if it fills no area
MIN_EVEN_SHARE = 0.3  # of a noisy mask's pixels that equal their neighbour
EDGE_WINDOW = 13  # pixels a side; wider than any soft edge
BLEND_REACH = 3  # pixels, within which a blend has the colours that it is made of
MAX_EDGE_SHARE = 0.9  # of such a window that may have none of the real colours


def too_many_values(name: str, count: int) -> InputError:
    return InputError(
        f"{name} has {count:,} different values, and looks like a photo or a soft map. "
        "A mask has one number or colour for each class. Threshold it, or leave it out."
    )


def is_noisy(pixels: Pixels, values: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether some of a mask's values are only noise, or blends at the edges of others."""
    if pixels.is_lossy:
        return True
    if len(values) < 3:
        return False
    if not pixels.is_coloured and pixels.palette is None:
        # Class numbers are mostly small. Large ones that fill no area are the greys between black and white.
        is_grey = (values >= 32) & (values < 255)
        if values[0] < 0 or values[-1] > 255 or is_grey.sum() < 3 or np.array_equal(values, np.arange(len(values))):
            return False
        return bool(_solid_counts(pixels.values, values)[is_grey].sum() < 0.3 * counts[is_grey].sum())
    if len(values) > MAX_VALUES:
        return True
    is_solid = _solid_counts(pixels.values, values) > 0
    codes = values if pixels.palette is None else pixels.palette[values]
    thin, solid = (unpack(codes[chosen & (codes != CLEAR)]) for chosen in (~is_solid, is_solid))
    blends = _are_blends(thin, unpack(codes[codes != CLEAR]) if len(solid) < 2 else solid, 2, ends=False)
    return bool(blends.sum() >= (1 if pixels.is_coloured else 4))


def real_colours(pixels: Pixels, name: str) -> dict[int, int]:
    """Return the count of each real colour of a noisy mask. Refuse a picture that is not made of even areas."""
    codes = pixels.as_colours()
    values, counts = count_values(codes)
    found = {CLEAR: int(counts[0])} if values[0] == CLEAR else {}
    values, counts = values[len(found) :], counts[len(found) :]
    if len(values) > MAX_VALUES // 4 and (codes[:, 1:] == codes[:, :-1]).mean() < MIN_EVEN_SHARE:
        raise too_many_values(name, len(values))

    colours = unpack(values)
    real = _cluster_colours(codes, values, counts, pixels.is_lossy)
    if not pixels.is_coloured and pixels.palette is None:
        if 1 < colours.max() < 32:
            raise InputError(f"{name} has lost its class numbers to compression or scaling. Save it again as PNG.")
        if colours.max() >= 128 and real.max(initial=0) < 128:  # thin white lines
            real = np.concatenate([real, [[255, 255, 255]]])
    if not 0 < len(real) <= MAX_VALUES:
        raise too_many_values(name, len(values))

    distances = np.stack([abs(colours - colour).max(axis=1) for colour in real])
    strays = values[distances.min(axis=0) > NOISE]
    if by_strips(partial(_is_surrounded, colours=strays), codes, EDGE_WINDOW // 2).any():
        raise too_many_values(name, len(values))
    is_lost = (distances.min(axis=0) > 128) & ~_are_blends(colours, real, 128)
    if counts[is_lost].sum() >= MIN_THIN_PIXELS:
        raise InputError(f"{name} has strokes too thin and blurred to tell their colour. Save it again as PNG.")
    totals = np.bincount(distances.argmin(axis=0), counts, len(real))
    real = np.where(real < NOISE // 2, 0, np.where(real > 255 - NOISE // 2, 255, real))
    return found | dict(zip(pack(real).tolist(), totals.astype(int).tolist(), strict=True))


def snapped_numbers(codes: np.ndarray, table: dict[int, int]) -> np.ndarray:
    """Return each pixel's entry in a table of the real colours, by the nearest of those."""
    real = [code for code in table if code != CLEAR]
    return by_strips(lambda strip: look_up(_snap(strip, real), table), codes, BLEND_REACH)


def _snap(codes: np.ndarray, real: list[int]) -> np.ndarray:
    from scipy import ndimage

    values = count_values(codes)[0]
    indices = np.searchsorted(values, codes)
    snapped, least = np.full(codes.shape, CLEAR, np.int32), np.full(codes.shape, np.inf, np.float32)
    for code in real:
        distances = np.linalg.norm(unpack(values) - unpack(np.array(code)), axis=1).astype(np.float32)[indices]
        if len(real) > 2:  # a blend of two colours may resemble a third, which is nowhere near
            distances[~ndimage.maximum_filter(distances <= NOISE, 2 * BLEND_REACH + 1)] *= 4
        snapped[distances < least] = code
        np.minimum(least, distances, out=least)
    snapped[codes == CLEAR] = CLEAR
    return snapped


def _cluster_colours(codes: np.ndarray, values: np.ndarray, counts: np.ndarray, is_lossy: bool) -> np.ndarray:
    """Return `[N, 3]`: the commonest colour of each cluster, without those that are blends of two others."""
    is_candidate = np.isin(values, count_values(codes, by_strips(_is_steady, codes, 1))[0])
    if not is_lossy:
        is_candidate |= counts >= MIN_THIN_PIXELS

    colours, solid = unpack(values), _solid_counts(codes, values)
    chosen: list[int] = []
    fills_area = []
    while is_candidate.any() and len(chosen) <= MAX_VALUES:
        best = int(np.argmax(is_candidate * (counts + solid)))
        distances = abs(colours - colours[best]).max(axis=1)
        is_candidate &= distances > SAME_COLOUR
        chosen.append(best)
        fills_area.append(solid[best] >= 0.15 * counts[distances <= NOISE].sum())
    real = colours[chosen]
    is_kept = np.ones(len(real), bool)
    for index in reversed(range(len(real))):
        if not fills_area[index]:
            others = real[is_kept & (np.arange(len(real)) != index)]
            is_kept[index] = not _are_blends(real[index : index + 1], others, SAME_COLOUR)[0]
    return real[is_kept]


def _is_surrounded(codes: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Return which pixels have these colours nearly all around them."""
    from scipy import ndimage

    has_one = np.isin(codes, colours).astype(np.float32)
    return ndimage.uniform_filter(has_one, EDGE_WINDOW, mode="constant") > MAX_EDGE_SHARE


def _is_steady(codes: np.ndarray) -> np.ndarray:
    """Return which pixels differ from their neighbours by no more than noise."""
    from scipy import ndimage

    channels = [(codes >> shift).astype(np.uint8) for shift in (16, 8, 0)]
    return np.max([ndimage.morphological_gradient(channel, 3) for channel in channels], axis=0) <= NOISE


def _solid_counts(image: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return how many pixels of each value equal their four neighbours."""
    inner = image[1:-1, 1:-1]
    is_solid = inner == image[:-2, 1:-1]
    for neighbours in (image[2:, 1:-1], image[1:-1, :-2], image[1:-1, 2:]):
        is_solid &= inner == neighbours
    solid_values, counts = count_values(inner, is_solid)
    count_of = dict(zip(solid_values.tolist(), counts.tolist(), strict=True))
    return np.array([count_of.get(value, 0) for value in values.tolist()], np.int64)


def _are_blends(colours: np.ndarray, others: np.ndarray, tolerance: int, *, ends: bool = True) -> np.ndarray:
    """Return which colours lie between two of the others, or with `ends` also at one of the two."""
    are_blends = np.zeros(len(colours), bool)
    for start, end in combinations(others.astype(np.float32), 2):
        step = end - start
        shares = ((colours - start) @ step / max(step @ step, 1)).clip(0, 1)
        is_near = abs(start + shares[:, None] * step - colours).max(axis=1) <= tolerance
        are_blends |= is_near if ends else is_near & (shares > 0) & (shares < 1)
    return are_blends
