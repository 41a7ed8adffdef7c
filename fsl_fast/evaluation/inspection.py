"""How an inspector does on photos of good and of bad parts."""

import logging
import math
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.evaluation.metrics import auroc
from fsl_fast.evaluation.pages import classifier_page
from fsl_fast.evaluation.report.heat_maps import upsampled
from fsl_fast.evaluation.report.text import describe_inspection
from fsl_fast.inference.answers import answer
from fsl_fast.inference.fitted import Fitted
from fsl_fast.io.inspection import good_among, mask_of
from fsl_fast.store.embeddings import Embeddings
from fsl_fast.store.patches import PatchEmbeddings

MASK_SIDE = 256

logger = logging.getLogger(__name__)


def good_rows(fitted: Fitted, examples: Embeddings) -> Tensor:
    """A class is good by its name, or because the good examples came from a folder of that name."""
    support = fitted.support
    folders = {Path(support.path(row)).parent.name for row in range(len(support))}
    good = good_among(examples.classes, {*support.classes, *folders})
    return torch.tensor([label in good for label in examples.classes])[examples.labels]


def evaluate_inspector(fitted: Fitted, test: Embeddings, report: Path | None) -> dict[str, Any]:
    good = good_rows(fitted, test)
    if good.all() or not good.any():
        fix = "Add a folder of bad ones" if good.any() else "Name the folder of the good ones 'good'"
        raise InputError(f"The test needs good and bad parts, and has {listed(list(map(str, test.classes)))}. {fix}.")
    names = {str(label): test.labels == index for index, label in enumerate(test.classes)}
    good_names = [name for name, rows in names.items() if good[rows].all()]
    logger.info("Test classes that count as good: %s", listed(good_names))
    fitted.warn_if_seen(test, "test")
    answers = answer(fitted, test)
    scores, has_verdict = answers.similarity, math.isfinite(fitted.threshold)

    def share(is_set: Tensor) -> float | None:
        return float(is_set.double().mean()) if has_verdict else None

    result = {
        "auroc": float(auroc(scores[good], scores[~good])),
        "pixel_auroc": _pixel_auroc(test, good),
        "good": int(good.sum()),
        "bad": int((~good).sum()),
        "bad_passed": share(~answers.is_unknown[~good]),
        "good_turned_away": share(answers.is_unknown[good]),
        "good_classes": good_names,
        "counts": {name: int(rows.sum()) for name, rows in names.items()},
        "turned_away": {name: share(answers.is_unknown[rows]) for name, rows in names.items()},
        **fitted.summary(),
    }
    if report:
        page = classifier_page(
            fitted, answers, "Evaluation", describe_inspection(result), None, has_truth=True, good=good
        )
        page.write(report)
    return result


def _pixel_auroc(test: Embeddings, good: Tensor) -> float | None:
    """Over the pixels of all photos, as MVTec AD's results are given. A bad photo without a mask is left out."""
    assert isinstance(test, PatchEmbeddings)
    masks = {row: mask_of(test.path(row), MASK_SIDE) for row in (~good).nonzero()[:, 0].tolist()}
    if not any(mask is not None and mask.any() for mask in masks.values()):
        return None
    if missing := [test.path(row) for row, mask in masks.items() if mask is None]:
        warnings.warn(f"These have no mask, and are left out of the pixel AUROC: {listed(missing, 3)}.", stacklevel=2)
    defects, rest = [], []
    for row, match in enumerate(test.matches):
        heat = torch.from_numpy(upsampled(match.heat, (MASK_SIDE, MASK_SIDE)))
        if row not in masks:
            rest.append(heat.flatten())
        elif (mask := masks[row]) is not None:
            defects.append(heat[torch.tensor(mask)])
            rest.append(heat[~torch.tensor(mask)])
    return float(auroc(torch.cat(defects), torch.cat(rest)))
