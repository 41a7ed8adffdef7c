"""The factor on a method's scores."""

import math

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import check_choice

# Cosines lie within ±1, which is too flat for a softmax to train on.
INITIAL_SCALES = {"cosine": 10.0, "sqeuclidean": 1.0, "dot": 1.0}


class Scale(nn.Module):
    """A module that returns the factor when it is called. Learning its logarithm keeps it positive."""

    needs_training = False  # it starts at a usual value

    def __init__(self, metric: str, *, learned: bool) -> None:
        super().__init__()
        check_choice("metric", metric, INITIAL_SCALES)
        self.metric = metric
        self.initial = INITIAL_SCALES[metric]
        self.logarithm = nn.Parameter(torch.tensor(math.log(self.initial))) if learned else None

    def forward(self) -> float | Tensor:
        return self.initial if self.logarithm is None else self.logarithm.exp()

    def extra_repr(self) -> str:
        return self.metric
