"""One update of the weights, from a batch of episodes. Training and fine-tuning share it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fsl_fast._utils.devices import choose_precision, without_tf32
from fsl_fast._utils.errors import InputError
from fsl_fast._utils.process_group import SINGLE_PROCESS, ProcessGroup
from fsl_fast.datasets.episodes import Episodes
from fsl_fast.methods.base import Method
from fsl_fast.training.recipes import OPTIMIZERS, SCHEDULES, Recipe


class Update:
    """A model with its optimiser and the schedule of its learning rate.

    Shapes are static and nothing is read back to the host. All that changes between updates lives in device tensors,
    so a CUDA graph of one update replays as the following ones.
    """

    def __init__(
        self, model: Method, recipe: Recipe, device: torch.device, precision: str, group: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        self.device = device
        self.recipe = recipe
        self.group = group
        self.precision = choose_precision(precision, device)
        self.model = model.to(device).train()
        if recipe.freeze:
            model.backbone.eval()
        self.number = torch.zeros((), dtype=torch.int64, device=device)  # of the updates so far
        self.lr = torch.tensor(recipe.lr, dtype=torch.float32, device=device)
        self.parts: dict[str, Tensor] = {}  # for each named part of the loss, [sum, count] since it was last zeroed
        self.optimizer = self._build_optimizer()

    def learn(self, episodes: Episodes) -> Tensor:
        """Update the weights once from these episodes, and return the loss."""
        self.optimizer.zero_grad()
        with without_tf32(self.device):  # in bfloat16 too, where a head's LSTM stays in float32
            with self._autocast():
                loss = self._total(self.model.loss(episodes))
            loss.backward()
        loss = loss.detach()
        if self.group.size > 1:
            self.group.average_([loss, *self._differing_between_processes()])
        self.lr.copy_(self.recipe.lr * SCHEDULES[self.recipe.schedule](self.number, self.recipe.episodes))
        self.optimizer.step()
        self.number += 1
        return loss

    def _total(self, loss: Any) -> Tensor:
        """Return the number to minimise, from what a method's `loss` returned.

        Named parts are summed, unless one is called "loss": then that counts, and the others are only logged.
        """
        parts = loss if isinstance(loss, Mapping) else {"loss": loss}
        for name, part in parts.items():
            if not isinstance(name, str) or not isinstance(part, Tensor) or part.numel() != 1:
                raise InputError("loss must return a tensor of one number, or a dict of such tensors by name.")
            if name != "loss":
                # In place and on the device, where a CUDA graph can repeat it.
                if name not in self.parts:
                    self.parts[name] = torch.zeros(2, device=self.device)
                self.parts[name][0].add_(part.detach().reshape(()))
                self.parts[name][1].add_(1)
        total: Any = parts["loss"] if "loss" in parts else sum(part.reshape(()) for part in parts.values())
        if not getattr(total, "requires_grad", False):
            raise InputError(
                "The loss has no gradient. Compute it from the model's weights, with no .item() or .detach()."
            )
        return total.reshape(())

    def optimizer_tensors(self) -> dict[str, Tensor]:
        """Return the optimiser's state, under the names that a checkpoint gives it."""
        tensors = {}
        for index, state in self.optimizer.state_dict()["state"].items():
            for name, tensor in state.items():
                tensors[f"optimizer.{index}.{name}"] = tensor
        return tensors

    def restore(self, number: int, tensors: dict[str, Tensor]) -> None:
        """Set the number of updates, and the optimiser's state from a checkpoint's tensors."""
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        for key, tensor in tensors.items():
            if key.startswith("optimizer."):
                _, index, name = key.split(".")
                weight = weights[int(index)]
                # A fused update takes a moment to be laid out as its weight is, which may be channels-last.
                like = tensor if name == "step" else weight
                self.optimizer.state[weight][name] = torch.empty_like(like, device=self.device).copy_(tensor)
        self.number.fill_(number)

    @contextmanager
    def rolled_back(self) -> Iterator[None]:
        """Undo the steps that are taken inside. That is done in place, so that every tensor keeps its address."""
        saved = {tensor: tensor.detach().clone() for tensor in self._state()}
        try:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else [], device_type="cuda"):
                yield
        finally:
            for tensor in self._state():
                if tensor in saved:
                    tensor.detach().copy_(saved[tensor])
                else:  # the optimiser made it meanwhile, and zero is where each of ours starts
                    tensor.detach().zero_()

    def _differing_between_processes(self) -> list[Tensor]:
        """Return the gradients and batch norm's running statistics.

        A weight that only some processes used has a gradient of zero in the others.
        """
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        used_anywhere = self.group.any(*(weight.grad is not None for weight in weights))
        tensors = []
        for weight, is_used in zip(weights, used_anywhere, strict=True):
            if is_used:
                if weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
                tensors.append(weight.grad)
        for module in self.model.modules():
            if module.training and getattr(module, "track_running_stats", False):
                tensors += [buffer for buffer in module.buffers() if buffer.is_floating_point()]
        return tensors

    def _state(self) -> list[Tensor]:
        """Return every tensor that an update changes."""
        moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        return [self.number, self.lr, *self.model.parameters(), *self.model.buffers(), *moments, *self.parts.values()]

    def _autocast(self) -> torch.autocast:
        # A cached cast of a weight would outlive a CUDA graph's capture.
        device_type = "cuda" if self.device.type == "cuda" else "cpu"
        return torch.autocast(device_type, torch.bfloat16, enabled=self.precision == "bfloat16", cache_enabled=False)

    def _build_optimizer(self) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if not trained:
            raise InputError("There is nothing to train: no parameter of the method or its backbone needs a gradient.")
        # Decay would pull a learned scale, a bias or a norm's gain towards a value that means nothing.
        groups = [
            {"params": [weight for weight in trained if weight.ndim > 1], "weight_decay": self.recipe.weight_decay},
            {"params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        groups = [group | {"lr": self.lr} for group in groups if group["params"]]
        return OPTIMIZERS[self.recipe.optimizer](groups, fused=True)
