"""A Matching Network one level down: each patch of a query finds its nearest among all the patches of each class."""

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.tensors import in_float32, ranks_in_class
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.encoders.backbones.pooling import PRIOR
from fsl_fast.encoders.network import Role
from fsl_fast.encoders.tiles import TiledNetwork
from fsl_fast.methods.base import Info, Method
from fsl_fast.methods.lda import LDA
from fsl_fast.methods.parts.head import Classifier
from fsl_fast.methods.parts.patch_head import Examples, PatchHead, held_out_evidence
from fsl_fast.store.patches import Patches

FOLDS, MAX_HELD_OUT = 5, 60


class PatchMatching(Method):
    """On episodes, an image's embedding is its pooled features, a row each, and then its patches.

    A classifier's photos may have any shape, so it asks only for the `discriminant`.
    """

    takes_patches = has_one_encoder = True

    def __init__(self, backbone: nn.Module, info: Info) -> None:
        super().__init__(backbone, info)
        self._tiled: dict[torch.Size, TiledNetwork] = {}

    def embed(self, images: Tensor, role: Role) -> Tensor:
        if images.ndim != 4:
            raise InputError("patches needs images, and stored embeddings are none.")
        if (shape := images.shape[1:]) not in self._tiled:
            tile = self.backbone.decoding.size if isinstance(self.backbone, LibraryModel) else shape[-1]
            self._tiled[shape] = TiledNetwork(self.backbone, (shape[0], tile, tile), shape[-1], images.device)
        features, patches = self._tiled[shape](images)
        return torch.cat([features.unflatten(1, (len(PRIOR), -1)), patches.flatten(1, 2)], 1)

    def discriminant(self, features: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        lda = LDA(nn.Identity(), Info(features.shape[-1] // len(PRIOR), num_classes))
        lda.backend = self.backend
        return lda.condition(features, labels, num_classes)

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        with in_float32(support):
            heads = [self._head(rows, labels.cpu(), num_classes) for rows in support]

        def answer(query: Tensor) -> Tensor:
            with in_float32(query):
                return torch.stack([head(*_parts(rows))[0] for head, rows in zip(heads, query, strict=True)])

        return answer

    def _head(self, rows: Tensor, labels: Tensor, num_classes: int) -> PatchHead:
        features, patches = _parts(rows)
        photos = [Patches(own, (1, len(own)), (1, 1)) for own in patches]
        examples = Examples(features, photos, photos, labels, num_classes, self.discriminant, self.backend)
        turns = (ranks_in_class(labels) % FOLDS).where(labels.bincount()[labels] > 1, -1)
        folds = [(turns == turn).nonzero()[:, 0] for turn in range(FOLDS)]
        indices, evidence, _ = held_out_evidence(examples, folds, MAX_HELD_OUT)
        return PatchHead.of(examples).weighed(evidence, labels[indices].to(rows.device))[0]


def _parts(rows: Tensor) -> tuple[Tensor, Tensor]:
    return rows[:, : len(PRIOR)].flatten(1), rows[:, len(PRIOR) :]
