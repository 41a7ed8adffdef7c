"""Which classes train, validate and test."""

import hashlib
from collections.abc import Mapping, Sequence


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
