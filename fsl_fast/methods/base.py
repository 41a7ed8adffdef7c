"""What every method is: an encoder's network, and a rule that fits a head to a support set."""

import copy
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.episodes import Episodes
from fsl_fast.encoders.network import Network, is_built_in, overrides_embed
from fsl_fast.methods.parts.head import Classifier
from fsl_fast.methods.run_config import RunConfig
from fsl_fast.methods.scores import HeldOut, Scores
from fsl_fast.store.features import Features, Patches, Role

USUAL_COSINE_SCALE = 20.0  # the factor on cosines that gives about the right probabilities, before any calibration
MAX_TOTAL_ERROR = 0.05  # of a head's probabilities from 1, beyond which they are taken for something else


@dataclass(frozen=True)
class Info:
    """What a method is told about its encoder and its training data.

    Parameters
    ----------
    width : int
        The number of values in an embedding.
    num_classes : int
        The number of classes in the training split.
    way : int, default=0
        The number of classes in a training episode.
    metadata_width : int, default=0
        For zero-shot methods, the length of a class's vector.

    Examples
    --------
    >>> Info(width=64, num_classes=100).width
    64
    """

    width: int
    num_classes: int
    way: int = 0
    metadata_width: int = 0


class Blocks(Protocol):
    """A support set that does not fit in memory. It can be read any number of times."""

    @property
    def labels(self) -> Tensor:
        """The labels of all rows, on the CPU. Those that are held out have −1, which `ops` takes for padding."""

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield `[S, D]` rows, which may be in half precision, with their `[S]` labels."""

    def take(self, indices: Tensor) -> Tensor:
        """Return a few of the rows, in float32."""

    def prototypes(self, *, normalise: bool) -> Tensor:
        """Return `[classes, D]`: the means of the rows, or of the rows at unit length."""


@dataclass(frozen=True)
class Validation:
    """What a classifier tells a method that holds out examples while it is fitted."""

    folds: Callable[[], Sequence[Tensor]]  # gives the examples that must be held out together
    min_held_out: int = 0  # how many the threshold for "unknown" needs
    state: Mapping[str, Tensor] = field(default_factory=dict)  # that of an earlier fit, which is then kept
    progress: Callable[[str, int, int], None] | None = None
    originals: Callable[[], Tensor | None] | None = None  # gives, for each example, the first of its copies and shots
    ignored: Tensor | None = None  # for an inspector, the share of each cell of the picture that is not to count


class ValidatedHead(Protocol):
    """A head whose fit has held out examples, so that a classifier need not do that again."""

    @property
    def held_out(self) -> HeldOut: ...

    @property
    def patches(self) -> Sequence[Patches]:
        """What it keeps of each example's patches."""

    def state(self) -> dict[str, Tensor]:
        """Return what it has learned beyond the examples themselves."""

    def __call__(self, query: Features) -> Scores: ...


