"""Photos for an inspection: which folders hold good parts, and MVTec AD's layout with its masks."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
from PIL import Image

from fsl_fast.io.image_files import ImageFile

GOOD, ANOMALOUS = "good", "anomalous"
GOOD_WORDS = {GOOD, "ok", "okay", "normal", "sound", "pass", "passed", "nominal", "intact", "healthy"}
BAD_WORDS = {"bad", "ng", "nok", "fail", "failed", "broken", "abnormal", "anomaly", ANOMALOUS, "defect", "defective"}
BAD_WORDS |= {"defects", "crack", "cracks", "cracked", "damage", "damaged", "reject", "rejects", "missing"}
BAD_WORDS |= {"scratch", "scratches", "scratched", "dent", "dents", "fault", "faults", "faulty", "anomalies"}
NEGATIONS = {"no", "not", "non", "without"}


def is_good(label: object) -> bool:
    """By its words, such as `good`, `OK parts`, `no defect` or `crack-free`."""
    words = _words(label)
    if NEGATIONS.intersection(words):
        return bool(BAD_WORDS.intersection(words))
    return words[-1:] == ["free"] or bool(GOOD_WORDS.intersection(words) and not BAD_WORDS.intersection(words))


def is_bad(label: object) -> bool:
    words = set(_words(label))
    return not is_good(label) and bool(words & BAD_WORDS or (words & NEGATIONS and words & GOOD_WORDS))


def good_among(labels: Collection[object], known: Collection[object] = ()) -> set[object]:
    """Those of the `known` names, and those that say so. Beside a plain `good`, no other word counts."""
    names = {str(name).casefold() for name in known}
    plain = {label for label in labels if _words(label) == [GOOD]}
    return (plain or set(filter(is_good, labels))) | {x for x in labels if str(x).casefold() in names and not is_bad(x)}


def _words(label: object) -> list[str]:
    return re.findall(r"[^\W\d_]+", str(label).casefold())


def part_of_category(path: Path, part: str) -> Path:
    """`part` of a category of MVTec AD or of a set like it. Any other path stays as it is."""
    is_category = (path / "train" / GOOD).is_dir() and (path / "test").is_dir()
    return path / part if is_category else path


def mask_of(path: str, side: int) -> np.ndarray | None:
    """For `test/KIND/NAME.png`, from `ground_truth/KIND/NAME_mask.png`: `[side, side]`, true on the defect."""
    photo = Path(path).absolute()
    folder = photo.parent.parent.parent / "ground_truth" / photo.parent.name
    for name in (f"{photo.stem}_mask.png", f"{photo.stem}.png"):
        if (folder / name).is_file():
            grey = np.asarray(ImageFile.of_file(folder / name).open().convert("L"))
            is_set = Image.fromarray(((grey > grey.max() // 2) * 255).astype(np.uint8))  # masks of 0 and 1 too
            return np.asarray(is_set.resize((side, side), Image.Resampling.BOX)) > 127
    return None
