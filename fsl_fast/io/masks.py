"""Which images of a set are masks. Their names pick the candidates, and their pixels tell."""

import io
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from fsl_fast._utils.errors import InputError
from fsl_fast.io.image_files import spread_sample
from fsl_fast.io.opening import DECODER_ERRORS, open_image, stored_size

# Short hints must be whole words, where a capital starts a word too: "length" holds no "gt".
HINT = re.compile(
    r"(?i:masks?|label(?:ids|s)?|annot[a-z]*|segment[a-z]*|ground[-_ ]?truths?|trimaps?|mattes?)"
    r"|(?<![A-Za-z])(?i:gts?|segs?|anns?|lbls?|gtfine|gtcoarse|manual|targets?|truth)(?![a-z])"
    r"|(?<=[a-z])(?:GT|Seg)(?![a-z])"
)
PHOTO_WORD = re.compile(r"images?|imgs?|photos?")  # which a photo's name may have where its mask's has a hint
TWIN = "twin"  # the hint of x.png beside x.jpg
JPEG_SUFFIXES = ("jpg", "jpeg", "jfif")
SAMPLED_CANDIDATES = 16  # of those that are named alike; if they agree, the others are not opened
SAMPLED_PHOTOS = 8  # with which one candidate is compared
MAX_PARTNERS = 255  # images of one name among which those are sought
SAMPLED_SIDE = 256  # about as many rows and columns of an image are looked at
MAX_VALUES = 40  # in a mask; Cityscapes has 35 classes
MIN_EVEN_SHARE = 0.7  # of a mask's pixels that equal their neighbour
MAX_EDGE_SHARE = 0.03  # of a black and white mask's pixels that JPEG or resizing may have made grey


class Masks(NamedTuple):
    certain: list[str]
    doubtful: list[str]  # named and drawn as masks of photos, whose shape they do not have


class _Verdict(Enum):
    PHOTO = 0
    MASK = 1
    DOUBTFUL = 2


class _Look(NamedTuple):
    sides: tuple[int, int]  # the shorter first, since a photo may be turned by its EXIF tag
    is_flat: bool  # it is made of even areas in a handful of values


def find_masks(names: Sequence[str], read: Callable[[str], bytes]) -> Masks:
    """Return the masks among these images. `names` are paths with forward slashes, and `read` gives one's bytes."""
    judge = _Judge(names, read)
    named_alike = defaultdict(list)
    for name, hints in judge.hints.items():
        if hints:
            named_alike[hints, name.count("/"), _suffix(name)].append(name)

    found: dict[_Verdict, list[str]] = defaultdict(list)
    for group in named_alike.values():
        verdicts = {judge.verdict(name) for name in spread_sample(group, SAMPLED_CANDIDATES)}
        if len(verdicts) == 1:
            found[verdicts.pop()] += group
            continue
        for name in group:
            found[judge.verdict(name)].append(name)
    return Masks(sorted(found[_Verdict.MASK]), sorted(found[_Verdict.DOUBTFUL]))


