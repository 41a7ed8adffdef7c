"""What the paths of a set's images say about masks: which may be one, and whose."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache

from fsl_fast._utils.caching import cached_property

# From the words that mean nothing but masks to those that are mostly something else.
_CLEAR = (
    r"masks|gts?|gtfine|gtcoarse|ground[-_ ]?truths?|annotations?|segmentations?(?:class|object)?|trimaps?|labelids"
    r"|(?:train|val|test|seg|gt|binary)(?:annot|masks?)"
)
_LIKELY = rf"{_CLEAR}|mask|segs?"
_USUAL = rf"{_LIKELY}|labels?|lbls?|anns?|annots?|mattes?"
_POSSIBLE = rf"{_USUAL}|annotated|segment(?:s|ed)?|manual|targets?|truth"


def _whole_words(words: str) -> re.Pattern[str]:
    """Match whole words, where a capital starts a word too: "length" holds no "gt", and "unlabeled" no "label"."""
    return re.compile(rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{words})(?![a-z])")


CLEAR_WORD = _whole_words(_CLEAR)
LIKELY_WORD = _whole_words(_LIKELY)
USUAL_WORD = _whole_words(_USUAL)
HINT = _whole_words(_POSSIBLE)
PHOTO_WORD = re.compile(r"images?|imgs?|photos?")  # which a photo's name may have where its mask's has a hint
IMAGES_FOLDER = re.compile(r"images|imgs", re.IGNORECASE)
# Where an ending may have been added to a name. That is never within a number: 11.png is no mask of 1.png.
ENDING_START = re.compile(r"(?<=.)(?=[\W_])|(?<=\d)(?=[A-Za-z])|(?<=[a-z])(?=[A-Z]|mask$)")
PREFIX = re.compile(r"[^\W\d_]+[-_ ]")
TWIN = "twin"  # the hint of x.png beside x.jpg
ENDING = "ending"  # the hint of x_roi.png beside x.jpg
JPEG_SUFFIXES = ("jpg", "jpeg", "jfif")


class MaskNames:
    """The `hints` in each path of a set. An image may be the mask of one that has fewer."""

    def __init__(self, names: Sequence[str]) -> None:
        # The folders that all images lie in say nothing about any of them.
        self._start = len(posixpath.commonprefix(list(names)).rpartition("/")[0])
        self._indices: dict[Callable[[str], str], dict[str, list[str]]] = {}
        self._names = names
        self._hints_of_folder = cache(HINT.findall)
        self.hints = {name: self._hints(name) for name in names}

    def folders(self, name: str) -> list[str]:
        return name[self._start :].split("/")[:-1]

    def has_word(self, name: str, word: re.Pattern[str]) -> bool:
        return bool(word.search(name[self._start :]))

    def lies_in(self, name: str, word: re.Pattern[str]) -> bool:
        """Return whether the whole name of one of an image's folders is such a word."""
        return any(map(word.fullmatch, self.folders(name)))

    def may_be_photo_of(self, name: str, candidate: str) -> bool:
        return len(self.hints[name]) < len(self.hints[candidate])

    def namesakes(self, name: str) -> list[str]:
        """Return the images whose mask this one would be by its name. Those that lie nearest hide the others."""
        # Where all photos have one name, as in 1/image.png and 1/mask.png, the folder finds the right one at once.
        partners = [*self._alike(_place, name), *self._without_ending(name)]
        partners = [partner for partner in partners if self.may_be_photo_of(partner, name)]
        if partners or not self.has_word(name, HINT):
            return partners
        partners = [partner for partner in self._alike(_key, name) if self.may_be_photo_of(partner, name)]
        if partners or not self.has_word(name, LIKELY_WORD):
            return partners
        # 7_mask.png belongs to 7_sat.jpg beside it, and masks/7_a.png to images/7_b.png.
        has_own_folder = self.has_word(posixpath.dirname(name), CLEAR_WORD)
        numbered = self._alike(_numbers if has_own_folder else _folder_and_numbers, name)
        return [partner for partner in numbered if self.may_be_photo_of(partner, name)]

    def _hints(self, name: str) -> tuple[str, ...]:
        hints = [*self._hints_of_folder("/".join(self.folders(name))), *HINT.findall(stem_of(name))]
        if len(self._by_stem[_without_suffix(name)]) > 1 and not _is_jpeg(name):
            hints.append(TWIN)
            if suffix_of(name) == "png":  # as the mask of x.tif or x.bmp, it needs one hint more than they have
                hints.append(TWIN)
        if self._without_ending(name):
            hints.append(ENDING)
        return tuple(hints)

    def _without_ending(self, name: str) -> list[str]:
        """Return the images beside this one whose name is the start of its own."""
        path, stem = _without_suffix(name), stem_of(name)
        found = []
        for match in ENDING_START.finditer(stem):
            ending = stem[match.start() :]
            for other in self._by_stem.get(path.removesuffix(ending), ()):
                # x_2.jpg is one more shot of x.jpg, whereas x_2.png may mark its second object.
                is_numbered_shot = not re.search(r"[^\W\d_]", ending) and (_is_jpeg(name) or not _is_jpeg(other))
                if not is_numbered_shot:
                    found.append(other)
        return found

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        return _index(self._names, _without_suffix)

    def _alike(self, key: Callable[[str], str], name: str) -> list[str]:
        if key not in self._indices:
            self._indices[key] = _index(self._names, key)
        return self._indices[key][key(name)]


