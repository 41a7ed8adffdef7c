"""α-TIM (Veilleux et al., 2021): TIM with Tsallis entropies, which tolerate classes of unequal size."""

from typing import Any

from torch import Tensor, nn

from fsl_fast._utils.errors import check_positive
from fsl_fast.methods.base import Info
from fsl_fast.methods.tim import TIM


class AlphaTIM(TIM):
    """Tune the prototypes as TIM does, with Tsallis entropies in place of Shannon's.

    An `alpha` above 1 punishes classes of unequal size less.

    Parameters
    ----------
    alpha : float, default=2.0
        The order of the entropies. At 1 they are Shannon's. At 5, nothing holds back a class that takes most of the
        queries, and with one example a class that often happens.
    **options
        The options of `TIM`. Here `conditional_weight` is 1.0 by default.
    """

    def __init__(self, backbone: nn.Module, info: Info, alpha: float = 2.0, **options: Any) -> None:
        options.setdefault("conditional_weight", 1.0)
        super().__init__(backbone, info, **options)
        check_positive("alpha", alpha)
        self.alpha = alpha

    def entropy(self, log_probs: Tensor) -> Tensor:
        if self.alpha == 1:  # Shannon's entropy is the limit
            return super().entropy(log_probs)
        return (1 - (self.alpha * log_probs).exp().sum(1)) / (self.alpha - 1)
