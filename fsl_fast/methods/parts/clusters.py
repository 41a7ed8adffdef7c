"""Several prototypes a class: k-means inside each class."""

import torch
from torch import Tensor

from fsl_fast._utils.tensors import ranks_in_class
from fsl_kernels import ops

ROUNDS = 5  # of k-means


def cluster_classes(
    support: Tensor, labels: Tensor, num_classes: int, per_class: int, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Return the centres `[E, num_classes · per_class, D]` and their labels. A centre that has no rows is padding."""
    per_class = min(per_class, len(labels))
    num_centres = num_classes * per_class
    ranks = ranks_in_class(labels)
    first_centre = labels * per_class  # of each row's class
    candidates = first_centre[:, None] + torch.arange(per_class, device=labels.device)  # [S, per_class]

    def centres_in_use(assignments: Tensor) -> Tensor:
        is_used = torch.zeros(len(support), num_centres, dtype=torch.bool, device=support.device)
        return is_used.scatter(1, assignments, True)

    # A class's first rows start its centres.
    seeds = (first_centre + ranks).where(ranks < per_class, -1)
    centres = ops.prototypes(support, seeds, num_centres, backend=backend)
    is_used = centres_in_use((first_centre + ranks % per_class).expand(len(support), -1))
    for _ in range(ROUNDS):
        distances = (support[:, :, None] - centres[:, candidates]).detach().square().sum(-1)
        nearest = distances.masked_fill(~is_used[:, candidates], torch.inf).argmin(-1)
        assignments = first_centre + nearest
        centres = ops.prototypes(support, assignments, num_centres, backend=backend)
        is_used = centres_in_use(assignments)
    centre_labels = torch.arange(num_centres, device=labels.device) // per_class
    return centres, centre_labels.where(is_used, -1)
