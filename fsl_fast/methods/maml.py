"""MAML (Finn, Abbeel and Levine, 2017): the network takes a few gradient steps on each support set.

The last layer starts at zero, so that one model serves any way. Its inputs are centred and scaled, without which its
steps overshoot. That and batch norm go by the support set alone, so a query's answer does not depend on the others.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from fsl_fast._utils.errors import check_count, check_flag, check_positive
from fsl_fast._utils.tensors import in_evaluation_mode, in_float32
from fsl_fast.datasets.episodes import Episodes
from fsl_fast.encoders.network import Role
from fsl_fast.methods.base import Info, Method
from fsl_fast.methods.parts.head import Head, one_hot

Weights = dict[str, Tensor]  # of one episode: the backbone's, by their position, and `last`
LAST_RATE = 5.0  # for each class, at the start of a training


class MAML(Method):
    copies_support = True
    recipe: ClassVar[Mapping[str, Any]] = {"way": 20, "query": 2, "episodes": 1500, "weight_decay": 0.0}

    def __init__(
        self,
        backbone: nn.Module,
        info: Info,
        steps: int = 2,
        lr: float = 0.02,
        first_order: bool = False,
        anil: bool = False,
    ) -> None:
        """`first_order` drops the second derivatives, and `anil` (Raghu et al., 2020) adapts only the last layer."""
        super().__init__(backbone, info)
        check_count("steps", steps)
        check_positive("lr", lr)
        check_flag("first_order", first_order)
        check_flag("anil", anil)
        self.steps, self.lr, self.first_order, self.anil = steps, lr, first_order, anil
        self.log_scale = nn.Parameter(torch.zeros(()))  # of the last layer's rate

    @property
    def has_one_encoder(self) -> bool:
        return True

    def embed(self, images: Tensor, role: Role) -> Tensor:
        """Each episode has a network of its own, so the images themselves go to `condition`."""
        return super().embed(images, role) if self.anil else images

    def loss(self, episodes: Episodes) -> Tensor | Mapping[str, Tensor]:
        if not self.anil and self.backbone.training:
            with torch.no_grad():  # for other heads on this encoder, which go by batch norm's running statistics
                self.backbone(episodes.images[:, :, 0].flatten(0, 1))
        return super().loss(episodes)

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Head:
        truth = one_hot(labels, num_classes)
        with in_float32(support):
            return Head(self._answer, support=support, **_each(lambda rows: self._adapted(rows, truth), support))

    def _answer(self, query: Tensor, support: Tensor, **weights: Tensor) -> Tensor:
        with in_float32(query):
            return _each(self._log_probs, weights, support, query)

    def _adapted(self, support: Tensor, truth: Tensor) -> Weights:
        weights = {"last": support.new_zeros(truth.shape[1], self.info.width)}
        weights |= {} if self.anil else {f"weight_{n}": x for n, x in enumerate(self.backbone.parameters())}
        # A class's row gets 1 / way of the mean loss, so the last layer's rate grows with the way.
        last_rate = LAST_RATE * truth.shape[1] * self.log_scale.exp()

        def loss(moving: Weights) -> Tensor:
            return -(self._log_probs(weights | moving, support) * truth).sum(1).mean()

        for step in range(self.steps):  # behind a last layer of zeros, the backbone has no gradient
            gradients = grad(loss)(weights if step else {"last": weights["last"]})
            for key, gradient in gradients.items():
                rate = last_rate if key == "last" else self.lr
                weights[key] = weights[key] - rate * (gradient.detach() if self.first_order else gradient)
        return weights

    def _log_probs(self, weights: Weights, support: Tensor, query: Tensor | None = None) -> Tensor:
        """Of the queries, or with none, of the support set."""
        count, rows = len(support), support if query is None else torch.cat([support, query])
        if not self.anil:
            named = {name: weights[f"weight_{n}"] for n, (name, _) in enumerate(self.backbone.named_parameters())}
            with in_evaluation_mode(self.backbone), _SupportStatistics(count):
                rows = functional_call(self.backbone, named, (rows,)).flatten(1)
        rows = rows - rows[:count].mean(0)
        rows = rows * (rows[:count].square().sum(1).mean() + 1e-12).rsqrt()
        return (rows[0 if query is None else count :] @ weights["last"].T).log_softmax(-1)


def _each(function: Callable, *arguments: Any) -> Any:
    """For each episode. One alone goes without vmap, which is slower and would fix an ONNX graph's batch size."""
    if len(arguments[-1]) > 1:
        return vmap(function)(*arguments)
    return tree_map(lambda x: x[None], function(*tree_map(lambda x: x[0], arguments)))


class _SupportStatistics(TorchFunctionMode):
    """Makes any backbone's batch norm go by the first `count` images."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is Tensor.contiguous:  # vmap knows no memory formats
            return args[0]
        if function is not functional.batch_norm:
            return function(*args, **(kwargs or {}))
        maps, axes = args[0], [0, *range(2, args[0].ndim)]
        variance, mean = torch.var_mean(maps[: self.count], axes, correction=0, keepdim=True)
        gain, bias = (
            default if kwargs[key] is None else kwargs[key].view(mean.shape)
            for key, default in (("weight", 1), ("bias", 0))
        )
        gain = gain * (variance + kwargs["eps"]).rsqrt()
        return maps * gain + (bias - mean * gain)
