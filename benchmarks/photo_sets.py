"""The real sets on which `photos.py` and `labelling.py` measure, each embedded once."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fsl_fast import FewShotClassifier
from fsl_fast.classifier.examples import ImageList, read_labelled
from fsl_fast.store.embeddings import Embeddings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sets", type=Path, nargs="*", help="class folders; or $FSLFAST_DATA's photos/* and cifar-fs")
    parser.add_argument("--backbone")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--images", type=int, default=45, help="the most of a class")
    parser.add_argument("--draws", type=int, default=50)
    parser.add_argument("--json", type=Path, help="write the figures there too")


def embedded_sets(options: argparse.Namespace) -> Iterator[tuple[str, Embeddings]]:
    """Of a set with splits, the test classes."""
    root = Path(os.environ.get("FSLFAST_DATA", "."))
    embedder = FewShotClassifier(backbone=options.backbone, precision=options.precision)._new_embedder()
    for path in options.sets or [*sorted(root.glob("photos/*/")), root / "cifar-fs"]:
        (images,) = read_labelled([path])
        by_class: dict[Any, list[Any]] = {}
        for file, label, split in zip(
            images.files, images.labels, images.splits or ["test"] * len(images.files), strict=True
        ):
            if split == "test":
                by_class.setdefault(label, []).append(file)
        files, labels = zip(
            *((x, label) for label, own in by_class.items() for x in own[: options.images]), strict=True
        )
        yield path.name, embedder.embed([ImageList(files, labels)], layers=True)


def subset(examples: Embeddings, rows: torch.Tensor | list[int]) -> list[Embeddings]:
    """In the form that `fit`, `score` and `suggest` take. The rows keep their order in `examples`."""
    return [examples.only(torch.zeros(len(examples), dtype=torch.bool).index_fill(0, torch.as_tensor(rows), True))]


def shuffled_classes(examples: Embeddings, seed: int) -> list[torch.Tensor]:
    """The rows of each class."""
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(examples), generator=generator)
    return [
        order[examples.labels[order] == label] for label in torch.randperm(len(examples.classes), generator=generator)
    ]


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
