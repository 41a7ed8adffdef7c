"""What every method is: an encoder, and a rule that turns a support set into a classifier."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.devices import without_tf32
from fsl_fast.datasets.episodes import Episodes
from fsl_kernels import opaque, reference

if TYPE_CHECKING:
    from fsl_fast.runs.config import RunConfig

Role: TypeAlias = Literal["support", "query"]
Classifier: TypeAlias = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Info:
    width: int  # of an embedding
    num_classes: int  # in the training split
    way: int = 0  # of the training episodes
    metadata_width: int = 0  # of a class's vector, for zero-shot


class Method(nn.Module):
    """Subclass it and define `condition`; `train` and `evaluate` need nothing more. Options must be JSON values."""

    def __init__(self, backbone: nn.Module, info: Info, **options: Any) -> None:
        super().__init__()
        self.backbone = backbone
        self.info = info
        self.options = options
        self.backend = "auto"  # for `ops`; a choice of this machine, and so not an option
        self.run_config: RunConfig | None = None  # how it was trained
        self.max_way: int | None = None  # if it cannot tell any number of classes apart
        self.copies_support = False  # whether each query takes the memory of a support set

    def embed(self, images: Tensor, role: Role) -> Tensor:
        """`[N, ...]` images to `[N, D]` embeddings."""
        return self.backbone(images).flatten(1).float()

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        """From `[E, S, D]` embeddings and their `[S]` labels, a map from `[E, Q, D]` to log-probabilities."""
        raise NotImplementedError(f"{type(self).__name__} must define condition(support, labels, num_classes).")

    def loss(self, episodes: Episodes) -> Tensor:
        """The number to minimise: by default, the queries' negative log-likelihood."""
        log_probs = self.classify(episodes)
        return functional.nll_loss(log_probs.flatten(0, 1), episodes.targets.repeat(len(log_probs)))

    def classify(self, episodes: Episodes) -> Tensor:
        """The queries' log-probabilities, `[E, way · query, way]`."""
        support, query = self.embed_episodes(episodes)
        return self.condition(support, episodes.labels, episodes.way)(query)

    def embed_episodes(self, episodes: Episodes) -> tuple[Tensor, Tensor]:
        """Support `[E, way · shot, D]` and queries `[E, way · query, D]`."""

        def embed(images: Tensor, role: Role) -> Tensor:
            return self.embed(images.flatten(0, 2), role).unflatten(0, images.shape[:3])

        if self.has_one_encoder:  # one pass is faster, and gives batch norm one set of statistics
            support, query = embed(episodes.images, "support").tensor_split([episodes.shot], dim=2)
        else:
            support, query = episodes.images.tensor_split([episodes.shot], dim=2)
            support, query = embed(support, "support"), embed(query, "query")
        return support.flatten(1, 2), query.flatten(1, 2)

    def copy_for_episode(self, support: Tensor, labels: Tensor, num_classes: int) -> "Method":
        """The model that fine-tuning will train on these `[S, ...]` support images."""
        return copy.deepcopy(self)

    @property
    def has_one_encoder(self) -> bool:
        """Whether `embed` ignores the role. A subclass with its own `embed` is assumed not to."""
        return type(self).embed is Method.embed


def sum_by_label(scores: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Log-probabilities from scores that no fused operation computes: a softmax over the last axis, summed by label."""
    return reference.normalise(reference.grouped_lse(scores, labels, num_classes))


def in_float32(like: Tensor) -> AbstractContextManager:
    """Mixed precision is for the backbone. A head is too small to gain from it."""
    return opaque.without_autocast(like)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients or TF32; afterwards each part is in the mode that it was in."""
    device = next((weight.device for weight in module.parameters()), torch.device("cpu"))
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad(), without_tf32(device):
            yield
    finally:
        for part, training in modes:
            part.training = training
