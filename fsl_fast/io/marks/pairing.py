"""Which photo a file of marks belongs to, and whether the marks fit it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from os.path import normpath
from pathlib import Path

from fsl_fast._utils.errors import InputError, UnreadableImageError, listed
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.load_options import LoadOptions, ValueMapping
from fsl_fast.io.mask_names import HINT, photo_stems, without_hints
from fsl_fast.io.opening import upright_size

Size = tuple[int, int]  # width and height
Fit = tuple[int, int]  # how alike two names are, and then their folders; more is better


def pair(photos: Sequence[ImageFile], paths: Sequence[str], *, are_listed: bool = False) -> dict[int, int]:
    """Return, by the index of each photo that has marks, the index of their path. Refuse what is ambiguous.

    Paths that `are_listed` are those of the photos themselves, as a COCO file gives them.
    """
    index = _PhotoIndex(photos)
    claims: dict[Path, dict[int, Fit]] = defaultdict(dict)
    for number, path in enumerate(paths):
        fits = index.fits(_absolute(path), are_listed)
        best = [photo for photo, fit in fits.items() if fit == max(fits.values())]
        if len(best) > 1:
            raise InputError(
                f"{path} may be the marks of any of {listed([str(photo) for photo in best], 3)}. "
                "Give the photos different names, or put the marks into subfolders that are named like theirs."
            )
        if best:
            claims[best[0]][number] = fits[best[0]]

    pairs: dict[int, int] = {}
    for photo, fit_of in claims.items():
        numbers = [number for number, fit in fit_of.items() if fit == max(fit_of.values())]
        if len(numbers) > 1:
            rivals = listed([paths[number] for number in numbers], 3)
            raise InputError(f"Any of these may be the marks of {photo}: {rivals}. Keep one.")
        pairs |= dict.fromkeys(index.positions[photo], numbers[0])
    return pairs


def size_of(photo: ImageFile, options: LoadOptions) -> Size | None:
    """Return the size of the upright photo, or None for a broken one, which the encoder will refuse or skip."""
    one_band = ValueMapping(bands=(1,))  # any stack has a first band
    try:
        return upright_size(photo.content()) or photo.open(value_mapping=options.value_mapping | one_band).size
    except UnreadableImageError:
        return None


def check_fit(name: str, size: Size, photo: ImageFile, photo_size: Size | None) -> None:
    if photo_size is None or size == photo_size:
        return
    fix = "Draw the marks on the photo at its own size."
    if size == photo_size[::-1]:
        fix = "Marks must fit the upright photo, as its EXIF tag turns it. Turn them."
    raise InputError(
        f"{name} is for {size[0]} x {size[1]} pixels, but {photo.path} has {photo_size[0]} x {photo_size[1]}. {fix}"
    )


class _PhotoIndex:
    """Finds the photos that a path is named after."""

    def __init__(self, photos: Sequence[ImageFile]) -> None:
        self.positions = defaultdict(list)  # a photo may have been given twice
        for position, file in enumerate(photos):
            if file.is_file:
                self.positions[_absolute(file.path)].append(position)
        self._folders = {photo.parent.name.casefold() for photo in self.positions}
        self._by_stem, self._by_key = defaultdict(list), defaultdict(list)
        for photo in self.positions:
            self._by_stem[photo.stem.casefold()].append(photo)
            self._by_key[_key(photo.stem)].append(photo)

    def fits(self, path: Path, is_listed: bool) -> dict[Path, Fit]:
        """Return the photos whose names are most like this one, and how well each fits."""
        same, bare, *shortened = [
            [photo for stem in stems for photo in self._by_stem.get(stem.casefold(), ())]
            for stems in photo_stems(path.stem)
        ]
        if is_listed:
            exact = [photo for photo in same if photo.name == path.name]
            # Label Studio puts eight hex digits before the name of an upload.
            uploaded = self._by_stem.get(re.sub(r"^[0-9a-f]{8}-", "", path.stem).casefold(), [])
            groups = [exact, same, uploaded]
        else:
            groups = [same, bare, self._by_key.get(_key(path.stem), []), *shortened]
        for rank, group in enumerate(groups):
            photos = [photo for photo in group if not self._is_of_another_folder(path, photo)]
            if photos:
                return {photo: (-rank, _closeness(path, photo)) for photo in photos}
        return {}

    def _is_of_another_folder(self, path: Path, photo: Path) -> bool:
        """Return whether the folders speak against a pair, as for ground_truth/crack/0.png and test/good/0.png."""
        kind = path.parent.name
        if kind.casefold() in _folders_of(photo) or not without_hints(kind):
            return False
        is_mirrored = bool(HINT.search(path.parent.parent.name))
        if kind.casefold() in self._folders or (is_mirrored and photo.parent.name.casefold() == "good"):
            return True
        return is_mirrored and photo.parent.parent != path.parent.parent and (photo.parent.parent / kind).is_dir()


def _absolute(path: str) -> Path:
    """Return a path with no '..' in it. Links are not followed, since their targets may have other names."""
    return Path(normpath(Path(path).absolute()))


def _key(stem: str) -> tuple[str, ...]:
    """Return what img_1_2 and mask-1-2 share, and 12 does not."""
    return without_hints(stem), *re.findall(r"\d+", stem)


def _folders_of(path: Path) -> set[str]:
    return {folder.casefold() for folder in path.parent.parts}


def _closeness(path: Path, photo: Path) -> int:
    is_beside = path.parent == photo.parent
    has_same_kind = path.parent.name.casefold() == photo.parent.name.casefold()
    return len(_folders_of(path) & _folders_of(photo)) + has_same_kind + is_beside
