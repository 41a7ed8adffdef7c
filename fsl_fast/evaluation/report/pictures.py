"""Pictures to be held inside an HTML page, within a budget of bytes."""

import base64
import io
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from PIL import Image

MAX_SIDE = 1024  # in pixels, of a square picture; a long one may have the same area
MIN_SIDE = 32
QUALITY = 75
FINE_QUALITY = 90  # where there are bytes to spare, since the lower one smooths faint marks away
BYTES_PER_PIXEL = 0.2  # of an ordinary photo at the lower quality


@dataclass(frozen=True, eq=False)
class Shown:
    """An image on the page. It is opened only when the page is written."""

    name: str
    label: str | None  # the true one
    open: Callable[[int], Image.Image] | None  # takes the least size that will do


def data_urls(shares: Mapping[Shown, float], budget: int) -> list[str | None]:
    """Return each image as a data URL, or None if it cannot be opened. They divide `budget` bytes by their shares."""
    total = sum(shares.values())
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(lambda image: _data_url(image, budget * shares[image] / total), shares))


def _data_url(image: Shown, max_length: float) -> str | None:
    if image.open is None:
        return None
    max_bytes = max_length * 3 / 4  # base 64 takes four characters for three bytes
    side = min(max(round(math.sqrt(max_bytes / BYTES_PER_PIXEL)), MIN_SIDE), MAX_SIDE)
    try:
        picture = image.open(side)
    except (OSError, ValueError):  # the file may have gone or changed since it was embedded
        return None
    picture.thumbnail((2 * side, 2 * side))
    has_room = 2 * BYTES_PER_PIXEL * min(picture.width * picture.height, side**2) < max_bytes
    content = _webp(picture, side, FINE_QUALITY if has_room else QUALITY)
    while len(content) > max_bytes and side > MIN_SIDE:  # fine grain takes more bytes than was reckoned
        side = min(side, math.isqrt(picture.width * picture.height))
        side = max(int(0.95 * side * math.sqrt(max_bytes / len(content))), MIN_SIDE)
        content = _webp(picture, side, QUALITY)
    return "data:image/webp;base64," + base64.b64encode(content).decode()


def _webp(picture: Image.Image, side: int, quality: int) -> bytes:
    """Return the picture as WebP, with no more pixels than a square of that side."""
    scale = side / math.sqrt(picture.width * picture.height)
    if scale < 1:
        picture = picture.resize((max(round(scale * picture.width), 1), max(round(scale * picture.height), 1)))
    file = io.BytesIO()
    picture.save(file, "WEBP", quality=quality, method=2)
    return file.getvalue()
