"""All pairs (NCA; Laenen and Bertinetto, 2021): each image is a query against all the others in its batch."""

import torch
from torch import Tensor

from fsl_fast.data.episodes import Episodes
from fsl_fast.methods.proto import Proto
from fsl_kernels import ops


class NCA(Proto):
    """Trained on every pair, and tested with prototypes."""

    def loss(self, episodes: Episodes) -> Tensor:
        embeddings = torch.cat(self.embed_episodes(episodes), dim=1)
        labels = torch.cat([episodes.labels, episodes.targets])
        return ops.nca_loss(embeddings, labels, metric=self.metric, scale=self.scale(), backend=self.backend)
