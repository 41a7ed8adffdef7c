"""The patch head beside the plain rules of DN4 and AnomalyDINO, on the same patches and the same draws of examples.

With --good, those classes of one set are the good parts, and the result is the AUROC against all its others.
"""

import argparse
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev
from unittest import mock

import torch
from photo_sets import print_table, shuffled_classes, subset
from torch import Tensor
from torch.nn import functional

from fsl_cli.process import tune_process
from fsl_fast import FewShotClassifier, Info
from fsl_fast._utils.tensors import ranks_in_class
from fsl_fast.classifier.examples import ImageList, read_labelled
from fsl_fast.encoders.patch_encoder import suited_side
from fsl_fast.evaluation.metrics import auroc
from fsl_fast.inference.calibration import NARROW, Prior
from fsl_fast.inference.patches import PatchFitted
from fsl_fast.methods.parts import coreset
from fsl_fast.methods.patches import PatchMatching
from fsl_fast.store.embeddings import Embeddings, Part, numbered
from fsl_fast.store.patches import Match, PatchEmbeddings


def best_cosines(query: Sequence[Tensor], banks: Sequence[Tensor], centre: Tensor | float) -> list[Tensor]:
    """For each photo, `[classes, patches]`."""
    banks = [functional.normalize(bank - centre) for bank in banks]
    return [torch.stack([(functional.normalize(x - centre) @ bank.T).amax(1) for bank in banks]) for x in query]


def dn4(query: Sequence[Tensor], banks: Sequence[Tensor]) -> Tensor:
    """The sum of the patches' cosines to their nearest in each class. Centring them first makes it stronger."""
    return torch.stack([x.sum(1) for x in best_cosines(query, banks, torch.cat(list(banks)).mean(0))])


def anomaly_dino(query: Sequence[Tensor], banks: Sequence[Tensor]) -> Tensor:
    """Minus the mean of the largest 1% of the cosine distances."""
    return torch.stack([-(1 - x).topk(round(x.shape[1] / 100) or 1)[0].mean(1) for x in best_cosines(query, banks, 0)])


def ours(photos: PatchEmbeddings, support: Tensor, labels: Tensor, test: Tensor) -> list[Match]:
    plain = Embeddings.of(Part.of(photos.take(support)), labels, photos.encoder)
    examples = PatchEmbeddings(**vars(plain), patches=[photos.patches[x] for x in support])
    method = PatchMatching(torch.nn.Identity(), Info(1, 1))
    fitted = PatchFitted(method, Prior(1.0, NARROW), examples, {}, torch.device("cpu"))
    return [fitted.match(row, photos.patches[x]) for row, x in zip(photos.take(test), test, strict=True)]


def accuracies(photos: PatchEmbeddings, usual: Embeddings, shot: int, seed: int) -> dict[str, float]:
    classes = shuffled_classes(photos, seed)
    support, test = torch.cat([x[:shot] for x in classes]), torch.cat([x[shot:] for x in classes])
    labels, query = photos.labels[support], [photos.patches[x].rows.float() for x in test]
    banks = [torch.cat([photos.patches[x].rows.float() for x in support[labels == c]]) for c in range(len(classes))]
    scores = {"AnomalyDINO": anomaly_dino(query, banks), "DN4": dn4(query, banks)}
    scores["patches"] = torch.stack([match.log_probs for match in ours(photos, support, labels, test)])
    found = {name: float((x.argmax(1) == photos.labels[test]).double().mean()) for name, x in scores.items()}
    return found | {"the default": FewShotClassifier().fit(subset(usual, support)).score(subset(usual, test))}


def aurocs(photos: PatchEmbeddings, usual: Embeddings, options: argparse.Namespace, seed: int) -> dict[str, float]:
    is_good = photos.labels_among(options.good) >= 0
    good = is_good.nonzero()[:, 0][torch.randperm(int(is_good.sum()), generator=torch.Generator().manual_seed(seed))]
    support, test = good[: options.shot], torch.cat([good[options.shot :], (~is_good).nonzero()[:, 0]])
    tokens, labels = (
        functional.normalize(usual.without_layers().take(torch.arange(len(usual)))),
        torch.zeros_like(support),
    )
    scores = {"class token": tokens[test] @ tokens[support].mean(0)}
    limits = (
        {"all patches": 1 << 40, "coreset": options.coreset} if options.coreset else {"patches": coreset.MAX_PATCHES}
    )
    if not options.coreset:
        bank = torch.cat([photos.patches[x].rows.float() for x in support])
        scores["AnomalyDINO"] = anomaly_dino([photos.patches[x].rows.float() for x in test], [bank])[:, 0]
    for name, limit in limits.items():
        with mock.patch.object(coreset, "MAX_PATCHES", limit), mock.patch("fsl_fast.inference.patches.MAX_HELD_OUT", 0):
            scores[name] = torch.tensor([match.score for match in ours(photos, support, labels, test)])
    return {name: float(auroc(x[is_good[test]], x[~is_good[test]])) for name, x in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path, nargs="*", help="class folders; or $FSLFAST_DATA's photos/*")
    parser.add_argument("--good", nargs="+", metavar="CLASS")
    parser.add_argument("--coreset", type=int, metavar="PATCHES", help="with --good: set one of that size beside all")
    parser.add_argument("--backbone")
    for flag, default in (("--shot", 5), ("--images", 45), ("--draws", 10), ("--image-size", None)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--json", type=Path, help="write the figures there too")
    options = parser.parse_args()
    tune_process()
    warnings.filterwarnings("ignore", "The probabilities are a guess")
    embedder, results = FewShotClassifier(backbone=options.backbone)._new_embedder(), defaultdict(dict)
    for path in options.sets or sorted(Path(os.environ.get("FSLFAST_DATA", ".")).glob("photos/*/")):
        (found,) = read_labelled([path])
        kept = (ranks_in_class(numbered(found.labels)[0]) < options.images).nonzero()[:, 0].tolist()
        images = [ImageList([found.files[x] for x in kept], [found.labels[x] for x in kept])]
        encoder, usual = embedder.encoder_for(images), embedder.embed(images, layers=True)
        side = options.image_size or suited_side(encoder, found.files, is_inspection=bool(options.good))
        photos = embedder.patches_of(images, side)
        draws = [
            aurocs(photos, usual, options, seed) if options.good else accuracies(photos, usual, options.shot, seed)
            for seed in range(options.draws)
        ]
        for name in draws[0]:
            results[name][path.name] = [draw[name] for draw in draws]

    def cell(values: list[float]) -> str:
        return f"{100 * mean(values):.1f}" + (
            f" ± {196 * stdev(values) / len(values) ** 0.5:.1f}" if values[1:] else ""
        )

    print_table(["", *next(iter(results.values()))], [[name, *map(cell, x.values())] for name, x in results.items()])
    if options.json:
        settings = {key: getattr(options, key) for key in ("good", "coreset", "shot", "images", "draws")}
        options.json.write_text(json.dumps({"encoder": photos.encoder["name"], **settings, "results": results}))


if __name__ == "__main__":
    main()
