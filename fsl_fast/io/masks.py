"""Which images of a set are masks. Their names pick the candidates, and their pixels tell."""

import io
import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from fsl_fast._utils.errors import InputError
from fsl_fast.io.image_files import spread_sample
from fsl_fast.io.mask_names import (
    CLEAR_WORD,
    IMAGES_FOLDER,
    LIKELY_WORD,
    TWIN,
    USUAL_WORD,
    MaskNames,
    copied_names,
    stem_of,
    suffix_of,
)
from fsl_fast.io.opening import DECODER_ERRORS, open_image, stored_size

SAMPLED_CANDIDATES = 16  # of those that are named alike; if they agree, the others may not need to be opened
SAMPLED_PHOTOS = 8  # with which one candidate is compared
MAX_PARTNERS = 255  # images of one name among which those are sought
SAMPLED_SIDE = 256  # about as many rows and columns of an image are looked at
MAX_VALUES = 40  # in a mask; Cityscapes has 35 classes
MIN_EVEN_SHARE = 0.7  # of a mask's pixels that equal their neighbour
MAX_EDGE_SHARE = 0.03  # of a black and white mask's pixels that JPEG or resizing may have made grey
MIN_SOFT_EVEN_SHARE = 0.5  # of the pixels of a mask with soft edges that equal two neighbours
MIN_AREA_SHARE = 0.001  # of its pixels that a colour needs to count as an area's
COLOUR_TOLERANCE = 16  # by which JPEG or resizing may have moved an area's colour
EDGE_RADIUS = 7  # of a window that is wider than any soft edge
MAX_WINDOW_SHARE = 0.7  # of such a window that edges may fill


class Masks(NamedTuple):
    certain: list[str]
    doubtful: list[str]  # named and drawn as masks, but without a photo that they fit
    uncalled: list[str]  # drawn as masks and named after photos that they fit, but no known word calls them masks


class _Verdict(Enum):
    PHOTO = 0
    MASK = 1
    DOUBTFUL = 2


class _Look(NamedTuple):
    sides: tuple[int, int]  # the shorter first, since a photo may be turned by its EXIF tag
    is_flat: bool  # it is made of even areas in a handful of values


def find_masks(names: Sequence[str], read: Callable[[str], bytes]) -> Masks:
    """Return the masks among these images. `names` are paths with forward slashes, and `read` gives one's bytes."""
    mask_names = MaskNames(names)
    judge = _Judge(mask_names, read)
    named_alike = defaultdict(list)
    for name, hints in mask_names.hints.items():
        if hints:
            named_alike[hints, name.count("/"), suffix_of(name)].append(name)

    found: dict[_Verdict, list[str]] = defaultdict(list)
    for group in named_alike.values():
        verdicts = {judge.verdict(name) for name in spread_sample(group, SAMPLED_CANDIDATES)}
        if verdicts == {_Verdict.PHOTO}:
            continue
        for name in group:
            # No file is left out unseen, unless its own path calls it the mask of an image that is there.
            if verdicts == {_Verdict.MASK} and mask_names.has_word(name, LIKELY_WORD) and mask_names.namesakes(name):
                found[_Verdict.MASK].append(name)
            else:
                found[judge.verdict(name)].append(name)

    uncalled: list[str] = []
    judged = {*found[_Verdict.MASK], *found[_Verdict.DOUBTFUL]}
    for photo_of in copied_names([name for name in names if name not in judged]):
        if all(judge.fits(name, photo_of[name]) for name in spread_sample(list(photo_of), SAMPLED_CANDIDATES)):
            uncalled += photo_of
    return Masks(sorted(found[_Verdict.MASK]), sorted(found[_Verdict.DOUBTFUL]), sorted(uncalled))


