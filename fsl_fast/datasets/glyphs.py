"""Generated stroke drawings: a data set that needs no files and no network."""

import torch
from torch import Tensor

from fsl_fast._utils.randomness import random_uniform, stream_key
from fsl_fast.datasets.images import Data, ImageSet
from fsl_fast.io.decoding import drawing_decoding

CLASSES = {"train": 600, "val": 50, "test": 100}
DRAWINGS = 20  # of each class
STROKES = 3  # in a drawing
POINTS = 48  # dabs of ink along a stroke
PEN_WIDTH = 0.04  # on a page that runs from −1 to 1


def load_glyphs(image_size: int | None = None) -> Data:
    splits = [split for split, count in CLASSES.items() for _ in range(count)]
    batches_of_classes = torch.arange(len(splits)).split(10)
    pixels = torch.cat([_draw(_strokes(classes), image_size or 28) for classes in batches_of_classes])
    names = [f"glyph{index:03d}" for index in range(len(splits))]
    images = ImageSet(pixels, names, [DRAWINGS] * len(splits))
    return Data("glyphs", "glyphs", images, splits, drawings=True, decoding=drawing_decoding(image_size))


def _strokes(classes: Tensor) -> Tensor:
    """Return the control points of these classes' drawings, as `[drawings, STROKES, 4, 2]`.

    A class is a few cubic curves, and each drawing wobbles them.
    """

    def noise(purpose: str, *shape: int) -> Tensor:
        return random_uniform(stream_key(purpose, 0), classes, torch.Size(shape).numel()).view(-1, *shape)

    points = 0.75 * noise("glyph", 1, STROKES, 4, 2) + 0.16 * noise("wobble", DRAWINGS, STROKES, 4, 2)
    slant = torch.eye(2) + 0.14 * noise("slant", DRAWINGS, 1, 2, 2)
    return (points @ slant + 0.1 * noise("shift", DRAWINGS, 1, 1, 2)).flatten(0, 1)


def _draw(controls: Tensor, size: int) -> Tensor:
    """Draw the curves with these control points, as `[drawings, 1, size, size]` uint8 images."""
    time = torch.linspace(0, 1, POINTS + 1)
    bezier = torch.stack([(1 - time) ** 3, 3 * (1 - time) ** 2 * time, 3 * (1 - time) * time**2, time**3], dim=1)
    curves = bezier @ controls
    # Weighing each dab by the path that it covers keeps the ink even, however fast the pen moves.
    lengths = curves.diff(dim=2).norm(dim=-1).flatten(1).unsqueeze(-1)
    pixels = (torch.arange(size) + 0.5) * (2 / size) - 1
    distances = (curves[:, :, 1:].flatten(1, 2).unsqueeze(-1) - pixels) / PEN_WIDTH
    across, down = distances.square_().clamp_(max=60).mul_(-0.5).exp_().unbind(2)  # the clamp avoids slow denormals
    ink = (down * lengths).mT @ across / (2 * PEN_WIDTH)
    return ink.clamp_(max=1).mul_(255).round_().to(torch.uint8).unsqueeze(1)
