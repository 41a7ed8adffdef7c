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
    alpha : float, default=5.0
        The order of the entropies. At 1 they are Shannon's.
    **options
        The options of `TIM`. Here `conditional_weight` is 1.0 by default, and `centre` is True.
    """

    def __init__(self, backbone: nn.Module, info: Info, alpha: float = 5.0, **options: Any) -> None:
        options.setdefault("conditional_weight", 1.0)
        options.setdefault("centre", True)
        super().__init__(backbone, info, **options)
        check_positive("alpha", alpha)
        self.alpha = alpha

    def entropy(self, log_probs: Tensor) -> Tensor:
        if self.alpha == 1:  # Shannon's entropy is the limit
            return super().entropy(log_probs)
        return (1 - (self.alpha * log_probs).exp().sum(1)) / (self.alpha - 1)
