"""What every method is: an encoder's network, and a rule that fits a head to a support set."""

import copy
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.episodes import Episodes
from fsl_fast.encoders.network import Network, Role
from fsl_fast.methods.parts.head import Classifier
from fsl_fast.methods.run_config import RunConfig


@dataclass(frozen=True)
class Info:
    width: int  # of an embedding
    num_classes: int  # in the training split
    way: int = 0  # of the training episodes
    metadata_width: int = 0  # of a class's vector, for zero-shot


class Blocks(Protocol):
    """A support set that does not fit in memory. It can be read any number of times."""

    @property
    def labels(self) -> Tensor:
        """Of all rows, on the CPU. Those that are held out have −1, which `ops` takes for padding."""

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """`[S, D]` rows, which may be in half precision, with their `[S]` labels."""

    def prototypes(self, *, normalise: bool) -> Tensor:
        """`[classes, D]`: the means of the rows, or of the rows at unit length."""


class Method(Network):
    """Subclass it and define `condition`; nothing more is needed. Options must be JSON values.

    The attributes below say what a method is, and other code goes by them alone. `metric` and `scale` are read too,
    but have no default here, since that would hide a submodule of such a name.
    """

    needs_training: ClassVar[bool | None] = None  # None: if it has weights of its own
    transductive: ClassVar[bool] = False  # its answers depend on the other queries, so it gets all in one call
    episodic: ClassVar[bool] = True  # its loss is over an episode's classes, not the data set's
    recipe: ClassVar[Mapping[str, Any]] = {}  # its defaults for `train`
    untrained_options: ClassVar[Mapping[str, Any]] = {}  # its defaults on an encoder with no run; not inherited
    most_way: int | None = None  # the earlier name of `max_way`
    copies_support = False  # each query takes the memory of a support set
    takes_padding = False  # its labels may be `[E, S]`, with −1 for rows that are to be left out
    takes_layers = False  # it gets the pooled features of several layers, from an encoder that has them
    takes_patches = False  # it is `patches`, which sees whole photos and has nothing to train
    is_fused = False  # its head never holds query × support

    options: dict[str, Any]

    def __new__(cls, *given: Any, **named: Any) -> Self:
        """Notes the options, which a subclass need not pass up, so that any instance can be built again."""
        method = super().__new__(cls)
        if any(isinstance(value, Info) for value in (*given[1:2], named.get("info"))):
            parameters = list(inspect.signature(cls.__init__).parameters.values())[3:]
            names = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
            values = dict(zip(names, given[2:], strict=False)) | named
            method.options = {key: value for key, value in values.items() if is_json(value)}
        return method

    def __init__(self, backbone: nn.Module, info: Info, **options: Any) -> None:
        super().__init__(backbone)
        self.info = info
        self.options = vars(self).get("options", {}) | options
        self.backend = "auto"  # for `ops`; a choice of this machine, and so not an option
        self.run_config: RunConfig | None = None  # how it was trained

    __new__.__signature__ = inspect.signature(__init__)  # type: ignore[attr-defined]

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        """From `[E, S, D]` embeddings and their `[S]` labels, a head: a map from `[E, Q, D]` to log-probabilities."""
        raise NotImplementedError(f"{type(self).__name__} must define condition(support, labels, num_classes).")

    def condition_on_blocks(self, blocks: Blocks, num_classes: int) -> Classifier | None:
        """The same head in bounded memory. With None, the support set is read whole and goes to `condition`."""
        return None

    def loss(self, episodes: Episodes) -> Tensor | Mapping[str, Tensor]:
        """The number to minimise, or its parts by name. By default, the queries' negative log-likelihood."""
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
    def max_way(self) -> int | None:
        """If it cannot tell any number of classes apart."""
        return self.most_way

    @max_way.setter
    def max_way(self, way: int | None) -> None:
        self.most_way = way

    def _scale_of_cosines(self) -> float | None:
        """What multiplies a cosine in its logits, if they are cosines and it says so."""
        scale = getattr(self, "scale", None) if getattr(self, "metric", None) == "cosine" else None
        with suppress(TypeError, ValueError, RuntimeError):  # it is not one number
            return float(torch.as_tensor(scale() if callable(scale) else scale).detach())
        return None

    def _encoder_options(self) -> dict[str, Any]:
        """Those that change the embeddings, and which another head on this encoder must therefore take too."""
        return {}


def check_way(method: Method, way: int) -> None:
    if method.max_way and way > method.max_way:
        raise InputError(f"This method is at most {method.max_way}-way, and here are {way} classes. Use fewer.")


def is_json(value: object) -> bool:
    with suppress(TypeError, ValueError):
        return bool(json.dumps(value))
    return False


def weights_to_train(method: Method) -> list[str]:
    """The names of its own that are of no use until trained. Any of its modules may set `needs_training` to False."""
    parts = [method.backbone, *(part for part in method.modules() if getattr(part, "needs_training", None) is False)]
    usable = {weight for part in parts for weight in part.parameters()}
    return [name for name, weight in method.named_parameters() if weight.requires_grad and weight not in usable]