class _Judge:
    """Compares a candidate with the photos that it may belong to."""

    def __init__(self, names: MaskNames, read: Callable[[str], bytes]) -> None:
        self._names = names
        self._look = cache(lambda name: _look_at(name, read))
        self._photo_sample = cache(self._sample_photos)
        self._is_all_flat = cache(self._holds_only_flat_images)
        self._names_by_folder = defaultdict(list)
        for name in names.hints:
            self._names_by_folder[posixpath.dirname(name)].append(name)

    def verdict(self, name: str) -> _Verdict:
        own = self._look(name)
        if own is None or not own.is_flat:
            return _Verdict.PHOTO
        namesakes = self._looks(self._names.namesakes(name), name)
        photos = [look for look in namesakes.values() if not look.is_flat]
        if photos:
            return self._beside_photos(name, own, photos)
        if namesakes:
            return self._beside_drawings(name, [other for other, look in namesakes.items() if look.sides == own.sides])
        return self._without_namesake(name, own)

    def fits(self, name: str, photo: str) -> bool:
        """Return whether an image is flat, and has the size of a photo that is not."""
        own = self._look(name)
        return own is not None and own.is_flat and self._look(photo) == _Look(own.sides, is_flat=False)

    def _beside_photos(self, name: str, own: _Look, photos: list[_Look]) -> _Verdict:
        if any(photo.sides == own.sides for photo in photos):
            return _Verdict.MASK
        # A mask may have been scaled, but then its path must say more.
        stem = stem_of(name)
        if LIKELY_WORD.search(stem) and not LIKELY_WORD.match(stem):
            return _Verdict.MASK
        is_called_mask = self._names.has_word(name, LIKELY_WORD) or self._names.lies_in(name, USUAL_WORD)
        if any(_have_one_shape(own.sides, photo.sides) for photo in photos):
            is_named_after = TWIN in self._names.hints[name] or USUAL_WORD.search(stem)
            return _Verdict.MASK if is_called_mask or is_named_after else _Verdict.PHOTO
        return _Verdict.DOUBTFUL if is_called_mask else _Verdict.PHOTO

    def _beside_drawings(self, name: str, drawings: list[str]) -> _Verdict:
        """Judge an image whose namesakes are as flat as it is, so that only the paths can tell."""
        names, stem = self._names, stem_of(name)
        if names.lies_in(name, LIKELY_WORD) and any(names.lies_in(other, IMAGES_FOLDER) for other in drawings):
            return _Verdict.MASK
        for other in drawings:
            has_mask_ending = stem.startswith(stem_of(other)) and LIKELY_WORD.search(stem.removeprefix(stem_of(other)))
            is_in_mirror = names.lies_in(name, CLEAR_WORD) and names.folders(name)[-1:] == names.folders(other)[-1:]
            if has_mask_ending or is_in_mirror:
                return _Verdict.DOUBTFUL
        return _Verdict.PHOTO

    def _without_namesake(self, name: str, own: _Look) -> _Verdict:
        is_in_mask_folder = self._names.lies_in(name, USUAL_WORD)
        is_called_mask = self._names.has_word(name, CLEAR_WORD)
        if not is_in_mask_folder and not is_called_mask:
            return _Verdict.PHOTO
        others = self._looks(self._photo_sample(len(self._names.hints[name])), name)
        if not any(look.sides == own.sides and not look.is_flat for look in others.values()):
            return _Verdict.PHOTO
        if is_in_mask_folder and self._is_all_flat(posixpath.dirname(name)):
            return _Verdict.MASK
        return _Verdict.DOUBTFUL if is_called_mask else _Verdict.PHOTO

    def _holds_only_flat_images(self, folder: str) -> bool:
        return all(look is None or look.is_flat for look in map(self._look, self._names_by_folder[folder]))

    def _looks(self, names: Sequence[str], candidate: str) -> dict[str, _Look]:
        # Every class may have a photo of that name. A mask's own is in folders that are named most like its own.
        folders = set(candidate.split("/")[:-1])
        nearest = sorted(
            spread_sample(names, MAX_PARTNERS), key=lambda name: -len(folders.intersection(name.split("/")))
        )
        looks = {name: self._look(name) for name in nearest[:SAMPLED_PHOTOS]}
        return {name: look for name, look in looks.items() if look is not None}

    def _sample_photos(self, hint_count: int) -> Sequence[str]:
        photos = [name for name, hints in self._names.hints.items() if len(hints) < hint_count]
        return spread_sample(photos, SAMPLED_PHOTOS)


