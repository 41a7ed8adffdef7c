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
# Rarer words, which count only in the names of folders that lie beside another split.
DEV_WORD = re.compile(r"(?<![a-z])dev(?![a-z])", re.IGNORECASE)
HELD_OUT_WORD = re.compile(r"(?<![a-z])(eval|evaluation|h[oe]ld[ _-]?out)(?![a-z])", re.IGNORECASE)
# Whole names that stand for a split where the usual ones are missing. Unlabelled photos are no examples, like a test.
STAND_INS = {"trainval": "train", "support": "train"}
STAND_INS |= dict.fromkeys(("query", "queries", "unlabeled", "unlabelled"), "test")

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
    is a class, and so is "train station" beside "test tube". The `folders` are those that directly hold photos.
    """
    paths = {tuple(folder.split("/")) for folder in folders if folder}
    children = defaultdict(set)
    for path in paths:
        for level, name in enumerate(path):
            children[path[:level]].add(name)

    mentions = {parent: _mentions(names) for parent, names in children.items()}
    patterns = set()
    among_classes = set()
    for parent, own_mentions in mentions.items():
        splits_by_rest = defaultdict(set)
        for mention in own_mentions.values():
            splits_by_rest[mention.rest].add(mention.split)
        split_names = {name for name, mention in own_mentions.items() if len(splits_by_rest[mention.rest]) > 1}
        are_flat = not any((*parent, name) in children for name in split_names)
        if split_names and are_flat and any((*parent, name) in paths for name in children[parent] - split_names):
            among_classes.add(parent)  # as "train" and "test" are beside "car" and "bus"
        else:
            patterns |= {(len(parent), own_mentions[name].rest) for name in split_names}

    found: dict[str, tuple[str, int]] = {}
    for path in paths:
        for level, name in enumerate(path):
            parsed = mentions[path[:level]].get(name)
            if parsed and (level, parsed.rest) in patterns and path[:level] not in among_classes:
                found.setdefault("/".join(path), (parsed.split, level))
    return found


def _mentions(names: set[str]) -> dict[str, SplitName]:
    """Return the split that each of these neighbouring folders mentions, if it mentions one."""
    usual = {name: parse_split_name(name) for name in names}
    has_test = any(parsed and parsed.split == "test" for parsed in usual.values())
    named = {parsed.split for parsed in usual.values() if parsed}
    mentions = {}
    for name, parsed in usual.items():
        reworded = HELD_OUT_WORD.sub("val" if has_test else "test", DEV_WORD.sub("val", name))
        stand_in = STAND_INS.get(name.lower())
        if stand_in and stand_in not in named and len(named) < 2:
            reworded = stand_in
        mention = parsed or parse_split_name(reworded)
        if mention:
            mentions[name] = mention
    return mentions


def splits_of_images(names: Iterable[str]) -> dict[str, str]:
    """Return the split of each image that lies in a split's folder."""
    folder_of = {name: name.rpartition("/")[0] for name in names}
    found = split_folders(folder_of.values())
    return {name: found[folder][0] for name, folder in folder_of.items() if folder in found}
