"""How a Hugging Face image processor prepares a picture. Their settings mean different things, so it is measured."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from fsl_fast._utils.errors import InputError
from fsl_fast.encoders.backbones.library import preprocessing, processor_steps
from fsl_fast.io.decoding import Decoding

WIDTH, HEIGHT = 640, 480
# Mean differences in grey levels: what is taken for the same, and the most that two libraries' filters may differ by.
SAME, NEAR = 0.5, 4.0


def measured_steps(name: str, processor: Any) -> dict[str, Any]:
    """As its settings say, if that gives its pixels; otherwise the nearest of what it is seen to do."""

    def process(image: Image.Image) -> np.ndarray:
        return np.asarray(processor(images=image, return_tensors="pt")["pixel_values"][0], dtype=np.float64)

    coarse = np.random.default_rng(0).integers(256, size=(HEIGHT // 16, WIDTH // 16, 3), dtype=np.uint8)
    picture = Image.fromarray(coarse).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
    theirs, tried = process(picture), []
    for steps in _candidates(processor, process, theirs.shape):
        steps["decoding"]["floor"] = True
        decoding = Decoding.of(steps["decoding"])
        if decoding.shape == theirs.shape:
            mean, std = (np.reshape(steps[key], (-1, 1, 1)) for key in ("mean", "std"))
            ours = decoding.pixels(picture)[:: -1 if steps.get("bgr") else 1]
            tried.append((float(abs(255 * (theirs * std + mean) - ours).mean()), steps))
            if tried[-1][0] < SAME:
                break
    gap, steps = min(tried, key=lambda pair: pair[0], default=(np.inf, {}))
    if not gap < NEAR:
        raise InputError(
            f"The image processor of hf:{name} does more than resize, crop and normalise to a square, which fslfast "
            "cannot repeat. Embed the images with it yourself, and give the embeddings."
        )
    return steps


def _candidates(
    processor: Any, process: Callable[[Image.Image], np.ndarray], shape: tuple[int, ...]
) -> Iterator[dict[str, Any]]:
    stated = []
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        stated.append(processor_steps(processor.to_dict()))
    yield from stated
    if len(shape) != 3 or shape[0] != 3 or shape[1] != shape[2]:
        return
    size = shape[1]  # a crop that is larger than the picture has a black border, so colours are read in the middle
    plain = (Image.new("RGB", (WIDTH, HEIGHT), colour) for colour in ("black", "white", "red"))
    black, white, red = (process(image)[:, size // 2, size // 2] for image in plain)
    std = 1 / (white - black)
    mean, is_bgr = -black * std, bool(((red - black) * std).argmax())
    yield from (steps | {"mean": mean.tolist(), "std": std.tolist(), "bgr": is_bgr} for steps in stated)
    # The share of the height that is kept shows in a ramp from top to bottom.
    ramp = process(Image.linear_gradient("L").resize((WIDTH, HEIGHT)).convert("RGB"))[0].mean(1) * std[0] + mean[0]
    resized = round(size / np.clip(np.polyfit(np.arange(size) / size, ramp, 1)[0], 0.1, 1))
    sides = sorted(range(max(size, resized - 3), resized + 4), key=lambda side: abs(side - resized))
    for side, fit, kind in product(sides, ("crop", "squash"), ("bicubic", "bilinear", "nearest", "lanczos")):
        yield preprocessing(size, side, kind, mean.tolist(), std.tolist(), fit) | {"bgr": is_bgr}
