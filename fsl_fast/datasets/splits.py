"""Which classes train, validate and test."""

import hashlib
from collections.abc import Mapping, Sequence

from fsl_fast._utils.errors import InputError, listed


def draw_splits(names: Sequence[str]) -> list[str]:
    """A tenth of the classes validate and a fifth test, by a hash of their names. A split of under two is left out."""
    order = sorted(names, key=lambda name: hashlib.sha256(name.encode(errors="surrogateescape")).digest())
    tested, validated = (count if count > 1 else 0 for count in (len(names) // 5, len(names) // 10))
    held_out = dict.fromkeys(order[:tested], "test") | dict.fromkeys(order[tested : tested + validated], "val")
    return [held_out.get(name, "train") for name in names]


def record_splits(names: Sequence[str], splits: Sequence[str]) -> dict[str, list[str]]:
    pairs = list(zip(names, splits, strict=True))
    return {split: [name for name, own in pairs if own == split] for split in ("train", "val", "test")}


def recorded_splits(names: Sequence[str], record: Mapping[str, Sequence[str]]) -> list[str]:
    """As a run has them. A class that was added since then has not been trained on, and so tests."""
    known = {name: split for split, members in record.items() for name in members}
    return [known.get(name, "test") for name in names]


def chosen_splits(names: Sequence[str], tested: Sequence[str], own: Sequence[str] | None) -> list[str]:
    """Those classes test. The others validate if their `own` split is that, and otherwise train."""
    if missing := [name for name in tested if name not in names]:
        raise InputError(
            f"--test-classes has {listed(missing)}, and the classes are: {listed(sorted(set(names)), 30)}."
        )
    if len(set(tested)) < 2 or len(set(names) - set(tested)) < 2:
        raise InputError("--test-classes needs two classes to test on, and must leave two to train on.")
    return [
        "test" if name in tested else "val" if split == "val" else "train"
        for name, split in zip(names, own or ["train"] * len(names), strict=True)
    ]
