"""Copies photos into a folder for each label. It never moves or overwrites a file."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import count
from pathlib import Path, PurePath

from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.layouts import REVIEW
from fsl_fast.store.embeddings import Label

# What some system forbids in a name, and what would hide a folder, leave the destination or pass for one of ours.
UNSAFE = re.compile(r'[\x00-\x1f<>:"\\|?*]|^\.|[. ]$|^_(?=review$|_MACOSX$)|^@(?=eaDir$)')
MAX_NAME_BYTES = 240  # bytes


def folder_name(label: Label) -> str:
    """Slashes nest. What cannot stand in a folder's name is written as %XX."""
    parts = str(label).split("/")
    parts = parts if all(parts) else [str(label).replace("/", "%2F") or "%00"]
    return "/".join(_shortened(UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", part)) for part in parts)


def sort_into(folder: Path, photos: Sequence[tuple[ImageFile, Label | None]]) -> Counter[str]:
    """A label of None goes to review. Counts the photos that were `sorted`, left for `review`, or `already` there.

    One that has a copy in any class of `folder` is not copied again: the user may have moved it there.
    """
    sources, present = {Path(file.path).resolve() for file, _ in photos}, defaultdict(list)
    for path in folder.rglob("*"):
        if path.is_file() and path.resolve() not in sources:
            present[path.stat().st_size].append(path)
    counts = Counter({"sorted": 0, "review": 0, "already": 0})
    for file, label in photos:
        content = file.content()
        alike = [x for x in present[len(content)] if label is None or x.parent != folder / REVIEW]
        own = folder / (REVIEW if label is None else folder_name(label))
        if Path(file.path).parent.resolve() == own.resolve() or any(x.read_bytes() == content for x in alike):
            counts["already"] += 1
        else:
            _write_new(own, PurePath(file.path), content)
            counts["review" if label is None else "sorted"] += 1
    return counts


def _write_new(folder: Path, name: PurePath, content: bytes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        path = folder / (name.name if number == 1 else f"{_shortened(name.stem)} ({number}){name.suffix}")
        try:
            with path.open("xb") as file:
                file.write(content)
            return
        except FileExistsError:
            continue
        except BaseException:
            path.unlink(missing_ok=True)  # ours, and cut short
            raise


def _shortened(name: str) -> str:
    text = name.encode(errors="surrogateescape")
    if len(text) <= MAX_NAME_BYTES:
        return name
    return f"{text[: MAX_NAME_BYTES - 9].decode(errors='ignore')}~{hashlib.sha256(text).hexdigest()[:8]}"