def _look_at(name: str, read: Callable[[str], bytes]) -> _Look | None:
    """Return an image's size and whether it is flat, or None if it cannot be read."""
    try:
        content = read(name)
        pixels = _values(content, name)
    except (InputError, OSError):  # it is named when it is embedded
        return None
    height, width = pixels.shape[:2]
    sides = stored_size(content) or (width, height)
    sample = pixels[:: max(height // SAMPLED_SIDE, 1), :: max(width // SAMPLED_SIDE, 1)]
    sample = np.atleast_3d(sample)
    return _Look((min(sides), max(sides)), _is_flat(sample) or _is_flat_with_soft_edges(sample))


def _values(content: bytes, name: str) -> np.ndarray:
    """Return an image's pixels. Deep grey ones keep their values, of which 8 bits would leave a dim photo only few."""
    picture = open_image(content, name, SAMPLED_SIDE)  # which also checks the limits on its size
    with suppress(*DECODER_ERRORS), Image.open(io.BytesIO(content), formats=("PNG", "TIFF")) as image:
        if image.mode.startswith(("I", "F")):
            return np.asarray(image)
    return np.asarray(picture)


def _is_flat(pixels: np.ndarray) -> bool:
    """Return whether `[H, W, C]` is made of even areas in a handful of values."""
    equals_neighbour = (pixels[:, 1:] == pixels[:, :-1]).all(axis=2)
    if not equals_neighbour.size or equals_neighbour.mean() < MIN_EVEN_SHARE:
        return False
    starts_of_runs = np.concatenate([pixels[:, 0], pixels[:, 1:][~equals_neighbour]])
    if len(np.unique(starts_of_runs, axis=0)) <= MAX_VALUES:
        return True
    if pixels.dtype != np.uint8:
        return False
    dark, bright = (pixels < 32).mean(), (pixels >= 224).mean()
    edges = 1 - dark - bright
    return bool(min(dark, bright) > 0 and edges <= min(MAX_EDGE_SHARE, 2 * dark, 2 * bright))


def _is_flat_with_soft_edges(pixels: np.ndarray) -> bool:
    """Return whether `[H, W, C]` is made of even areas, with other colours only in thin lines such as their edges."""
    if pixels.dtype != np.uint8 or min(pixels.shape[:2]) <= 2 * EDGE_RADIUS:
        return False
    inner = pixels[:-1, :-1]
    is_even = ((inner == pixels[1:, :-1]) & (inner == pixels[:-1, 1:])).all(axis=2)
    if is_even.mean() < MIN_SOFT_EVEN_SHARE:
        return False
    colours, counts = np.unique(inner[is_even], axis=0, return_counts=True)
    is_common = counts >= MIN_AREA_SHARE * is_even.size
    if is_common.sum() > MAX_VALUES:
        return False

    area_colours: list[np.ndarray] = []
    is_stray = np.ones(pixels.shape[:2], dtype=bool)
    for colour in colours[is_common][np.argsort(-counts[is_common])].astype(np.int16):
        # Close colours count once, or the steps of a smooth gradient would pass for areas.
        if all(np.abs(colour - other).max() > 3 * COLOUR_TOLERANCE for other in area_colours):
            area_colours.append(colour)
            is_stray &= np.abs(pixels - colour).max(axis=2) > COLOUR_TOLERANCE
    stray_shares = Image.fromarray(is_stray).convert("L").filter(ImageFilter.BoxBlur(EDGE_RADIUS))
    # A photo of low contrast has no stray colours, but neither has it a second area, or an edge.
    has_edges = len(area_colours) > 1 or np.ptp(pixels, axis=(0, 1)).max() > 6 * COLOUR_TOLERANCE
    return bool(has_edges and np.asarray(stray_shares).max() <= 255 * MAX_WINDOW_SHARE)


def _have_one_shape(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Return whether the sides are in the same ratio, since either image may have been scaled."""
    return abs(first[0] / first[1] - second[0] / second[1]) < 0.01
