"""The scale that makes probabilities mean what they say, and the threshold for "unknown"."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fsl_fast._utils.tensors import ranks_in_class
from fsl_fast._utils.transfers import to_device
from fsl_fast.inference.groups import one_for_each_group
from fsl_fast.inference.label_calibration import LabelCalibration
from fsl_fast.methods.base import USUAL_COSINE_SCALE, Method
from fsl_fast.methods.scores import HeldOut

# The spreads of a prior, as the standard deviation of the factor's logarithm.
NARROW = 0.5
WIDE = 2.5
BISECTIONS = 24
REACH = 12.0  # of the search from the prior's centre, in the factor's logarithm


class Prior(NamedTuple):
    """A log-normal prior on the factor that multiplies a head's log-probabilities."""

    centre: float
    spread: float

    @classmethod
    def of(cls, method: Method, *, is_trained: bool) -> "Prior":
        """Return a method's prior. `is_trained` is whether training has suited this very head to its encoder."""
        if is_trained:
            return cls(1.0, NARROW)
        scale = method._scale_of_cosines()
        if scale and scale > 0:
            return cls(USUAL_COSINE_SCALE / scale, NARROW)
        return cls(1.0, WIDE)


@dataclass(frozen=True)
class Calibration:
    scale: Tensor  # [1]: multiplies the head's log-probabilities
    known: Tensor  # the sorted similarities of held-out examples of the classes
    source: str  # what it was fitted on: "support", "real" for a calibration set, "prior" or "untuned"
    labels: LabelCalibration | None = None  # in place of the scale, where a photo may have several

    @classmethod
    def of(
        cls,
        held_out: HeldOut,
        prior: Prior,
        source: str = "support",
        originals: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> "Calibration":
        """Fit it to held-out answers.

        Examples that have the same entry in `groups`, or else in `originals`, count once for a threshold.
        """
        scale = fit_scale(held_out.log_probs, held_out.targets, prior)
        known, order = held_out.similarity.flatten().cpu().sort()
        if groups is not None:
            known = one_for_each_group(known, groups[held_out.indices[order]])
        elif originals is not None:
            # Each part gives its median. Eight shots of a part say no more about the next part than one does.
            parts = originals[held_out.indices[order]]
            known = known[ranks_in_class(parts) == (parts.bincount()[parts] - 1) // 2]
        return cls(scale, known, source if len(held_out.indices) else "prior")

    def probabilities(self, log_probs: Tensor) -> Tensor:
        """Turn `[..., classes]` log-probabilities into calibrated probabilities."""
        if self.labels is not None:
            return self.labels.probabilities(log_probs)
        return (to_device(self.scale, log_probs.device) * log_probs).softmax(-1)

    def rank(self, share: float) -> int:
        """Return the rank, from 1, of the held-out score below which a known query falls with at most that chance.

        It is 0 where there are too few for a threshold.
        """
        return math.floor(share * (len(self.known) + 1) + 1e-9)

    def threshold(self, share: float) -> float:
        """Return the similarity below which a query is unknown, if that share of known queries may be turned away."""
        rank = self.rank(share)
        return float(self.known[rank - 1]) if rank else -math.inf


def held_out_needed(share: float) -> str:
    """Say how many held-out examples a threshold for that share needs."""
    return f"{math.ceil(1 / share - 1e-9) - 1:,}" if share > 1e-12 else "over a trillion"


def fit_scale(log_probs: Tensor, targets: Tensor, prior: Prior) -> Tensor:
    """Return the most probable factor `[...]`, given held-out `[..., N, C]` log-probabilities and their `[N]` targets.

    Without the prior it would be infinite whenever no held-out example is wrong. With no examples it is the centre.
    """
    of_target = log_probs.gather(-1, targets.clamp(min=0).expand(log_probs.shape[:-1])[..., None])[..., 0]
    of_target = of_target.where(targets >= 0, -math.inf)
    log_probs = log_probs.mT.contiguous()  # a softmax along a short last axis is several times slower
    finite = log_probs.nan_to_num(neginf=0)
    shift = log_probs.new_zeros(log_probs.shape[:-2])
    step = REACH / 2
    for _ in range(BISECTIONS):
        scale = prior.centre * shift.exp()
        expected = ((scale[..., None, None] * log_probs).softmax(-2) * finite).sum(-2)
        # No factor helps an example whose class has probability 0, as it can with knn. Padding is taken for one.
        slope = scale * (expected - of_target).where(of_target.isfinite(), 0).sum(-1) + shift / prior.spread**2
        shift = shift - step * slope.sign()
        step /= 2
    return prior.centre * shift.exp()
