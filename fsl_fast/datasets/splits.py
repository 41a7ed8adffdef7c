"""Which classes train, validate and test."""

import hashlib
from collections.abc import Mapping, Sequence

from fsl_fast._utils.errors import InputError, listed


def draw_splits(names: Sequence[str]) -> list[str]:
    """Return a split for each class, by a hash of its name.

    A fifth of the classes test and a tenth validate. A split that would have one class is left empty.
    """
    order = sorted(names, key=lambda name: hashlib.sha256(name.encode(errors="surrogateescape")).digest())
    num_test = _held_out_count(len(names), one_in=5)
    num_val = _held_out_count(len(names), one_in=10)
    held_out = dict.fromkeys(order[:num_test], "test") | dict.fromkeys(order[num_test : num_test + num_val], "val")
    return [held_out.get(name, "train") for name in names]


def _held_out_count(num_classes: int, one_in: int) -> int:
    count = num_classes // one_in
    return count if count > 1 else 0  # an episode needs two classes


def record_splits(names: Sequence[str], splits: Sequence[str]) -> dict[str, list[str]]:
    """Return the names of the classes in each split, as a run records them."""
    record: dict[str, list[str]] = {"train": [], "val": [], "test": []}
    for name, split in zip(names, splits, strict=True):
        record[split].append(name)
    return record


def recorded_splits(names: Sequence[str], record: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the split that a run records for each class. One that was added since was not trained on, and so tests."""
    known = {name: split for split, members in record.items() for name in members}
    return [known.get(name, "test") for name in names]


def chosen_splits(names: Sequence[str], test_classes: Sequence[str], given_splits: Sequence[str] | None) -> list[str]:
    """Return a split for each class, such that the `test_classes` test.

    The others validate if `given_splits` says so, and otherwise train.
    """
    missing = [name for name in test_classes if name not in names]
    if missing:
        raise InputError(
            f"--test-classes has {listed(missing)}, and the classes are: {listed(sorted(set(names)), 30)}."
        )
    if len(set(test_classes)) < 2 or len(set(names) - set(test_classes)) < 2:
        raise InputError("--test-classes needs two classes to test on, and must leave two to train on.")
    splits = []
    for name, given_split in zip(names, given_splits or ["train"] * len(names), strict=True):
        if name in test_classes:
            splits.append("test")
        elif given_split == "val":
            splits.append("val")
        else:
            splits.append("train")
    return splits
