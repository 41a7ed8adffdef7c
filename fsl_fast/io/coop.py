"""The split files of CoOp (Zhou et al., 2022), such as split_zhou_OxfordPets.json.

Each has the keys "train", "val" and "test", and under each a list of `[path, class number, class name]`.
"""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.layouts import Classes

SPLITS = ("train", "val", "test")
PROBES = 8  # paths by which the folder of the images is found


def is_coop_split(path: Path) -> bool:
    """Return whether the path of a data set is to be read as such a file."""
    return path.suffix.lower() == ".json" and path.is_file()


def read_coop_split(path: Path) -> Classes:
    """Return the images of each split and class, sorted by class and then by split."""
    entries = _entries(path)
    folder = _image_folder(path, [name for _, name, _, _ in entries])
    class_names = _class_names(path, {(number, class_name) for _, _, number, class_name in entries})
    classes: Classes = defaultdict(list)
    for split, name, number, _ in entries:
        classes[split, class_names[number]].append(ImageFile.of_file(folder / name))
    return {key: classes[key] for key in sorted(classes, key=lambda key: (key[1], key[0]))}


def _entries(path: Path) -> list[tuple[str, str, int, str]]:
    """Return each image's split, path, class number and class name."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    has_lists = isinstance(content, dict) and all(isinstance(content.get(split, []), list) for split in SPLITS)
    if not has_lists or not content.get("train") or not content.get("test"):
        raise InputError(
            f"{path} is no split file of CoOp, which lists images under 'train' and 'test'. "
            "Give --data the folder that holds the data."
        )
    entries = []
    for split in SPLITS:
        for entry in content.get(split, []):
            if not _is_entry(entry):
                raise InputError(f"{path} has {str(entry)[:80]} under {split!r}, and no [path, number, class name].")
            entries.append((split, entry[0], int(entry[1]), entry[2]))
    return entries


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, list) or len(entry) != 3:
        return False
    name, number, class_name = entry
    return isinstance(name, str) and str(number).isdecimal() and isinstance(class_name, str)


def _image_folder(path: Path, names: list[str]) -> Path:
    """Return the folder in which the paths start. The file does not say it: it is `images`, `jpg` or the like."""
    probes = names[:: max(len(names) // PROBES, 1)]
    folders = [path.parent, *sorted(entry for entry in path.parent.iterdir() if entry.is_dir())]
    found = {folder: sum((folder / name).is_file() for name in probes) for folder in folders}
    most = max(found.values())
    if not most:
        raise InputError(f"{path} lists {names[0]}, which is not beside it or in a folder beside it. Move it there.")
    best = [folder for folder in folders if found[folder] == most]
    if len({(folder / probes[0]).resolve() for folder in best}) > 1:  # links and absolute paths lead to one file
        raise InputError(
            f"The images of {path} may be those in any of: {listed(list(map(str, best)))}. Keep one there."
        )
    return best[0]


def _class_names(path: Path, pairs: set[tuple[int, str]]) -> dict[int, str]:
    """Return the name of each class number. Two classes of one name stay two, and get their numbers added."""
    numbers = Counter(number for number, _ in pairs)
    unclear = sorted(f"{number} ({name})" for number, name in pairs if numbers[number] > 1)
    if unclear:
        raise InputError(f"{path} gives a class number several names: {listed(unclear)}.")
    names = Counter(name for _, name in pairs)
    return {number: name if names[name] == 1 else f"{name} ({number})" for number, name in pairs}
