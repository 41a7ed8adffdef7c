"""Deals support examples into folds: singly, or in groups such as the photos of one patient."""

from collections import Counter

import torch
from torch import Tensor

from fsl_fast._utils.tensors import ranks_in_class


def folds_of_examples(labels: Tensor, count: int) -> Tensor:
    """Return each example's fold. A class's examples are dealt out in turn, but its only one gets −1."""
    has_others = labels.bincount()[labels] > 1
    return (ranks_in_class(labels) % count).where(has_others, -1)


def folds_of_groups(labels: Tensor, groups: Tensor, count: int) -> Tensor:
    """Return each group's fold, which is the one that has the fewest groups of its classes so far.

    A group may span classes. It gets −1, and is never held out, if any fold would then take the whole of a class.
    """
    classes_of: list[set[int]] = [set() for _ in range(int(groups.max()) + 1)]
    for group, label in zip(groups.tolist(), labels.tolist(), strict=True):
        classes_of[group].add(label)
    totals = Counter(label for classes in classes_of for label in classes)
    taken = {label: [0] * count for label in totals}  # how many of a class's groups each fold has
    folds = []
    for classes in classes_of:
        loads = {}
        for fold in range(count):
            if all(taken[label][fold] + 1 < totals[label] for label in classes):
                loads[fold] = sum(taken[label][fold] for label in classes)
        chosen = min(loads, key=loads.__getitem__, default=-1)
        folds.append(chosen)
        if chosen >= 0:
            for label in classes:
                taken[label][chosen] += 1
    return torch.tensor(folds)
