"""From a picture to the pixels that a backbone takes."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import mean, median
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image, ImageOps

from fsl_fast._utils.errors import InputError, check_count
from fsl_fast.io.image_files import ImageFile, sample_sizes
from fsl_fast.io.load_options import ValueMapping
from fsl_fast.io.opening import LOSS, is_blank, open_image

DRAWING_SIZE, PHOTO_SIZE = 28, 84  # Omniglot's and miniImageNet's
THUMBNAIL = 64
MAX_SIZE = 4096
MUCH_LEFT_OUT = 0.4  # of a photo; the usual crop leaves out 0.23 of a square one, and 0.43 at 4:3
MAX_ASPECT_RATIO = 16  # of an image's sides; a longer one is cut before it is enlarged


class Decoded(NamedTuple):
    pixels: np.ndarray  # uint8, [channels, height, width]
    loss: str | None  # what has been lost of the file, if that is much
    size: tuple[int, int] = (0, 0)  # the photo's own height and width, which only patches need


@dataclass(frozen=True)
class DecodedFile(ImageFile):
    """A file that has already been decoded for the encoder that is about to take it."""

    decoded: Decoded = field(kw_only=True, compare=False)


@dataclass(frozen=True)
class Decoding:
    """How images of any size and kind become `[channels, size, size]`. A run stores its own."""

    size: int
    channels: int = 3
    ink: bool = False  # drawings: the background is made 0, and the ink 1
    fit: str = "crop"  # to a square: "crop", "pad" or "squash"
    crop: float = 1.0  # the fraction that is kept: of the shorter side, or with "squash" of both
    interpolation: str = "lanczos"
    value_mapping: ValueMapping = ValueMapping()  # noqa: RUF009  # it is frozen
    floor: bool = False  # an odd margin is rounded down, as Hugging Face does; otherwise to even, as torchvision does

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        return cls(
            **{key: x for key, x in stored.items() if key not in vars(ValueMapping())},
            value_mapping=ValueMapping.of(stored),
        )

    def as_json(self) -> dict[str, Any]:
        return self.shaping() | self.value_mapping.as_json() | ({"floor": True} if self.floor else {})

    def shaping(self) -> dict[str, Any]:
        """What tells one encoder from another. Two cameras may need two levels, and a pixel's shift is nothing."""
        return {key: x for key, x in asdict(self).items() if key not in ("value_mapping", "floor")}

    def with_value_mapping(self, value_mapping: ValueMapping) -> Self:
        return replace(self, value_mapping=value_mapping | self.value_mapping)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.size, self.size

    def __str__(self) -> str:
        kind = "drawings, ink made 1" if self.ink else "colour" if self.channels == 3 else "greyscale"
        return f"{self.size} px, {kind}" + f", {self.value_mapping}" * bool(self.value_mapping)

    def read(
        self, file: ImageFile, content: bytes | None = None, min_size: int | None = None
    ) -> tuple[np.ndarray, str | None]:
        """Its pixels, and what has been lost of the file if that is much."""
        image = open_image(file.content() if content is None else content, file.path, min_size, self.value_mapping)
        pixels, loss = self.pixels(image), image.info.get(LOSS)
        if not loss and is_blank(pixels.transpose(1, 2, 0)) and not is_blank(np.asarray(image), 32):
            loss = f"{file.path} is blank as the encoder sees it, though its file is not. Try --pad or --image-size."
        return pixels, loss

    def pixels(self, image: Image.Image) -> np.ndarray:
        """uint8, from what `upright` gives."""
        image = self._in_mode(image)
        resample, square = Image.Resampling[self.interpolation.upper()], (self.size, self.size)
        if self.fit == "crop":
            image = _middle(image, MAX_ASPECT_RATIO * min(image.size))
            shorter = int(self.size / self.crop + 1e-6)
            width, height = (shorter * side // min(image.size) for side in image.size)
            left, top = self._margin(width), self._margin(height)
            image = image.resize((width, height), resample).crop((left, top, left + self.size, top + self.size))
        elif self.fit == "pad":
            image = ImageOps.pad(_middle(image, self.size * min(image.size)), square, resample)
        else:
            side = int(self.size / self.crop + 1e-6)
            start = self._margin(side)
            image = image.resize((side, side), resample).crop((start, start, start + self.size, start + self.size))
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def stretched(self, image: Image.Image, height: int, width: int) -> np.ndarray:
        """As `pixels`, but the whole image at that size."""
        image = self._in_mode(image).resize((width, height), Image.Resampling[self.interpolation.upper()])
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def left_out(self, files: Sequence[ImageFile]) -> float:
        """The share of these photos that the crop cuts off, by a sample."""
        sizes = sample_sizes(files) if self.fit == "crop" or self.crop < 1 else []
        shown = [min(self.crop, 1) ** 2 * (min(size) / max(size) if self.fit == "crop" else 1) for size in sizes]
        return 1 - mean(shown or [1])

    def _in_mode(self, image: Image.Image) -> Image.Image:
        image = image.convert("L" if self.channels == 1 else "RGB")
        return ImageOps.invert(image) if self.ink and np.median(np.asarray(image)) > 127 else image

    def _margin(self, side: int) -> int:
        return (side - self.size) // 2 if self.floor else round((side - self.size) / 2)


def check_image_size(size: int | None) -> None:
    if size is not None:
        check_count("image_size", size)
        if size > MAX_SIZE:
            raise InputError(f"Images of {size} px would not fit in memory. Lower --image-size.")


def warn_of_crop(left_out: float, fix: str = "use --method patches") -> bool:
    """Whether it has warned."""
    if left_out > MUCH_LEFT_OUT:
        message = f"The encoder sees only the middle of these photos, and leaves out {left_out:.0%} of each."
        warnings.warn(f"{message} If something there matters, {fix}.", stacklevel=3)
    return left_out > MUCH_LEFT_OUT


def drawing_decoding(size: int | None = None) -> Decoding:
    return Decoding(size or DRAWING_SIZE, channels=1, ink=True, fit="pad")


def sample_of(image: Image.Image) -> Image.Image:
    """All that `suited_decoding` looks at. A few dozen whole photos would take gigabytes."""
    # The thumbnail of this is the thumbnail of the whole, since an odd factor keeps the middles of its pixels.
    return image if min(image.size) <= 3 * THUMBNAIL else _resized(image, 3 * THUMBNAIL)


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


def _middle(image: Image.Image, longest: int) -> Image.Image:
    left, top = (max(side - longest, 0) // 2 for side in image.size)
    return image.crop((left, top, image.width - left, image.height - top)) if left or top else image


def _thumbnail(image: Image.Image, mode: str) -> np.ndarray:
    return np.asarray(_resized(image, THUMBNAIL).convert(mode))


def _resized(image: Image.Image, side: int) -> Image.Image:
    return image.resize((side, side), Image.Resampling.NEAREST)