class Method(Network):
    """An encoder's network, and a rule that fits a head to a support set.

    Subclass it and define `condition`. The method then trains, evaluates, predicts, saves and exports like a built-in
    one. Its attributes say what it is, and other code goes by them alone. `metric` and `scale` are read too, but have
    no default here, since that would hide a submodule of such a name.

    Parameters
    ----------
    backbone : nn.Module
        The network from a batch of images to their embeddings.
    info : Info
        The embedding's width, and what is known of the training data.
    **options
        The method's own options, which must be JSON values. They are stored with a run.

    Examples
    --------
    >>> class NearestMean(Method):
    ...     def condition(self, support, labels, num_classes):
    ...         means = ops.prototypes(support, labels, num_classes, backend=self.backend)
    ...         return lambda query: (query @ means.mT).log_softmax(-1)
    >>> FewShotClassifier(method=NearestMean).fit("support").predict("new")
    """

    needs_training: ClassVar[bool | None] = None  # None means: if it has weights of its own
    transductive: ClassVar[bool] = False  # its answers depend on the other queries, so it gets all in one call
    episodic: ClassVar[bool] = True  # its loss is over an episode's classes, not the data set's
    recipe: ClassVar[Mapping[str, Any]] = {}  # its defaults for `train`
    untrained_options: ClassVar[Mapping[str, Any]] = {}  # its defaults on an encoder with no run; not inherited
    test_episodes: ClassVar[int] = 1000  # how many `evaluate` scores by default
    is_slow: ClassVar[bool] = False  # an episode may take it seconds, so it runs only where it is asked for by name
    validates_itself: ClassVar[bool] = False  # it defines `condition_validated`, and so sets its own scale
    max_way: int | None = None  # if it cannot tell any number of classes apart
    copies_support = False  # each query takes the memory of a support set
    takes_padding = False  # its labels may be `[E, S]`, with −1 for rows that are to be left out
    takes_layers = False  # it gets the pooled features of several layers, from an encoder that has them
    is_fused = False  # its head never holds query × support

    options: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # The options are noted here, since a subclass need not pass them up, and any instance must be built again.
        method = super().__new__(cls)
        if any(isinstance(value, Info) for value in (*args[1:2], kwargs.get("info"))):
            parameters = list(inspect.signature(cls.__init__).parameters.values())[3:]
            names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
            values = dict(zip(names, args[2:], strict=False)) | kwargs
            method.options = {name: value for name, value in values.items() if is_json(value)}
        return method

    def __init__(self, backbone: nn.Module, info: Info, **options: Any) -> None:
        super().__init__(backbone)
        self.info = info
        self.options = vars(self).get("options", {}) | options
        self.backend = "auto"  # for `ops`; a choice of this machine, and so not an option
        self.run_config: RunConfig | None = None  # how it was trained

    __new__.__signature__ = inspect.signature(__init__)  # type: ignore[attr-defined]

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        """Fit a head to the support set of each episode.

        Parameters
        ----------
        support : Tensor of shape [E, S, D]
            The embeddings of E episodes.
        labels : Tensor of shape [S]
            The labels that the episodes share, from 0 to `num_classes` − 1.
        num_classes : int
            The number of classes.

        Returns
        -------
        head : function or nn.Module
            It maps `[E, Q, D]` queries to `[E, Q, num_classes]` log-probabilities.

        Examples
        --------
        >>> head = model.condition(torch.randn(1, 10, 64), torch.arange(10) % 5, 5)
        >>> head(torch.randn(1, 3, 64)).shape
        torch.Size([1, 3, 5])
        """
        raise NotImplementedError(f"{type(self).__name__} must define condition(support, labels, num_classes).")

    def condition_on_blocks(self, blocks: Blocks, num_classes: int) -> Classifier | None:
        """Fit the same head as `condition` does, in bounded memory.

        Parameters
        ----------
        blocks : Blocks
            Yields `[S, D]` rows with their labels, any number of times. A label of −1 leaves its row out.
        num_classes : int
            The number of classes.

        Returns
        -------
        head : function, nn.Module or None
            With None, which is the default, the support set is read whole and goes to `condition`.

        Examples
        --------
        >>> def condition_on_blocks(self, blocks, num_classes):
        ...     means = blocks.prototypes(normalise=False)
        ...     return lambda query: (query @ means.T).log_softmax(-1)
        """
        return None

    def loss(self, episodes: Episodes) -> Tensor | Mapping[str, Tensor]:
        """Return the number to minimise. By default it is the queries' negative log-likelihood.

        Parameters
        ----------
        episodes : Episodes
            A batch of training episodes.

        Returns
        -------
        Tensor, or a dict of them
            The parts of a dict are added up, and each is logged under its name.

        Examples
        --------
        >>> model.loss(sampler.sample(range(4))).backward()
        """
        log_probs = self.classify(episodes)
        return functional.nll_loss(log_probs.flatten(0, 1), episodes.targets.repeat(len(log_probs)))

    def classify(self, episodes: Episodes) -> Tensor:
        """Return the log-probabilities of the episodes' queries.

        Parameters
        ----------
        episodes : Episodes
            A batch of E episodes.

        Returns
        -------
        Tensor of shape [E, way · query, way]

        Examples
        --------
        >>> episodes = sampler.sample(range(4))
        >>> is_right = model.classify(episodes).argmax(-1) == episodes.targets
        """
        support, query = self.embed_episodes(episodes)
        return self.condition(support, episodes.labels, episodes.way)(query)

    def embed_episodes(self, episodes: Episodes) -> tuple[Tensor, Tensor]:
        """Return the embeddings of the episodes' images.

        Parameters
        ----------
        episodes : Episodes
            A batch of E episodes.

        Returns
        -------
        support : Tensor of shape [E, way · shot, D]
        query : Tensor of shape [E, way · query, D]

        Examples
        --------
        >>> support, query = model.embed_episodes(sampler.sample(range(4)))
        """

        def embed(images: Tensor, role: Role) -> Tensor:
            return self.embed(images.flatten(0, 2), role).unflatten(0, images.shape[:3])

        if self.has_one_encoder:  # one pass is faster, and gives batch norm one set of statistics
            support, query = embed(episodes.images, "support").tensor_split([episodes.shot], dim=2)
        else:
            support_images, query_images = episodes.images.tensor_split([episodes.shot], dim=2)
            support = embed(support_images, "support")
            query = embed(query_images, "query")
        return support.flatten(1, 2), query.flatten(1, 2)

    def copy_for_episode(self, support: Tensor, labels: Tensor, num_classes: int) -> "Method":
        """Return the model that fine-tuning will train on one episode. By default it is a plain copy.

        Parameters
        ----------
        support : Tensor of shape [S, ...]
            The episode's support images.
        labels : Tensor of shape [S]
            Their labels.
        num_classes : int
            The number of classes.

        Examples
        --------
        >>> tuned = model.copy_for_episode(images, labels, 5)
        """
        return copy.deepcopy(self)

    # What follows joins a method to the rest of the library. A user's method needs none of it.

    @classmethod
    def check_use(cls, *, with_names: bool = False, with_fine_tuning: bool = False) -> None:
        """Refuse a use that this kind of method does not support."""

    @classmethod
    def options_from_run(cls, run: "Method") -> dict[str, Any]:
        """Return the options of another method's run that change the features which this one would get."""
        return run._encoder_options()

    def select_features(self, features: Features, role: Role) -> Features:
        """Return those of an encoder's features that this method takes in that role."""
        features = features.in_role(role).without_patches()
        if not self.takes_layers:
            features = features.without_layers()
        if features.embedding.ndim > 2 and not overrides_embed(self):  # they are from another method's `embed`
            features = replace(features, embedding=features.embedding.flatten(1))
        return features

    def head_input(self, features: Features, episodes: int = 1) -> Any:
        """Return what `condition` and its head take for these features, which are of one episode after another."""
        rows = features.embedding if features.layers is None else features.layers.flatten(1)
        return rows[None] if episodes == 1 else rows.unflatten(0, (episodes, -1))

    def apply_head(self, head: Callable[[Any], Any], query: Features, num_classes: int, episodes: int = 1) -> Scores:
        """Return the scores that a head of this method gives these queries."""
        rows = self.head_input(query, episodes)
        log_probs = head(rows)
        check_log_probs(self, log_probs, rows, num_classes)
        return Scores(log_probs.flatten(0, 1))

    def condition_validated(
        self, support: Features, labels: Tensor, num_classes: int, validation: Validation
    ) -> ValidatedHead:
        """Fit the head of `condition` with a classifier's own folds, if the method `validates_itself`."""
        raise NotImplementedError

    def _scale_of_cosines(self) -> float | None:
        """Return what multiplies a cosine in its logits, if they are cosines and it says so."""
        if getattr(self, "metric", None) != "cosine":
            return None
        scale = getattr(self, "scale", None)
        with suppress(TypeError, ValueError, RuntimeError):  # it is not one number
            return float(torch.as_tensor(scale() if callable(scale) else scale).detach())
        return None

    def _encoder_options(self) -> dict[str, Any]:
        """Return the options that change its embeddings."""
        return {}


