"""Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015), in the split of Vinyals et al. (2016)."""

import io
import logging
import os
import re
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fsl_fast._utils.errors import DataUnavailableError, InputError
from fsl_fast._utils.files import replacing
from fsl_fast.datasets.cache import cached, file_signature
from fsl_fast.datasets.images import Data, ImageSet
from fsl_fast.io.decoding import drawing_decoding
from fsl_fast.io.download import download
from fsl_fast.io.trees import Tree
from fsl_kernels.cache import cache_dir

URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
CHARACTERS = {"images_background": 964, "images_evaluation": 659}  # in each of the two parts
DRAWINGS = 20  # of each character
DRAWING_PATH = re.compile(r"(?:^|/)([^/]+/character\d+)/(\d+_\d+\.png)$")

VALIDATION_ALPHABETS = {"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"}
TEST_ALPHABETS = {
    "Kannada",
    "Keble",
    "Malayalam",
    "Manipuri",
    "Mongolian",
    "Old_Church_Slavonic_(Cyrillic)",
    "Oriya",
    "Sylheti",
    "Syriac_(Serto)",
    "Tengwar",
    "Tibetan",
    "ULOG",
}

logger = logging.getLogger(__name__)


def load_omniglot(image_size: int | None = None) -> Data:
    """Load Omniglot, and download any part of it that this machine lacks."""
    size = image_size or 28
    sources = {part: find_part(part) or _download_part(part) for part in CHARACTERS}
    files: list[Path] = []
    for source in sources.values():
        files += Tree(source).files() if source.is_dir() else [source]
    pixels, counts = cached(f"omniglot {size}", file_signature(files), lambda: _decode(sources, size))
    images = ImageSet(torch.from_numpy(pixels).unsqueeze(1), list(counts), list(counts.values()))
    splits = [split_of(name) for name in images.names]
    return Data("omniglot", "omniglot", images, splits, drawings=True, decoding=drawing_decoding(size))


def split_of(character: str) -> str:
    """Return the split of a character named `Alphabet/characterNN`."""
    alphabet, number = character.split("/character")
    if alphabet in TEST_ALPHABETS or (alphabet == "Gurmukhi" and int(number) >= 42):
        return "test"
    return "val" if alphabet in VALIDATION_ALPHABETS else "train"


def search_folders() -> list[Path]:
    """Return the folders in which Omniglot is looked for, in order. The last is where a download goes."""
    downloads = cache_dir() / "downloads" / "omniglot"
    if not os.environ.get("FSLFAST_DATA"):
        return [downloads]
    root = Path(os.environ["FSLFAST_DATA"]).expanduser()
    return [root / "omniglot", root / "omniglot-py", root / "omniglot" / "omniglot-py", root, downloads]


def find_part(part: str) -> Path | None:
    """Return the zip or the folder that holds one of the two parts, if this machine has it."""
    for folder in search_folders():
        for path in (folder / f"{part}.zip", folder / part):
            if path.exists():
                return path
    return None


def _download_part(part: str) -> Path:
    url = f"{URL}/{part}.zip"
    folders = search_folders()
    path = folders[-1] / f"{part}.zip"
    try:
        archive = download(url)
        with replacing(path) as partial:
            partial.write_bytes(archive)
            _read_part(part, partial, "the download")  # so that only a whole archive is kept
    except (InputError, OSError) as error:
        wanted = " and ".join(f"{name}.zip" for name in CHARACTERS)
        raise DataUnavailableError(
            f"Omniglot was not found, and {error}. Fetch {wanted} from {URL}/ and put them in {folders[0]}."
        ) from error
    return path


def _decode(sources: dict[str, Path], size: int) -> tuple[np.ndarray, dict[str, int]]:
    """Return the drawings, and how many of them each character has."""
    logger.info("Decoding Omniglot")
    drawings: dict[tuple[str, str], np.ndarray] = {}
    for part, source in sources.items():
        try:
            for name, content in _read_part(part, source, str(source)).items():
                drawings[name] = _pixels(content, size, f"{'/'.join(name)} in {source}")
        except InputError as error:
            raise InputError(f"Omniglot cannot be read: {error}. Replace it with {URL}/{part}.zip.") from error
    order = sorted(drawings)
    return np.stack([drawings[name] for name in order]), Counter(character for character, _ in order)


def _read_part(part: str, source: Path, label: str) -> dict[tuple[str, str], bytes]:
    """Return the content of each drawing's file, by its character and its file name.

    Copies that were zipped again are common, so the drawings are counted and no hash is checked.
    """
    files = {}
    try:
        with closing(Tree(source)) as tree:
            for name in tree.names:
                match = DRAWING_PATH.search(name)
                if match:
                    character, file_name = match.groups()
                    files[character, file_name] = tree.read(name)
    except InputError as error:
        raise InputError(f"{label} is not a whole zip archive") from error
    counts = Counter(character for character, _ in files)
    if list(counts.values()) != [DRAWINGS] * CHARACTERS[part]:
        raise InputError(
            f"{label} holds {len(files):,} drawings of {len(counts)} characters, "
            f"not {DRAWINGS} each of {CHARACTERS[part]}"
        )
    return files


def _pixels(content: bytes, size: int, label: str) -> np.ndarray:
    """Decode one drawing, as white ink on black."""
    try:
        # Greyscale first: Pillow resizes 1-bit images by nearest neighbour, whatever is asked for.
        image = Image.open(io.BytesIO(content)).convert("L")
    except (OSError, SyntaxError) as error:
        raise InputError(f"{label} is not a whole image") from error
    return 255 - np.asarray(image.resize((size, size), Image.Resampling.LANCZOS))
