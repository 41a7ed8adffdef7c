"""Several prototypes a class: k-means inside each class."""

import torch
from torch import Tensor

from fsl_fast._utils.tensors import ranks_in_class
from fsl_kernels import ops

ROUNDS = 5


def cluster_classes(
    support: Tensor, labels: Tensor, num_classes: int, each: int, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """The centres `[E, num_classes · each, D]` and their labels. A centre that has no rows is padding."""
    each = min(each, len(labels))
    ranks = ranks_in_class(labels)
    own = labels[:, None] * each + torch.arange(each, device=labels.device)  # [S, each]: the centres open to a row

    def centres_of(chosen: Tensor) -> tuple[Tensor, Tensor]:
        used = torch.zeros(len(support), num_classes * each, dtype=torch.bool, device=support.device)
        return ops.prototypes(support, chosen, num_classes * each, backend=backend), used.scatter(1, chosen, True)

    seeds = (labels * each + ranks).where(ranks < each, -1)  # a class's first rows start its centres
    centres = ops.prototypes(support, seeds, num_classes * each, backend=backend)
    used = centres_of((labels * each + ranks % each).expand(len(support), -1))[1]
    for _ in range(ROUNDS):
        distances = (support[:, :, None] - centres[:, own]).detach().square().sum(-1)
        centres, used = centres_of(labels * each + distances.masked_fill(~used[:, own], torch.inf).argmin(-1))
    return centres, (torch.arange(num_classes * each, device=labels.device) // each).where(used, -1)
