"""The training, validation and test parts of a set, as the names of its folders and files give them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

SPLIT_SPELLINGS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
SPLIT_WORDS = {word: split for split, words in SPLIT_SPELLINGS.items() for word in words}
FILLER = r"images?|imgs?|photos|dataset|set|data|split"  # words that say nothing about a class
SPLIT_WORD = re.compile(rf"({'|'.join(SPLIT_WORDS)})(?:{FILLER})?")

# The parts that serve a purpose, of which the first that a set has is taken.
FOR_SUPPORT = ("train", "val")
FOR_CALIBRATION = ("val", "train")
FOR_TEST = ("test", "val")


class SplitName(NamedTuple):
    split: str
    rest: tuple[str, ...]  # the other words, such as "seg" of "seg_train" and "station" of "train station"


def parse_split_name(name: str) -> SplitName | None:
    """Return the split that a name mentions, or None unless it mentions just one."""
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    matches = {word: SPLIT_WORD.fullmatch(word) for word in words}
    splits = {SPLIT_WORDS[match[1]] for match in matches.values() if match}
    if len(splits) != 1:
        return None
    rest = [word for word in words if not matches[word] and not re.fullmatch(FILLER, word)]
    return SplitName(splits.pop(), tuple(rest))


def is_split_name(name: str) -> bool:
    """Return whether a name says nothing but a split, as `val`, `train2017` and `test_images` do."""
    parsed = parse_split_name(name)
    return parsed is not None and not parsed.rest


def split_of_file(name: str) -> str | None:
    """Return the split that a table's name mentions, or else the nearest of its folders that is a split."""
    path = PurePosixPath(name)
    parsed = parse_split_name(path.stem)
    if parsed:
        return parsed.split
    for folder in reversed(path.parent.parts):
        parsed = parse_split_name(folder)
        if parsed and not parsed.rest:
            return parsed.split
    return None


def split_folders(folders: Iterable[str]) -> dict[str, tuple[str, int]]:
    """Return, for each of these folders that is a split or lies in one, that split and the level of its folder.

    Folders are splits if they lie side by side and differ only in the split that they name. So "train" beside "car"
    is a class, and so is "train station" beside "test tube".
    """
    mentions = defaultdict(list)
    splits_side_by_side = defaultdict(set)
    for folder in set(folders):
        parts = folder.split("/")
        for level, part in enumerate(parts):
            parsed = parse_split_name(part)
            if parsed:
                mentions[folder].append((level, parsed))
                splits_side_by_side[tuple(parts[:level]), parsed.rest].add(parsed.split)
    patterns = {(len(parent), rest) for (parent, rest), splits in splits_side_by_side.items() if len(splits) > 1}

    found: dict[str, tuple[str, int]] = {}
    for folder, own_mentions in mentions.items():
        for level, parsed in own_mentions:
            if (level, parsed.rest) in patterns:
                found.setdefault(folder, (parsed.split, level))
    return found


def splits_of_images(names: Iterable[str]) -> dict[str, str]:
    """Return the split of each image that lies in a split's folder."""
    folder_of = {name: name.rpartition("/")[0] for name in names}
    found = split_folders(folder_of.values())
    return {name: found[folder][0] for name, folder in folder_of.items() if folder in found}