def copied_names(names: Sequence[str]) -> list[dict[str, str]]:
    """Return the groups of images that are each named after another, with that other. No word need call them masks.

    A group is a whole folder, such as roi/x.png for x.jpg elsewhere, or shares a prefix, as m_x.png beside x.jpg does.
    """
    by_stem, by_path = _index(names, stem_of), _index(names, _without_suffix)
    groups: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name in names:
        if _is_jpeg(name):
            continue
        folder, stem = name.rpartition("/")[0], stem_of(name)
        prefix = PREFIX.match(stem)
        beside = by_path.get(posixpath.join(folder, stem[prefix.end() :])) if prefix else None
        above = by_path.get(posixpath.join(folder.rpartition("/")[0], stem)) if folder else None
        if prefix and beside:
            groups[folder, prefix[0]][name] = beside[0]
        elif above:
            groups[folder, ""][name] = above[0]
        elif len(by_stem[stem]) == 2 and not stem.isdigit():  # a numbered drawing has a namesake in any other class
            first, second = by_stem[stem]
            groups[folder, ""][name] = second if first == name else first
    folder_sizes = Counter(name.rpartition("/")[0] for name in names)
    return [
        group
        for (folder, prefix), group in groups.items()
        if len(group) > 1 and (prefix or len(group) == folder_sizes[folder])
    ]


def with_namesakes(masks: Collection[str], photos: Iterable[str]) -> set[str]:
    """Return the masks that are named after one of these photos."""
    names = MaskNames([*masks, *photos])
    return {mask for mask in masks if any(name not in masks for name in names.namesakes(mask))}


def repeated_by_masks(rows: Iterable[tuple[str | None, str]], masks: Collection[str]) -> set[str]:
    """Return the masks that a table lists only along with their photos. Its `rows` are paths and their labels.

    Any other row is an example, since somebody has given it a label of its own.
    """
    paths_by_label = defaultdict(set)
    for path, label in rows:
        if path:
            paths_by_label[label].add(path)
    repeated = set()
    for paths in paths_by_label.values():
        own_masks = {path for path in paths if path in masks}
        if own_masks:
            repeated |= with_namesakes(own_masks, paths - own_masks)
    return repeated


def sought_by_name(images: Collection[str], masks: Collection[str]) -> list[str]:
    """Return the images that a table may mean by a bare name: all but the masks that share theirs with a photo."""
    taken = {stem_of(name).casefold() for name in images if name not in masks}
    return sorted(name for name in images if name not in masks or stem_of(name).casefold() not in taken)


def may_be_a_class(folder_name: str, masks: Iterable[str], photos: Collection[str], classes: Iterable[str]) -> bool:
    """Return whether a folder among the classes, all of whose images pass for masks, may be a class all the same."""
    if CLEAR_WORD.search(folder_name):
        return False
    if without_hints(folder_name) in set(map(without_hints, classes)) - {""}:  # cat_mask beside cat
        return False
    # Where files are merely numbered, a drawing has a namesake in any other class.
    trusts_numbers = USUAL_WORD.fullmatch(folder_name) or any(map(IMAGES_FOLDER.fullmatch, classes))
    photo_counts = Counter(map(_key, photos))
    return not all(photo_counts[key] == 1 and (trusts_numbers or not key.isdigit()) for key in map(_key, masks))


def photo_stems(stem: str) -> list[list[str]]:
    """Return the stems that the photo of a mask with this stem may have, in groups from the surest to the least."""
    bare = re.sub(r"[-_. ]+$|^[-_. ]+", "", HINT.sub("", stem))
    shortened = [stem[: match.start()] for match in ENDING_START.finditer(stem)]
    # An ending with a digit, as in x_2.png or x_day2.png, more likely tells of another photo.
    shortened = [start for start in shortened if not re.search(r"\d", stem[len(start) :])]
    prefix = PREFIX.match(stem)
    return [[stem], [bare], shortened[::-1], [stem[prefix.end() :]] if prefix else []]


def stem_of(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0]


def suffix_of(name: str) -> str:
    return name.rpartition(".")[2].lower()


def _is_jpeg(name: str) -> bool:
    return suffix_of(name) in JPEG_SUFFIXES


def _without_suffix(name: str) -> str:
    return name.rpartition(".")[0]


def _index(names: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    index = defaultdict(list)
    for name in names:
        index[key(name)].append(name)
    return index


def _numbers(name: str) -> str:
    """Return the numbers in a file's name, or else its path."""
    return " ".join(re.findall(r"0*(\d+)", stem_of(name))) or name


def _folder_and_numbers(name: str) -> str:
    return f"{posixpath.dirname(name)}/{_numbers(name)}"


def _key(name: str) -> str:
    """Return what the names of a photo and of its mask share."""
    return without_hints(stem_of(name))


def _place(name: str) -> str:
    """Return what their whole paths share, if they are laid out alike."""
    folder = name.rpartition("/")[0]
    return f"{without_hints(folder)}/{_key(name)}"


def without_hints(text: str) -> str:
    return re.sub(r"[\W_]", "", PHOTO_WORD.sub("", HINT.sub("", text).lower()))
