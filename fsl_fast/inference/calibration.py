"""The scale that makes probabilities mean what they say, and the threshold for "unknown"."""

import math
import warnings
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fsl_fast._utils.transfers import to_device
from fsl_fast.inference.held_out import HeldOut
from fsl_fast.methods.base import Method

USUAL_COSINE_SCALE = 20.0
NARROW, WIDE = 0.5, 2.5  # of a prior, as the standard deviation of the factor's logarithm
BISECTIONS, REACH = 24, 12.0


class Prior(NamedTuple):
    """A log-normal prior on the factor that multiplies a head's log-probabilities."""

    centre: float
    spread: float

    @classmethod
    def of(cls, method: Method, *, is_trained: bool) -> "Prior":
        """`is_trained` is whether training has suited this very head to its encoder."""
        if is_trained:
            return cls(1.0, NARROW)
        scale = method._scale_of_cosines()
        return cls(USUAL_COSINE_SCALE / scale, NARROW) if scale and scale > 0 else cls(1.0, WIDE)


@dataclass(frozen=True)
class Calibration:
    scale: Tensor  # [E]: multiplies the head's log-probabilities
    known: Tensor  # the sorted similarities of held-out examples of the classes
    source: str  # "support", "real", "prior" or "untuned": what it was fitted on

    @classmethod
    def of(cls, held_out: HeldOut, prior: Prior, source: str = "support") -> "Calibration":
        scale, known = fit_scale(held_out.log_probs, held_out.targets, prior), held_out.similarity.flatten().sort()[0]
        return cls(scale, known.cpu(), source if len(held_out.indices) else "prior")

    def probabilities(self, log_probs: Tensor) -> Tensor:
        return scaled_probabilities(log_probs, to_device(self.scale, log_probs.device))

    def rank(self, share: float | None) -> int:
        """A new known example scores below the held-out score of this rank, counted from 1, with at most that chance.

        It is 0 where there are too few for a threshold.
        """
        return math.floor((share or 0) * (len(self.known) + 1) + 1e-9)

    def threshold(self, share: float | None) -> float:
        """The similarity below which a query is unknown, if that share of known queries may be turned away."""
        rank = self.rank(share)
        if share and not rank:
            if self.source == "untuned":
                cause = "A fine-tuned encoder has seen the support set, which cannot tell what is unknown"
            else:
                needed = f"{math.ceil(1 / share - 1e-9) - 1:,}" if share > 1e-12 else "over a trillion"
                which = "calibration" if self.source == "real" else "support"
                cause = f"The {which} set is too small to tell what is unknown: a share of {share:g} needs "
                cause += f"{needed} held-out examples, and there are {len(self.known):,}"
            warnings.warn(f"{cause}. Nothing is turned away. Add photos, to it or with --calibrate.", stacklevel=2)
        return float(self.known[rank - 1]) if rank else -math.inf


def scaled_probabilities(log_probs: Tensor, scale: Tensor) -> Tensor:
    """Turn `[E, Q, classes]` log-probabilities into probabilities, with each episode's factor."""
    return (scale[:, None, None] * log_probs).softmax(-1)


def fit_scale(log_probs: Tensor, targets: Tensor, prior: Prior) -> Tensor:
    """The most probable factor `[...]`, given held-out `[..., N, C]` log-probabilities and their `[N]` targets.

    Without the prior it would be infinite whenever no held-out example is wrong. With no examples it is the centre.
    """
    own = log_probs.gather(-1, targets.clamp(min=0).expand(log_probs.shape[:-1])[..., None])[..., 0]
    own = own.where(targets >= 0, -math.inf)
    log_probs = log_probs.mT.contiguous()  # a softmax along a short last axis is several times slower
    finite = log_probs.nan_to_num(neginf=0)
    shift, step = log_probs.new_zeros(log_probs.shape[:-2]), REACH / 2
    for _ in range(BISECTIONS):
        scale = prior.centre * shift.exp()
        expected = ((scale[..., None, None] * log_probs).softmax(-2) * finite).sum(-2)
        # No factor helps an example whose class has probability 0, as it can with knn. Padding is taken for one.
        slope = scale * (expected - own).where(own.isfinite(), 0).sum(-1) + shift / prior.spread**2
        shift, step = shift - step * slope.sign(), step / 2
    return prior.centre * shift.exp()
