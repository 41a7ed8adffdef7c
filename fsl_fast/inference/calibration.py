"""The scale of a classifier's probabilities, and its threshold for "unknown"."""

import math
import warnings
from dataclasses import dataclass

from torch import Tensor

from fsl_fast.inference.held_out import HeldOut
from fsl_fast.metrics import Prior, fit_scale, rank_to_turn_away


@dataclass(frozen=True)
class Calibration:
    scale: float  # multiplies the head's log-probabilities
    known: Tensor  # the sorted similarity of held-out examples of the classes
    source: str  # "support", "real", "prior" or "untuned": what it was fitted on

    @classmethod
    def of(cls, held_out: HeldOut, prior: Prior, source: str) -> "Calibration":
        scale = float(fit_scale(held_out.log_probs, held_out.targets, prior))
        return cls(scale, held_out.similarity.sort().values, source if len(held_out.rows) else "prior")

    def probabilities(self, log_probs: Tensor) -> Tensor:
        return (self.scale * log_probs).softmax(-1)

    def threshold(self, share: float | None) -> float:
        """The similarity below which a query is unknown, if that share of known queries may be turned away."""
        rank = rank_to_turn_away(share or 0, len(self.known))
        if share and not rank:
            if self.source == "untuned":
                cause = "A fine-tuned encoder has seen the support set, which cannot tell what is unknown"
            else:
                needed = math.ceil(1 / share - 1e-9) - 1
                which = "calibration" if self.source == "real" else "support"
                cause = f"The {which} set is too small to tell what is unknown: a share of {share:g} needs "
                cause += f"{needed:,} held-out examples, and there are {len(self.known):,}"
            warnings.warn(f"{cause}. Nothing is turned away. Add photos, to it or with --calibrate.", stacklevel=2)
        return float(self.known[rank - 1]) if rank else -math.inf
