"""An image that has been found, and is read only when it is needed."""

import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from fsl_fast._utils.errors import InputError, UnreadableImageError, listed
from fsl_fast.io.decoding import HEIF_SUFFIXES, SUFFIXES, open_image, upright
from fsl_fast.io.trees import Tree

SAMPLES = 48  # images that are looked at to choose a decoding


@dataclass(frozen=True)
class ImageFile:
    path: str  # as the user would type it; a zip counts as a folder
    read: Callable[[], bytes]
    is_file: bool = True

    @classmethod
    def of_file(cls, path: Path) -> "ImageFile":
        return cls(str(path), path.read_bytes)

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

    def open(self, min_size: int | None = None) -> Image.Image:
        return open_image(self.content(), self.path, min_size)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES + HEIF_SUFFIXES)


def warn_of_skipped(reasons: Sequence[str]) -> None:
    if reasons:
        warnings.warn(f"Images skipped: {len(reasons):,}. {listed(reasons, separator=' ')}", stacklevel=3)


def _as_file(image: Any, name: str) -> bytes:
    file = io.BytesIO()
    upright(image if isinstance(image, Image.Image) else _from_array(image, name)).save(file, "PPM")
    return file.getvalue()


def _from_array(image: Any, name: str) -> Image.Image:
    image = image.float() if isinstance(image, Tensor) and image.is_floating_point() else image
    pixels = image.detach().cpu().numpy() if isinstance(image, Tensor) else np.asarray(image)
    if pixels.ndim == 3 and len(pixels) <= 4 < pixels.shape[2]:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim not in (2, 3) or not pixels.size or np.atleast_3d(pixels).shape[2] > 4:
        raise InputError(f"{name} has shape {pixels.shape}. An image is [H, W], [H, W, C] or [C, H, W].")
    is_float = pixels.dtype.kind in "fb"
    peak = 1 if is_float else 65_535 if pixels.dtype == np.uint16 else 255
    if pixels.dtype.kind not in "fbiu" or not 0 <= pixels.min() <= pixels.max() <= peak:
        raise InputError(f"{name} must hold floats from 0 to 1, or whole numbers from 0 to 255, not normalised ones.")
    pixels = pixels if pixels.dtype == np.uint8 else (pixels * (255 / peak)).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def open_tree(path: Path) -> Tree:
    """A folder that holds one zip, and no subfolders or images, stands for that zip."""
    tree = Tree(path)
    archives = [name for name in tree.names if name.lower().endswith(".zip")]
    if path.is_dir() and len(archives) == 1 and not any("/" in name or is_image_name(name) for name in tree.names):
        return Tree(path / archives[0])
    return tree


def spread_sample(files: Sequence[ImageFile]) -> Sequence[ImageFile]:
    return files[:: -(-len(files) // SAMPLES)]
