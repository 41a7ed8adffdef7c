"""Zero-shot prototypes (Snell, Swersky and Zemel, 2017): a class's prototype is made from its metadata."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.tensors import in_float32
from fsl_fast.datasets.episodes import Episodes
from fsl_fast.methods.base import Info, Method
from fsl_fast.methods.parts.fused import NearestMean
from fsl_fast.methods.parts.head import Classifier
from fsl_fast.methods.parts.scale import Scale
from fsl_fast.store.features import Role
from fsl_kernels import ops

WIDTH = 1024  # of the space that metadata and images share


class ZeroShot(Method):
    """Classify by the nearest prototype, where each is made from a vector that describes its class.

    Training learns two linear layers, which map those vectors and the images' features into one space. This method has
    no options.
    """

    zero_shot = True
    recipe: ClassVar[Mapping[str, Any]] = {
        "way": 50,
        "shot": 0,
        "query": 10,
        "episodes": 300,
        "augment": False,
        "rotations": False,
        "freeze": True,
        "optimizer": "adam",
        "lr": 1e-4,
        "weight_decay": 1e-5,
        "schedule": "constant",
        "backbone": "timm:resnet18.a1_in1k",
        "backbone_on_embeddings": "pixels",
    }

    def __init__(self, backbone: nn.Module, info: Info) -> None:
        super().__init__(backbone, info)
        if not info.metadata_width:
            raise InputError("zeroshot needs a vector for each class. Train it with --metadata FILE.")
        self.from_metadata = nn.Linear(info.metadata_width, WIDTH)
        self.from_features = nn.Linear(info.width, WIDTH)

    def embed(self, images: Tensor, role: Role) -> Tensor:
        """Map rows into the shared space. The support rows are metadata, and only they are scaled to unit length."""
        if role == "support":
            with in_float32(images):
                return functional.normalize(self.from_metadata(images))
        features = super().embed(images, role)
        with in_float32(features):
            return self.from_features(features)

    def embed_episodes(self, episodes: Episodes) -> tuple[Tensor, Tensor]:
        assert episodes.metadata is not None
        support = self.embed(episodes.metadata.flatten(0, 1), "support")
        query = self.embed(episodes.images.flatten(0, 2), "query")
        by_episode = (len(episodes.seeds), -1)
        return support.unflatten(0, by_episode), query.unflatten(0, by_episode)

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        return NearestMean(support, labels, num_classes, Scale("sqeuclidean", learned=False), self.backend)

    def loss(self, episodes: Episodes) -> Tensor:
        support, query = self.embed_episodes(episodes)
        return ops.proto_loss(query, support, episodes.labels, episodes.targets, episodes.way, backend=self.backend)
