"""Masks and outlines as other tools read them: PNG files with a palette, and the polygons of COCO."""

import colorsys
import io

import numpy as np
from PIL import Image

from fsl_fast.io.marks.legend import Legend

GOLDEN = 0.381966  # of the circle of hues, which keeps any number of them apart


def colour_of(number: int, legend: Legend) -> tuple[int, int, int]:
    """Return the colour that the user's masks give a class, or else one of its own."""
    if number in legend.colours:
        return legend.colours[number]
    if number == legend.background:
        return 0, 0, 0
    red, green, blue = colorsys.hsv_to_rgb((number - 1) * GOLDEN % 1, 0.85, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def mask_as_png(mask: np.ndarray, legend: Legend) -> bytes:
    """Return a file whose values are the class numbers, and whose palette shows them."""
    image = Image.fromarray(mask)
    image.putpalette([value for number in range(max(legend.names) + 1) for value in colour_of(number, legend)])
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return file.getvalue()


def polygons_of(pixels: np.ndarray, left: int, top: int) -> list[list[float]]:
    """Return the outlines of a region's pixels, whose box has that corner, as COCO's lists of x and y.

    COCO knows no holes, so each is joined to its outline by a slit of no width.
    """
    from skimage.measure import find_contours, points_in_poly

    contours = find_contours(np.pad(pixels, 1), 0.5, fully_connected="high", positive_orientation="high")
    rings = sorted((_corners(contour) for contour in contours), key=lambda ring: abs(_area(ring)))
    sign = np.sign(_area(rings[-1]))  # the largest ring is no hole
    outlines = [ring for ring in rings if np.sign(_area(ring)) == sign]
    joined = list(outlines)
    for hole in rings:
        if np.sign(_area(hole)) != sign:
            index = next(index for index, ring in enumerate(outlines) if points_in_poly(hole[:1], ring)[0])
            ring = joined[index]
            nearest = int(np.square(ring - hole[0]).sum(1).argmin())
            joined[index] = np.concatenate([ring[: nearest + 1], hole, hole[:1], ring[nearest:]])
    return [(ring[:, ::-1] + (left - 0.5, top - 0.5)).flatten().tolist() for ring in joined]


def _corners(contour: np.ndarray) -> np.ndarray:
    """Return a closed contour without the points at which it goes straight on."""
    points = contour[:-1]
    return points[(points - np.roll(points, 1, 0) != np.roll(points, -1, 0) - points).any(1)]


def _area(ring: np.ndarray) -> float:
    """Return a ring's area, whose sign tells an outline from a hole."""
    return float(np.sum(ring[:, 0] * np.roll(ring[:, 1], -1) - ring[:, 1] * np.roll(ring[:, 0], -1))) / 2
