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
    """A subclass defines `classifier` and `fused_loss`, on embeddings that have passed through the context."""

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
        for name, flag in (("fce", fce), ("fce_joint", fce_joint), ("separate_encoders", separate_encoders)):
            check_flag(name, flag)
        if fce and fce_joint:
            raise InputError("--fce and --fce-joint are two forms of one thing. Choose one.")
        if fce_steps is not None and not fce:
            raise InputError("--fce-steps needs --fce.")
        self.scale = scale
        self.context: FullContext | JointContext | None = JointContext(info.width) if fce_joint else None
        if fce:
            self.context = FullContext(info.width, fce_steps)
            self.options["fce_steps"] = self.context.steps
        self.query_backbone = copy.deepcopy(backbone) if separate_encoders else None
        self.copies_support, self.is_fused = fce_joint, self.context is None
        self.takes_padding = self.context is None

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        if self.context is None:
            return self.classifier(support, labels, num_classes)
        return Head(self._in_context, rows=support, labels=labels, num_classes=num_classes)

    def _in_context(self, query: Tensor, rows: Tensor, labels: Tensor, num_classes: int) -> Tensor:
        assert self.context is not None
        rows, queries = self.context(rows, query)
        return self.classifier(rows, labels, num_classes)(queries).view(*query.shape[:-1], num_classes)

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
    def classifier(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier: ...

    @abstractmethod
    def fused_loss(
        self, query: Tensor, support: Tensor, labels: Tensor, targets: Tensor, num_classes: int
    ) -> Tensor: ...
