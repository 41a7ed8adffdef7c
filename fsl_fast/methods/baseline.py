"""The baseline of Vinyals et al. (2016): an ordinary classifier of the training classes, used as an encoder."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import check_choice
from fsl_fast._utils.tensors import in_float32
from fsl_fast.datasets.episodes import Episodes
from fsl_fast.methods.base import Info, Method
from fsl_fast.methods.parts.fused import Attention
from fsl_fast.methods.parts.head import Classifier, Head, linear, one_hot
from fsl_fast.methods.parts.scale import Scale

FITTING_STEPS = 30  # of gradient descent, for the softmax layer


class Baseline(Method):
    """Train an ordinary classifier of the training classes, and tell new classes apart by its embeddings.

    Parameters
    ----------
    head : {"cosine", "softmax"}, default="cosine"
        How new classes are told apart: by cosine attention over the support rows, or by a softmax layer that is fitted
        to them.
    """

    episodic = False
    recipe: ClassVar[Mapping[str, Any]] = {"way": 64, "query": 1, "episodes": 1500, "lr": 0.01, "mirror": False}

    def __init__(self, backbone: nn.Module, info: Info, head: str = "cosine") -> None:
        super().__init__(backbone, info, head=head)
        check_choice("head", head, ("cosine", "softmax"))
        self.head = head
        # Embeddings come from a ReLU. Unless they are centred, a layer of thousands of classes barely learns.
        self.classifier = nn.Sequential(nn.BatchNorm1d(info.width), nn.Linear(info.width, max(info.num_classes, 1)))
        vars(self.classifier)["needs_training"] = False  # it serves only the training
        self.knows_the_episode = False

    def loss(self, episodes: Episodes) -> Tensor:
        logits = self.classifier(self.embed(episodes.images.flatten(0, 2), "query"))
        classes = episodes.classes[..., None].expand(episodes.images.shape[:3])
        return functional.cross_entropy(logits.float(), classes.flatten())

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        if self.head == "cosine":
            return Attention(support, labels, num_classes, Scale("cosine", learned=False), self.backend)
        if self.knows_the_episode:
            return nn.Sequential(self.classifier, nn.LogSoftmax(-1))
        weights, biases = fit_softmax(support, labels, num_classes)
        return Head(linear, weights=weights, biases=biases)

    def copy_for_episode(self, support: Tensor, labels: Tensor, num_classes: int) -> "Baseline":
        """Return a copy whose classifier, which fine-tuning goes on training, is for the episode's classes."""
        weights, biases = fit_softmax(self.embed(support, "support")[None], labels, num_classes)
        layer = nn.Linear(self.info.width, num_classes, device="meta")
        layer.weight = nn.Parameter(weights[0])
        layer.bias = nn.Parameter(biases[0])
        tuned = copy.deepcopy(self, memo={id(self.classifier): layer})  # the layer takes the classifier's place
        tuned.knows_the_episode = True
        return tuned


@torch.no_grad()
def fit_softmax(support: Tensor, labels: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """Return the weights `[E, C, D]` and biases `[E, C]` of a softmax layer that is fitted to the support set.

    Gradient descent starts from zero, on rows that are centred and have length 1 on average.
    """
    with in_float32(support):
        mean = support.mean(1, keepdim=True)
        centred = support - mean
        usual_length = centred.square().sum(2, keepdim=True).mean(1, keepdim=True).sqrt().clamp(min=1e-12)
        rows = centred / usual_length
        members = one_hot(labels, num_classes)
        weights = rows.new_zeros(len(rows), num_classes, rows.shape[2])
        step_size = num_classes / len(labels)
        for _ in range(FITTING_STEPS):
            errors = (rows @ weights.mT).softmax(-1) - members
            weights -= errors.mT @ rows * step_size
        weights /= usual_length
        biases = -(weights * mean).sum(-1)
        return weights, biases
