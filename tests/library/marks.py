"""Photos of a woven surface, with marks planted at known places."""

from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = {"red": (255, 20, 20), "blue": (20, 20, 255)}


def surface(seed, size=(64, 64), mark=None, at=(0.5, 0.5), colour="red"):
    """`size` is (width, height), and `at` gives shares of the height and the width."""
    generator = np.random.default_rng(seed)
    y, x = np.mgrid[: size[1], : size[0]]
    weave = generator.uniform(105, 145) + 20 * np.sin(x / 2 + generator.uniform(0, 6)) * np.sin(y / 2)
    pixels = (weave[..., None] + generator.normal(0, 4, (*weave.shape, 3))).astype(np.uint8)
    if mark:
        top, left = (round(share * (side - mark)) for share, side in zip(at, weave.shape, strict=True))
        pixels[top : top + mark, left : left + mark] = COLOURS[colour]
    return Image.fromarray(pixels)


def write(folder, seeds, **how):
    """A mark lies at random unless it is placed."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        surface(seed, **{"at": np.random.default_rng(seed).random(2)} | how).save(f"{folder}/{seed:03}.png")
    return folder


def write_classes(folder, start, count, **how):
    for number, colour in enumerate(COLOURS):
        write(
            f"{folder}/{colour}",
            range(start + 100 * number, start + 100 * number + count),
            mark=8,
            colour=colour,
            **how,
        )
    return folder


def distance_to(heat, at, mark):
    """From the hottest pixel to the mark's middle, in pixels."""
    middle = [share * (side - mark) + mark / 2 for share, side in zip(at, heat.shape, strict=True)]
    return np.abs(np.array(np.unravel_index(heat.argmax(), heat.shape)) - middle).max()
