"""Drops finds that are too faint to be real, so that a photo that holds nothing gives nothing.

A find's weight is its area in patches times how sure it is, within a few patches across. It stays whole if it passes
its class's threshold anywhere. All this happens on the grid of patches, with operators that ONNX has.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast.io.marks.things import NEIGHBOURS
from fsl_fast.store.features import PATCH_PIXELS

REACH = 16  # patches along which a strong part keeps a faint one that it is joined to
LEFT_OF_FAINT = 1e-3  # of a dropped find's probabilities
SPAN, SPAN_IF_SINGLE = 3, 7  # patches across. Where things are of one size, a small find is doubtful however sure
MIN_RIGHT = 0.25  # of a find's marked pixels, above which it is real
# These are shares of the weight of a class's usual find.
MIN_THRESHOLD, MAX_THRESHOLD = 0.005, 0.7
ASSUMED = (0.01, 0.25)  # a false find and a real one, since a few photos may show no small find of either kind
ASSUMED_IF_SINGLE = (0.1, 0.5)
SOFTNESS = 0.4  # of a threshold while it is chosen, in the weight's logarithm


class HeldOutFinds(NamedTuple):
    """The finds in one held-out photo."""

    labels: Tensor  # [F]
    weights: Tensor  # [F]
    is_real: Tensor  # [F]: it is marked so, in part

    @classmethod
    def of(cls, probabilities: Tensor, truth: Tensor, are_single: Tensor) -> "HeldOutFinds":
        """Take `[classes, height, width]` probabilities, and labels that are negative where nothing is marked."""
        from scipy import ndimage

        is_best = _is_best(probabilities[None])
        masses = _masses(probabilities[None], is_best)
        is_right = truth == torch.arange(len(probabilities), device=truth.device)[:, None, None]
        weights = _weights(masses, are_single)[0].cpu().numpy()
        is_found = (masses[0] > 0).cpu().numpy()
        right_areas = _pooled(is_best * is_right)[0].cpu().numpy()
        marked_areas = _pooled(is_best * (truth >= 0))[0].cpu().numpy()

        finds = []
        for label in range(len(probabilities)):
            parts, count = ndimage.label(is_found[label], NEIGHBOURS)
            if not count:
                continue
            indices = range(1, count + 1)
            peaks = ndimage.maximum(weights[label], parts, indices)
            right = ndimage.sum_labels(right_areas[label], parts, indices)
            marked = ndimage.sum_labels(marked_areas[label], parts, indices)
            is_absent = not is_right[label].any()  # then a find is false even where nothing is marked
            for peak, right_area, marked_area in zip(peaks, right, marked, strict=True):
                if marked_area or is_absent:
                    finds.append((label, peak, right_area > MIN_RIGHT * marked_area))
        labels, peak_weights, is_real = torch.tensor(finds, dtype=torch.float32).view(-1, 3).unbind(1)
        return cls(labels.long(), peak_weights, is_real.bool())


def without_faint_finds(probabilities: Tensor, thresholds: Tensor, are_single: Tensor) -> Tensor:
    """Return `[N, classes, height, width]` probabilities in which the next best class takes each faint find."""
    masses = _masses(probabilities, _is_best(probabilities))
    is_found = (masses > 0).float()
    is_kept = is_found * (_weights(masses, are_single) >= thresholds[:, None, None])
    for _ in range(REACH):
        is_kept = is_found * _grown(is_kept)
    # The rim goes too, or another faint class's find would only move there.
    is_dropped = _grown(is_found - is_kept) * (1 - is_kept) * (thresholds > 0)[:, None, None]
    factors = functional.interpolate(1 - (1 - LEFT_OF_FAINT) * is_dropped, scale_factor=float(PATCH_PIXELS))
    probabilities = probabilities * factors
    return probabilities / probabilities.sum(1, keepdim=True)


def choose_thresholds(
    found: Sequence[HeldOutFinds], marked: Sequence[HeldOutFinds], are_single: Sequence[bool]
) -> Tensor:
    """Return each class's threshold: the weight that best parts its real finds from its false ones.

    Where none of a class was found, the `marked` things stand in for the real finds.
    """
    thresholds = torch.zeros(len(are_single))
    shares = torch.linspace(math.log(MIN_THRESHOLD), math.log(MAX_THRESHOLD), 32)
    for label, is_single in enumerate(are_single):
        real, false = _log_weights(found, label, is_real=True), _log_weights(found, label, is_real=False)
        if not len(real):
            real = _log_weights(marked, label, is_real=True)
        if not len(real):
            continue
        usual = real.exp().square().sum().log() - real.logsumexp(0)  # the mean in which each counts by its weight
        assumed = usual + torch.tensor(ASSUMED_IF_SINGLE if is_single else ASSUMED).log()
        false, real = torch.cat([false, assumed[:1]]), torch.cat([real, assumed[1:]])
        tried = (usual + shares)[:, None]
        mistakes = ((tried - real) / SOFTNESS).sigmoid().sum(1) + ((false - tried) / SOFTNESS).sigmoid().sum(1)
        thresholds[label] = tried[mistakes.argmin(), 0].exp()
    return thresholds


def _log_weights(photos: Sequence[HeldOutFinds], label: int, *, is_real: bool) -> Tensor:
    weights = [each.weights[(each.labels == label) & (each.is_real == is_real)] for each in photos]
    return torch.cat([torch.empty(0), *weights]).log()


def _is_best(probabilities: Tensor) -> Tensor:
    return (probabilities >= probabilities.amax(1, keepdim=True)).float()


def _masses(probabilities: Tensor, is_best: Tensor) -> Tensor:
    return _pooled(probabilities.square() * is_best)


def _pooled(maps: Tensor) -> Tensor:
    return functional.avg_pool2d(maps, PATCH_PIXELS)


def _weights(masses: Tensor, are_single: Tensor) -> Tensor:
    near, far = (span**2 * functional.avg_pool2d(masses, span, 1, span // 2) for span in (SPAN, SPAN_IF_SINGLE))
    return far.where(are_single[:, None, None], near)


def _grown(maps: Tensor) -> Tensor:
    return functional.max_pool2d(maps, 3, 1, 1)
