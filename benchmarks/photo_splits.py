"""Write a split file in CoOp's format for each photo set, so that defaults are chosen and tested on different photos.

The first 20 photos of a class give the examples, and the rest are the test set.
"""

import argparse
import json
import os
from pathlib import Path

TRAIN_PHOTOS = 20  # of a class


def split_of(photo_set: Path) -> dict[str, list]:
    split: dict[str, list] = {"train": [], "val": [], "test": []}
    for number, folder in enumerate(sorted(entry for entry in photo_set.iterdir() if entry.is_dir())):
        entries = [[str(photo.absolute()), number, folder.name] for photo in sorted(folder.glob("*.jpg"))]
        split["train"] += entries[:TRAIN_PHOTOS]
        split["test"] += entries[TRAIN_PHOTOS:]
    return split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the split files")
    parser.add_argument("--photos", type=Path, default=Path(os.environ.get("FSLFAST_DATA", "."), "photos"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for photo_set in sorted(entry for entry in options.photos.iterdir() if entry.is_dir()):
        path = options.out / f"{photo_set.name}.json"
        path.write_text(json.dumps(split_of(photo_set)))
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
