"""The real sets on which `photos.py` and `labelling.py` measure, each embedded once."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from fsl_fast import FewShotClassifier
from fsl_fast.classifier.examples import Examples, ImageList, read_labelled
from fsl_fast.store.feature_set import FeatureSet, Label


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sets", type=Path, nargs="*", help="class folders; or $FSLFAST_DATA's photos/* and cifar-fs")
    parser.add_argument("--backbone")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--crop", action="store_true", help="take the encoder's own crop, and not the whole photo")
    parser.add_argument("--images", type=int, default=45, help="the most of a class")
    parser.add_argument("--draws", type=int, default=50)
    parser.add_argument("--json", type=Path, help="write the figures there too")


def embedded_sets(options: argparse.Namespace) -> Iterator[tuple[str, FeatureSet]]:
    """Yield each set's name and its features. Of a set with splits, only the test classes are taken."""
    root = Path(os.environ.get("FSLFAST_DATA", "."))
    classifier = FewShotClassifier(backbone=options.backbone, precision=options.precision, crop=options.crop)
    for path in options.sets or [*sorted(root.glob("photos/*/")), root / "cifar-fs"]:
        images = Examples([_test_images(path, options.images)])
        classifier.load_encoder(images)  # the first set loads it, and the others share it
        yield path.name, classifier.encode(images)


def _test_images(path: Path, max_per_class: int) -> ImageList:
    """Return the first images of each test class, one class after another."""
    images = read_labelled([path]).as_images()
    assert images.labels is not None
    rows_by_class: dict[Label, list[int]] = {}
    for row, label in enumerate(images.labels):
        if not images.splits or images.splits[row] == "test":
            rows_by_class.setdefault(label, []).append(row)
    kept = images.only([row for rows in rows_by_class.values() for row in rows[:max_per_class]])
    return ImageList(kept.files, kept.labels)


def subset(examples: FeatureSet, rows: torch.Tensor | list[int]) -> FeatureSet:
    """Return these rows, in the order that they have in `examples`."""
    is_kept = torch.zeros(len(examples), dtype=torch.bool)
    is_kept[torch.as_tensor(rows)] = True
    return examples.only(is_kept)


def shuffled_classes(examples: FeatureSet, seed: int) -> list[torch.Tensor]:
    """Return the rows of each class. Both the classes and their rows are in a random order."""
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(examples), generator=generator)
    labels = torch.randperm(len(examples.classes), generator=generator)
    return [order[examples.labels[order] == label] for label in labels]


def split_by_shot(classes: list[torch.Tensor], shot: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the first `shot` rows of every class as the support set, and all the others as the test set."""
    support = torch.cat([rows[:shot] for rows in classes])
    test = torch.cat([rows[shot:] for rows in classes])
    return support, test


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