def check_way(method: Method, way: int) -> None:
    if method.max_way and way > method.max_way:
        raise InputError(f"This method is at most {method.max_way}-way, and here are {way} classes. Use fewer.")


def check_log_probs(method: Method, log_probs: Any, query: Tensor, num_classes: int) -> None:
    """Refuse answers that are no log-probabilities, since logits would train to nonsense in silence.

    The built-in methods are tested, so only a user's own is looked at.
    """
    if is_built_in(method) or torch.compiler.is_compiling():
        return
    name = type(method).__name__
    shape = (*query.shape[:2], num_classes)
    if not isinstance(log_probs, Tensor) or log_probs.shape != shape:
        given = f"shape {tuple(log_probs.shape)}" if isinstance(log_probs, Tensor) else f"a {type(log_probs).__name__}"
        raise InputError(f"The head of {name} must give [episodes, queries, classes], here {shape}, and gave {given}.")
    totals = log_probs.detach().float().logsumexp(-1)
    if (totals[totals.isfinite()].abs() > MAX_TOTAL_ERROR).any():
        are_probabilities = log_probs.min() >= 0 and (log_probs.sum(-1) - 1).abs().max() < MAX_TOTAL_ERROR
        given = "probabilities. Take their .log()" if are_probabilities else "logits. Add .log_softmax(-1)"
        raise InputError(f"The head that {name}.condition returns must give log-probabilities, and gave {given}.")


def is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def weights_to_train(method: Method) -> list[str]:
    """Return the names of its own weights that are of no use until trained.

    Any of its modules may set `needs_training` to False.
    """
    usable_parts = [part for part in method.modules() if getattr(part, "needs_training", None) is False]
    usable = {weight for part in (method.backbone, *usable_parts) for weight in part.parameters()}
    return [name for name, weight in method.named_parameters() if weight.requires_grad and weight not in usable]
