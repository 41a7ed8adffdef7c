"""An image that has been found, and is read only when it is needed."""

import io
import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from fsl_fast._utils.errors import InputError, UnreadableImageError, listed
from fsl_fast.io.deep_images import Values, find_value_mapping, values_of
from fsl_fast.io.load_options import ValueMapping
from fsl_fast.io.opening import NO_MAPPING, SUFFIXES, deep_values, open_image, stored_size, upright
from fsl_fast.io.trees import Tree

SAMPLES = 48  # images that are looked at to choose a decoding
SIZE_SAMPLES = 8
MAPPING_SAMPLES = 512  # and to choose a value range
ALWAYS_8_BITS = (".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".avif", ".heic", ".heif")

Item = TypeVar("Item")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageFile:
    path: str  # as the user would type it; a zip counts as a folder
    read: Callable[[], bytes]
    is_file: bool = True

    @classmethod
    def of_file(cls, path: Path) -> "ImageFile":
        if not path.is_fifo():
            return cls(str(path), path.read_bytes)
        if is_image_name(path.name):  # nobody may ever write to it, unlike to /dev/stdin
            return cls.unreadable(str(path), f"{path} is a pipe, and no image file.")
        return cls(str(path), cache(path.read_bytes))

    @classmethod
    def unreadable(cls, path: str, message: str) -> "ImageFile":
        """It fails when it is read, like a broken one, which --skip-broken can then leave out."""
        return cls(path, partial(_refuse, message))

    @classmethod
    def in_tree(cls, tree: Tree, name: str) -> "ImageFile":
        return cls(tree.describe(name), partial(tree.read, name))

    @classmethod
    def in_memory(cls, name: str, image: Any) -> "ImageFile":
        """From a PIL image, an array or a tensor."""
        return cls(name, partial(_as_file, image, name), is_file=False)

    def content(self) -> bytes:
        try:
            return self.read()
        except OSError as error:
            raise UnreadableImageError(f"{self.path} cannot be read: {error.strerror or error}.") from error

    def open(self, min_size: int | None = None, value_mapping: ValueMapping = NO_MAPPING) -> Image.Image:
        return open_image(self.content(), self.path, min_size, value_mapping)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def warn_of_skipped(reasons: Sequence[str]) -> None:
    if reasons:
        warnings.warn(f"Images skipped: {len(reasons):,}. {listed(reasons, separator=' ')}", stacklevel=3)


def warn_of_losses(losses: Sequence[str]) -> None:
    if losses:
        more = f" Likewise for {len(losses) - 1:,} more images." * (len(losses) > 1)
        warnings.warn(losses[0] + more, stacklevel=3)


def value_mapping_of(files: Sequence[ImageFile], given: ValueMapping) -> ValueMapping:
    """Those that suit this set, as far as they are not `given`. It says what it has found."""

    def read(file: ImageFile) -> Values | None:
        with suppress(UnreadableImageError):  # it is named when it is embedded
            return deep_values(file.content(), file.path)
        return None

    files = [file for file in files if not file.path.lower().endswith(ALWAYS_8_BITS)]
    sample = spread_sample(files, MAPPING_SAMPLES)
    value_mapping, bands = find_value_mapping(((values, file.path) for file in sample if (values := read(file))), given)
    if value_mapping.value_range and not given.value_range:
        logger.info(
            "The images have over 8 bits. Black is %.8g and white %.8g; --value-range sets that",
            *value_mapping.value_range,
        )
    if value_mapping.bands and not given.bands:
        logger.info(
            "The images have %s bands or pages. %s are used; --bands sets that",
            bands,
            ",".join(map(str, value_mapping.bands)),
        )
    return value_mapping


def _refuse(message: str) -> bytes:
    raise UnreadableImageError(message)


def _as_file(image: Any, name: str) -> bytes:
    file, image = io.BytesIO(), image if isinstance(image, Image.Image) else _from_array(image, name)
    if isinstance(image, Image.Image) and not values_of(image):
        upright(image).save(file, "PPM")
    else:  # its range is the whole set's
        import tifffile

        values = np.asarray(image)
        tifffile.imwrite(
            file,
            values,
            photometric="rgb" if values.shape[2:] in ((3,), (4,)) else "minisblack",
            planarconfig="contig" if values.ndim == 3 else None,
            metadata=None,
        )
    return file.getvalue()


def _from_array(image: Any, name: str) -> Image.Image | np.ndarray:
    """An array if it has more than 8 bits a value."""
    image = image.float() if isinstance(image, Tensor) and image.is_floating_point() else image
    pixels = image.detach().cpu().numpy() if isinstance(image, Tensor) else np.asarray(image)
    if pixels.ndim == 3 and len(pixels) <= 4 < pixels.shape[2]:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim not in (2, 3) or not pixels.size or np.atleast_3d(pixels).shape[2] > 4:
        raise InputError(f"{name} has shape {pixels.shape}. An image is [H, W], [H, W, C] or [C, H, W].")
    is_float = pixels.dtype.kind in "fb"
    pixels, peak = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels, 1 if is_float else 255
    if pixels.dtype in (np.uint16, np.int16) and (
        pixels.dtype == np.uint16 or not 0 <= pixels.min() <= pixels.max() <= peak
    ):
        return pixels
    if pixels.dtype.kind not in "fbiu" or not 0 <= pixels.min() <= pixels.max() <= peak:
        raise InputError(f"{name} must hold floats from 0 to 1, or whole numbers from 0 to 255, not normalised ones.")
    pixels = pixels if pixels.dtype == np.uint8 else (pixels * (255 / peak)).round().astype(np.uint8)
    return Image.fromarray(pixels)


def open_tree(path: Path) -> Tree:
    """A folder that holds one zip, and no subfolders or images, stands for that zip."""
    tree = Tree(path)
    archives = [name for name in tree.names if name.lower().endswith(".zip")]
    if path.is_dir() and len(archives) == 1 and not any("/" in name or is_image_name(name) for name in tree.names):
        return Tree(path / archives[0])
    return tree


def spread_sample(items: Sequence[Item], count: int = SAMPLES) -> Sequence[Item]:
    """At most `count`, at even steps."""
    return items[:: -(-len(items) // count) or 1]


def sample_sizes(files: Sequence[ImageFile]) -> list[tuple[int, int]]:
    """The two sides of a few of them."""
    sizes = []
    for file in spread_sample(files, SIZE_SAMPLES):
        with suppress(UnreadableImageError):  # it is named when it is embedded
            sizes.append(stored_size(file.content()) or file.open().size)
    return sizes
