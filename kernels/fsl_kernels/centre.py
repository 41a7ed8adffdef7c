"""The origin for squared distances.

`2 q·s − |s|²` loses its digits when the rows lie far from the origin, so both sides are first moved by a centre.
It is a median, since one outlier would drag a mean away from every other row.
"""

import torch
from torch import Tensor

from fsl_kernels.problem import result_dtype, take_rows

SAMPLES = 9


def find_centre(support: Tensor, labels: Tensor) -> Tensor:
    """In each dimension, the median of three medians of three, over nine evenly spread rows that are not padding."""
    episodes, rows, width = support.shape
    if rows == 0:
        return support.new_zeros(episodes, width, dtype=result_dtype(support))
    seen = (labels >= 0).cumsum(1)
    ranks = torch.arange(SAMPLES, device=labels.device) * seen[:, -1:] // SAMPLES
    positions = torch.searchsorted(seen, ranks, right=True).clamp_(max=rows - 1)
    sample = take_rows(support.detach(), positions).to(result_dtype(support))
    return median_of_nine(sample).nan_to_num_(0.0, 0.0, 0.0)


def median_of_nine(sample: Tensor) -> Tensor:
    """`[..., 9, D]` to `[..., D]`. Any three of the nine may be outliers."""
    return _median(*_median(*sample.unflatten(-2, (3, 3)).unbind(-2)).unbind(-2))


def _median(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
    return first.clamp(torch.minimum(second, third), torch.maximum(second, third))
