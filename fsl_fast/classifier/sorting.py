"""Copies photos into a folder for each label. It never moves or overwrites a file."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import count
from pathlib import Path, PurePath

from fsl_fast._utils.files import ABANDONED_AFTER, PARTIAL, remove_partials, write_new
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.layouts import REVIEW
from fsl_fast.store.feature_set import Label

# What some system forbids in a name, and what would hide a folder, leave the destination or pass for one of ours.
UNSAFE = re.compile(r'[\x00-\x1f<>:"\\|?*]|^\.|[. ]$|^_(?=review$|_MACOSX$)|^@(?=eaDir$)')
MAX_NAME_BYTES = 240  # bytes


def folder_name(label: Label) -> str:
    """Slashes nest. What cannot stand in a folder's name is written as %XX."""
    parts = str(label).split("/")
    parts = parts if all(parts) else [str(label).replace("/", "%2F") or "%00"]
    return "/".join(_shortened(UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", part)) for part in parts)


def sort_into(
    folder: Path, photos: Sequence[tuple[ImageFile, Label | None]], progress: Callable[[str, int, int], None] | None
) -> Counter[str]:
    """A label of None goes to review. Counts the photos that were `sorted`, left for `review`, or `already` there.

    One that has a copy in any class of `folder` is not copied again: the user may have moved it there.
    """
    sources, present = {Path(file.path).resolve() for file, _ in photos}, defaultdict(list)
    for path in list(folder.rglob("*")):
        if path.name.endswith(PARTIAL):  # of a process that was killed
            remove_partials(path.parent, older_than=ABANDONED_AFTER)
        elif path.is_file() and not path.parent.name.endswith(PARTIAL) and path.resolve() not in sources:
            present[path.stat().st_size].append(path)

    @cache
    def digests(size: int) -> dict[bytes, bool]:
        """Of the files of that size, with whether one is in a class. Each is read once, and only if it might match."""
        found: dict[bytes, bool] = defaultdict(bool)
        for path in present[size]:
            found[hashlib.sha256(path.read_bytes()).digest()] |= path.parent != folder / REVIEW
        return found

    counts, numbers = (
        Counter({"sorted": 0, "review": 0, "already": 0}),
        defaultdict[Path, Iterator[int]](partial(count, 1)),
    )
    for done, (file, label) in enumerate(photos, 1):
        content, name = file.content(), PurePath(file.path)
        is_in_class = digests(len(content)).get(hashlib.sha256(content).digest())
        own = folder / (REVIEW if label is None else folder_name(label))
        if Path(file.path).parent.resolve() == own.resolve() or is_in_class or (label is None and is_in_class is False):
            counts["already"] += 1
        else:
            names = (
                name.name if x == 1 else f"{_shortened(name.stem)} ({x}){name.suffix}" for x in numbers[own / name.name]
            )
            write_new(own, names, content)
            counts["review" if label is None else "sorted"] += 1
        if progress:
            progress("Copying", done, len(photos))
    return counts


def _shortened(name: str) -> str:
    text = name.encode(errors="surrogateescape")
    if len(text) <= MAX_NAME_BYTES:
        return name
    return f"{text[: MAX_NAME_BYTES - 9].decode(errors='ignore')}~{hashlib.sha256(text).hexdigest()[:8]}"
