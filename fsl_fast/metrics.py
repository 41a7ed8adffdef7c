"""Probabilities that mean what they say, the score behind "unknown", and the measures of both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast.methods.base import Method
from fsl_fast.methods.proto import Proto

MAX_FOLDS = 10
BINS = 15
USUAL_COSINE_SCALE = 20.0
NARROW, WIDE = 0.5, 2.5  # of a prior, as the standard deviation of the factor's logarithm
BISECTIONS, REACH = 24, 12.0


class Prior(NamedTuple):
    """A log-normal prior on the factor that multiplies a head's log-probabilities."""

    centre: float
    spread: float

    @classmethod
    def of(cls, head: Method, *, is_trained: bool) -> "Prior":
        """`is_trained` is whether training has suited this very head to its encoder."""
        metric = getattr(head, "fused_metric", getattr(head, "metric", None))
        if is_trained:
            return cls(1.0, NARROW)
        if metric == "cosine":
            return cls(USUAL_COSINE_SCALE / float(torch.as_tensor(head.scale()).detach()), NARROW)  # type: ignore[operator]
        if isinstance(head, Proto) and head.normalise and head.metric == "sqeuclidean":
            return cls(USUAL_COSINE_SCALE / 2, NARROW)  # between unit vectors, a squared distance is 2 − 2 cos
        return cls(1.0, WIDE)


def fit_scale(log_probs: Tensor, targets: Tensor, prior: Prior) -> Tensor:
    """The most probable factor `[...]`, given held-out `[..., N, C]` log-probabilities and their `[N]` targets.

    Without the prior it would be infinite whenever no held-out example is wrong. With no examples it is the centre.
    """
    own = log_probs.gather(-1, targets.expand(log_probs.shape[:-1])[..., None])[..., 0]
    finite = log_probs.nan_to_num(neginf=0)
    shift, step = log_probs.new_zeros(log_probs.shape[:-2]), REACH / 2
    for _ in range(BISECTIONS):
        scale = prior.centre * shift.exp()
        expected = ((scale[..., None, None] * log_probs).softmax(-1) * finite).sum(-1)
        # No factor helps an example whose class has probability 0, as it can with knn.
        slope = scale * (expected - own).where(own.isfinite(), 0).sum(-1) + shift / prior.spread**2
        shift, step = shift - step * slope.sign(), step / 2
    return prior.centre * shift.exp()


def similarity(query: Tensor, means: Tensor) -> Tensor:
    """Each query's largest cosine to a class's mean. A softmax cannot tell that every class is far."""
    return (functional.normalize(query, dim=-1) @ functional.normalize(means, dim=-1).mT).amax(-1)


def rank_to_turn_away(share: float, known: int) -> int:
    """A new known example scores below the held-out score of this rank, counted from 1, with at most that chance."""
    return math.floor(share * (known + 1) + 1e-9)


def auroc(known: Tensor, unknown: Tensor) -> Tensor:
    """The chance that a known example scores above an unknown one, along the last axis. A tie counts half."""
    in_order, known = unknown.sort().values.contiguous(), known.contiguous()
    below = torch.searchsorted(in_order, known) + torch.searchsorted(in_order, known, right=True)
    return below.double().mean(-1) / (2 * unknown.shape[-1])


@dataclass(frozen=True)
class Reliability:
    """Answers in equal bins of their stated probability."""

    sums: Tensor  # [3, BINS]: of answers, of their probabilities, and of the right ones

    @classmethod
    def of(cls, probabilities: Tensor, correct: Tensor) -> "Reliability":
        stated = probabilities.flatten().cpu().double()
        bins = (stated * BINS).long().clamp_(0, BINS - 1)
        outcomes = bins.add(correct.flatten().cpu(), alpha=BINS).bincount(minlength=2 * BINS).view(2, BINS).double()
        return cls(torch.stack([outcomes.sum(0), bins.bincount(stated, BINS).double(), outcomes[1]]))

    @classmethod
    def pooled(cls, several: Sequence["Reliability"]) -> "Reliability":
        return cls(torch.stack([one.sums for one in several]).sum(0))

    @property
    def error(self) -> float:
        """The expected calibration error."""
        counts, stated, right = self.sums
        return float((stated - right).abs().sum() / counts.sum())

    @property
    def points(self) -> list[tuple[float, float, int]]:
        """Of each bin that has answers: their mean probability, their accuracy and their number."""
        return [(stated / count, right / count, int(count)) for count, stated, right in self.sums.T.tolist() if count]