class _Judge:
    """Compares a candidate with the photos that it may belong to, which are images with fewer hints in their paths."""

    def __init__(self, names: Sequence[str], read: Callable[[str], bytes]) -> None:
        self.hints = _hints_by_name(names)
        self._look = cache(lambda name: _look_at(name, read))
        self._photo_samples: dict[int, Sequence[str]] = {}

    def verdict(self, name: str) -> _Verdict:
        own = self._look(name)
        if own is None or not own.is_flat:
            return _Verdict.PHOTO
        # Where all photos have one name, as in 1/image.png and 1/mask.png, the folder finds the right one at once.
        partners = self._names_by_place[_place(name)]
        if not any(self._may_be_photo_of(partner, name) for partner in partners):
            partners = self._names_by_key[_key(name)]
        namesakes = self._photos_among(partners, name)
        # "x_mask" beside "x" says enough, even among drawings. A class folder called "mask" does not.
        has_own_hint = bool(HINT.search(_stem(name)))
        if has_own_hint and any(photo.sides == own.sides or not photo.is_flat for photo in namesakes):
            return _Verdict.MASK
        # So does masks/x beside images/x.
        counterparts = [partner for partner in partners[:MAX_PARTNERS] if _has_folder_of_photos(partner, name)]
        if any(photo.sides == own.sides for photo in self._photos_among(counterparts, name)):
            return _Verdict.MASK

        if namesakes:
            photos = [photo for photo in namesakes if not photo.is_flat]
            if any(_have_one_shape(own.sides, photo.sides) for photo in photos):
                return _Verdict.MASK
            return _Verdict.DOUBTFUL if photos and TWIN not in self.hints[name] else _Verdict.PHOTO

        of_same_number = self._photos_among(self._names_by_number[_number(name)], name)
        others = [*of_same_number, *self._photos_among(self._photo_sample(len(self.hints[name])), name)]
        if any(photo.sides == own.sides and not photo.is_flat for photo in others):
            return _Verdict.MASK
        return _Verdict.PHOTO

    def _may_be_photo_of(self, name: str, candidate: str) -> bool:
        return len(self.hints[name]) < len(self.hints[candidate])

    def _photos_among(self, names: Sequence[str], candidate: str) -> list[_Look]:
        photos = [name for name in spread_sample(names, MAX_PARTNERS) if self._may_be_photo_of(name, candidate)]
        # Every class may have a photo of that name. A mask's own is in folders that are named most like its own.
        folders = set(candidate.split("/")[:-1])
        photos.sort(key=lambda name: -len(folders.intersection(name.split("/"))))
        looks = map(self._look, photos[:SAMPLED_PHOTOS])
        return [look for look in looks if look is not None]

    def _photo_sample(self, hint_count: int) -> Sequence[str]:
        if hint_count not in self._photo_samples:
            photos = [name for name, hints in self.hints.items() if len(hints) < hint_count]
            self._photo_samples[hint_count] = spread_sample(photos, SAMPLED_PHOTOS)
        return self._photo_samples[hint_count]

    @cached_property
    def _names_by_place(self) -> dict[str, list[str]]:
        return self._names_by(_place)

    @cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        return self._names_by(_key)

    @cached_property
    def _names_by_number(self) -> dict[str, list[str]]:
        return self._names_by(_number)

    def _names_by(self, key: Callable[[str], str]) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self.hints:
            index[key(name)].append(name)
        return index


def _hints_by_name(names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return what in each path suggests a mask."""
    hints_of_folder = cache(HINT.findall)
    stem_counts = Counter(name.rpartition(".")[0] for name in names)
    hints_by_name = {}
    for name in names:
        without_suffix = name.rpartition(".")[0]
        folder, _, stem = without_suffix.rpartition("/")
        hints = [*hints_of_folder(folder), *HINT.findall(stem)]
        if stem_counts[without_suffix] > 1 and _suffix(name) not in JPEG_SUFFIXES:
            hints.append(TWIN)
            if _suffix(name) == "png":  # as the mask of x.tif or x.bmp, it needs one hint more than they have
                hints.append(TWIN)
        hints_by_name[name] = tuple(hints)
    return hints_by_name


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
    return _Look((min(sides), max(sides)), _is_flat(np.atleast_3d(sample)))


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


def _have_one_shape(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Return whether the sides are in the same ratio, since either image may have been scaled."""
    return abs(first[0] / first[1] - second[0] / second[1]) < 0.01


def _key(name: str) -> str:
    """Return what the names of a photo and of its mask share."""
    return _without_hints(_stem(name))


def _place(name: str) -> str:
    """Return what their whole paths share, if they are laid out alike."""
    folder = name.rpartition("/")[0]
    return f"{_without_hints(folder)}/{_key(name)}"


def _without_hints(text: str) -> str:
    return re.sub(r"[\W_]", "", PHOTO_WORD.sub("", HINT.sub("", text).lower()))


def _has_folder_of_photos(name: str, candidate: str) -> bool:
    """Return whether an image lies in a folder such as "images", which the candidate does not."""
    own_folders = set(name.lower().split("/")[:-1]) - set(candidate.lower().split("/")[:-1])
    return any(PHOTO_WORD.fullmatch(folder) for folder in own_folders)


def _number(name: str) -> str:
    """Return the first number in a file's name, or else the name."""
    match = re.search(r"0*(\d+)", _stem(name))
    return match[1] if match else name


def _stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0]


def _suffix(name: str) -> str:
    return name.rpartition(".")[2].lower()
