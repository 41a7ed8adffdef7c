"""What Matching and Prototypical Networks share: a metric, its scale, and the optional encoders and context."""

import copy
from abc import abstractmethod
from typing import Any

from torch import Tensor, nn

from fsl_fast._utils.errors import InputError, check_flag
from fsl_fast.datasets.episodes import Episodes
from fsl_fast.methods.base import Info, Method
from fsl_fast.methods.parts.context import FullContext, JointContext
from fsl_fast.methods.parts.head import Classifier, Head
from fsl_fast.methods.parts.scale import Scale


class MetricMethod(Method):
    """The base of the methods that compare embeddings by a metric.

    A subclass defines `classifier` and `fused_loss`, on embeddings that have passed through the context.

    Parameters
    ----------
    scale : Scale
        The metric and the factor on its scores. The subclass gives it, so it is no option.
    fce : bool, default=False
        Whether to use Full Context Embeddings: a BiLSTM reads the support set, and an LSTM attends to that for each
        query.
    fce_joint : bool, default=False
        Whether to use their simpler form, in which one BiLSTM reads the support set with each query appended.
    fce_steps : int, optional
        How often the LSTM of `fce` attends to the support set. The default is 3.
    separate_encoders : bool, default=False
        Whether the queries get an encoder of their own, which starts as a copy of the support set's.
    """

    def __init__(
        self,
        backbone: nn.Module,
        info: Info,
        scale: Scale,
        *,
        fce: bool = False,
        fce_joint: bool = False,
        fce_steps: int | None = None,
        separate_encoders: bool = False,
    ) -> None:
        super().__init__(backbone, info)
        check_flag("fce", fce)
        check_flag("fce_joint", fce_joint)
        check_flag("separate_encoders", separate_encoders)
        if fce and fce_joint:
            raise InputError("--fce and --fce-joint are two forms of one thing. Choose one.")
        if fce_steps is not None and not fce:
            raise InputError("--fce-steps needs --fce.")
        self.scale = scale
        self.context: FullContext | JointContext | None = None
        if fce_joint:
            self.context = JointContext(info.width)
        elif fce:
            self.context = FullContext(info.width, fce_steps)
            self.options["fce_steps"] = self.context.steps
        self.query_backbone = copy.deepcopy(backbone) if separate_encoders else None
        self.copies_support = fce_joint
        self.is_fused = self.context is None
        self.takes_padding = self.context is None

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        if self.context is None:
            return self.classifier(support, labels, num_classes)
        return Head(self._in_context, rows=support, labels=labels, num_classes=num_classes)

    def _in_context(self, query: Tensor, rows: Tensor, labels: Tensor, num_classes: int) -> Tensor:
        assert self.context is not None
        rows, queries = self.context(rows, query)
        head = self.classifier(rows, labels, num_classes)
        return head(queries).view(*query.shape[:-1], num_classes)

    def _encoder_options(self) -> dict[str, Any]:
        names = ("separate_encoders", "fce", "fce_joint", "fce_steps")
        return {name: self.options[name] for name in names if self.options.get(name)}

    def loss(self, episodes: Episodes) -> Tensor:
        support, query = self.embed_episodes(episodes)
        targets = episodes.targets
        if self.context is not None:
            support, query = self.context(support, query, episodes.seeds)
            targets = targets.repeat(len(episodes.seeds)).view(query.shape[:-1])
        return self.fused_loss(query, support, episodes.labels, targets, episodes.way)

    @abstractmethod
    def classifier(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        """Return the head for these support rows."""

    @abstractmethod
    def fused_loss(self, query: Tensor, support: Tensor, labels: Tensor, targets: Tensor, num_classes: int) -> Tensor:
        """Return the queries' loss against their `targets`, by a fused operation."""
