"""From an image file to the pixels that a backbone takes."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import median

import numpy as np
from PIL import Image, ImageOps

from fsl_fast._utils.errors import InputError, UnreadableImageError, check_count

HEIF_SUFFIXES = (".heic", ".heif")
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif")
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")  # not EPS, which Pillow would run
DRAWING_SIZE, PHOTO_SIZE = 28, 84  # Omniglot's and miniImageNet's
MAX_SIZE = 4096
MAX_ASPECT_RATIO = 16  # of an image's sides; a longer one is cut before it is enlarged


@dataclass(frozen=True)
class Decoding:
    """How images of any size and kind become `[channels, size, size]`. A run stores its own."""

    size: int
    channels: int = 3
    ink: bool = False  # drawings: the background is made 0, and the ink 1
    fit: str = "crop"  # to a square: "crop", "pad" or "squash"
    crop: float = 1.0  # the fraction of the shorter side that a crop keeps
    interpolation: str = "lanczos"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.size, self.size

    def __str__(self) -> str:
        kind = "drawings, ink made 1" if self.ink else "colour" if self.channels == 3 else "greyscale"
        return f"{self.size} px, {kind}"

    def pixels(self, image: Image.Image) -> np.ndarray:
        """uint8, from what `upright` gives."""
        image = image.convert("L" if self.channels == 1 else "RGB")
        if self.ink and np.median(np.asarray(image)) > 127:
            image = ImageOps.invert(image)
        resample, square = Image.Resampling[self.interpolation.upper()], (self.size, self.size)
        if self.fit == "crop":
            image = _middle(image, MAX_ASPECT_RATIO * min(image.size))
            shorter = int(self.size / self.crop + 1e-6)
            width, height = (shorter * side // min(image.size) for side in image.size)
            left, top = round((width - self.size) / 2), round((height - self.size) / 2)
            image = image.resize((width, height), resample).crop((left, top, left + self.size, top + self.size))
        elif self.fit == "pad":
            image = ImageOps.pad(_middle(image, self.size * min(image.size)), square, resample)
        else:
            image = image.resize(square, resample)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def check_image_size(size: int | None) -> None:
    if size is not None:
        check_count("image_size", size)
        if size > MAX_SIZE:
            raise InputError(f"Images of {size} px would not fit in memory. Lower --image-size.")


def drawing_decoding(size: int | None = None) -> Decoding:
    return Decoding(size or DRAWING_SIZE, channels=1, ink=True, fit="pad")


def suited_decoding(samples: Sequence[Image.Image], size: int | None = None) -> Decoding:
    """For a backbone with no preprocessing of its own, from a look at some of the images."""
    is_grey = all((np.ptp(_thumbnail(image, "RGB"), axis=2) > 16).mean() < 0.01 for image in samples)
    if is_grey and are_drawings(samples):
        return drawing_decoding(size)
    return Decoding(size or min(PHOTO_SIZE, int(median(min(image.size) for image in samples))), 1 if is_grey else 3)


def are_drawings(samples: Sequence[Image.Image]) -> bool:
    """Whether most are a white or a black page with few middle tones, in ink of any colour."""

    def is_drawing(grey: np.ndarray) -> bool:
        return bool(max((grey > 220).mean(), (grey < 35).mean()) > 0.65 and ((grey > 70) & (grey < 185)).mean() < 0.1)

    return 2 * sum(is_drawing(_thumbnail(image, "L")) for image in samples) > len(samples)


def open_image(content: bytes, name: str, min_size: int | None = None) -> Image.Image:
    """With `min_size`, a JPEG may be decoded at a fraction of its size, which is faster but not exact."""
    Image.init()
    is_heif = content[4:8] == b"ftyp" and content[8:12] in (b"heic", b"heix", b"hevc", b"heim", b"heis")
    if (is_heif or name.lower().endswith(HEIF_SUFFIXES)) and not _reads_heif():
        raise UnreadableImageError(f"{name} is a HEIC photo. To read it: pip install pillow-heif")
    try:
        image = Image.open(io.BytesIO(content), formats=[kind for kind in FORMATS if kind in Image.OPEN])
        if min_size:
            image.draft(None, (min_size, min_size))
        image.load()
        return upright(image)
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise UnreadableImageError(f"{name} has over {limit:,} pixels. Scale it down.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UnreadableImageError(f"{name} is not a whole image. Replace or remove it.") from error


def upright(image: Image.Image) -> Image.Image:
    """As a viewer shows it, in mode L or RGB: turned by its EXIF orientation, in 8 bits, and lying on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image).clip(0, 65_535) / 257).round().astype(np.uint8))
    if image.mode == "F" and np.nanmax(np.asarray(image)) <= 1:
        image = image.point(lambda value: value * 255 + 0.5)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def _middle(image: Image.Image, longest: int) -> Image.Image:
    left, top = (max(side - longest, 0) // 2 for side in image.size)
    return image.crop((left, top, image.width - left, image.height - top)) if left or top else image


def _thumbnail(image: Image.Image, mode: str) -> np.ndarray:
    return np.asarray(image.resize((64, 64), Image.Resampling.NEAREST).convert(mode))


@cache
def _reads_heif() -> bool:
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True
