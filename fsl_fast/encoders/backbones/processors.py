"""How a Hugging Face image processor prepares a picture. Their settings mean different things, so it is measured."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from fsl_fast._utils.errors import InputError
from fsl_fast.encoders.backbones.library import preprocessing, processor_steps
from fsl_fast.io.decoding import Decoding

WIDTH, HEIGHT = 640, 480  # of the pictures that the processor is given
SAME_PIXELS = 0.5  # a mean difference in grey levels that is taken for none
MAX_DIFFERENCE = 4.0  # in grey levels: the most by which two libraries' filters may differ on average
INTERPOLATIONS = ("bicubic", "bilinear", "nearest", "lanczos")


def measured_steps(name: str, processor: Any) -> dict[str, Any]:
    """Return the `preprocessing` that gives this processor's pixels.

    That is what its settings say, if they give those pixels, and otherwise the nearest to what it is seen to do.
    """
    coarse = np.random.default_rng(0).integers(256, size=(HEIGHT // 16, WIDTH // 16, 3), dtype=np.uint8)
    picture = Image.fromarray(coarse).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
    processed = _process(processor, picture)
    best_steps = None
    best_difference = MAX_DIFFERENCE
    for steps in _candidates(processor, processed.shape):
        steps["decoding"]["floor"] = True
        difference = _difference(steps, picture, processed)
        if difference < SAME_PIXELS:
            return steps
        if difference < best_difference:
            best_steps = steps
            best_difference = difference
    if best_steps is None:
        raise InputError(
            f"The image processor of hf:{name} does more than resize, crop and normalise to a square, which fslfast "
            "cannot repeat. Embed the images with it yourself, and give the embeddings."
        )
    return best_steps


def _process(processor: Any, image: Image.Image) -> np.ndarray:
    return np.asarray(processor(images=image, return_tensors="pt")["pixel_values"][0], dtype=np.float64)


def _difference(steps: dict[str, Any], picture: Image.Image, processed: np.ndarray) -> float:
    """Return by how many grey levels these steps' pixels differ on average from the `processed` ones."""
    decoding = Decoding.of(steps["decoding"])
    if decoding.shape != processed.shape:
        return np.inf
    mean = np.reshape(steps["mean"], (-1, 1, 1))
    std = np.reshape(steps["std"], (-1, 1, 1))
    pixels = decoding.pixels(picture)
    if steps.get("bgr"):
        pixels = pixels[::-1]
    return float(abs(255 * (processed * std + mean) - pixels).mean())


def _candidates(processor: Any, shape: tuple[int, ...]) -> Iterator[dict[str, Any]]:
    """Yield the steps that a processor with outputs of this shape may take, the likeliest first."""
    try:
        stated = processor_steps(processor.to_dict())
    except (KeyError, TypeError, ValueError, AttributeError):
        stated = None
    if stated is not None:
        yield stated
    if len(shape) != 3 or shape[0] != 3 or shape[1] != shape[2]:
        return
    size = shape[1]
    mean, std, is_bgr = _measure_normalisation(processor, size)
    if stated is not None:
        yield stated | {"mean": mean.tolist(), "std": std.tolist(), "bgr": is_bgr}
    resized = _measure_resized_side(processor, size, mean, std)
    sides = sorted(range(max(size, resized - 3), resized + 4), key=lambda side: abs(side - resized))
    for side, fit, interpolation in product(sides, ("crop", "squash"), INTERPOLATIONS):
        yield preprocessing(size, side, interpolation, mean.tolist(), std.tolist(), fit) | {"bgr": is_bgr}


def _measure_normalisation(processor: Any, size: int) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the mean and deviation by which the processor normalises, and whether it puts blue first."""

    def output_for(colour: str) -> np.ndarray:
        # A crop that is larger than the picture has a black border, so the colour is read in the middle.
        return _process(processor, Image.new("RGB", (WIDTH, HEIGHT), colour))[:, size // 2, size // 2]

    black = output_for("black")
    std = 1 / (output_for("white") - black)
    mean = -black * std
    red_channel = ((output_for("red") - black) * std).argmax()
    return mean, std, bool(red_channel != 0)


def _measure_resized_side(processor: Any, size: int, mean: np.ndarray, std: np.ndarray) -> int:
    """Return about how long the shorter side is before the crop, which shows in a ramp from top to bottom."""
    ramp = Image.linear_gradient("L").resize((WIDTH, HEIGHT)).convert("RGB")
    brightness = _process(processor, ramp)[0].mean(1) * std[0] + mean[0]
    kept_share = np.polyfit(np.arange(size) / size, brightness, 1)[0]
    return round(size / np.clip(kept_share, 0.1, 1))
