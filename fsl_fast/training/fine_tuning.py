"""Fine-tuning at test time: for each episode, a copy of the model is trained on the support set alone."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import DivergedError, InputError, check_count, check_rate
from fsl_fast.datasets.episodes import Episodes
from fsl_fast.datasets.images import ImageSet, as_float
from fsl_fast.methods.base import Classifier, Method, Role

DEFAULT_STEPS, DEFAULT_LR = 10, 1e-4
BASE = 1 << 16  # a number is held as two digits, which float32 keeps exact
Augmenter = Callable[[Tensor, Tensor], Tensor]  # of an episode's images and the step


def freeze_statistics(model: nn.Module) -> None:
    """Evaluation mode, but for LSTMs: cuDNN's has a gradient only while training."""
    for part in model.modules():
        part.training = isinstance(part, nn.RNNBase)


class FineTuned(Method):
    """Wraps any method. Each episode has an encoder of its own, so an embedding is only a row number of `images`."""

    def __init__(
        self, model: Method, images: ImageSet, augment: Augmenter, steps: int | None = None, lr: float | None = None
    ) -> None:
        super().__init__(nn.Identity(), replace(model.info, width=2))
        self.model, self.images, self.augment = model, images, augment
        self.steps, self.lr = DEFAULT_STEPS if steps is None else steps, DEFAULT_LR if lr is None else lr
        check_count("finetune_steps", self.steps)
        check_rate("finetune_lr", self.lr)
        if len(images.shape) != 3 or images.metadata is not None:
            raise InputError("--finetune needs support images. Stored embeddings and zero-shot episodes have none.")
        if all(name.startswith("scale.") for name, _ in model.named_parameters()):
            raise InputError("--finetune needs an encoder with weights.")

    @property
    def numbered(self) -> ImageSet:
        """The data set to score it on: the same classes, with each image's number in its place."""
        numbers = torch.arange(sum(self.images.counts), device=self.images.images.device)
        return replace(self.images, images=torch.stack([numbers // BASE, numbers % BASE], 1).float())

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        def classify(query: Tensor) -> Tensor:  # a copy is dropped before the next is made
            pairs = zip(map(self._images, support), map(self._images, query), strict=True)
            return torch.stack([self._classify(known, asked, labels, num_classes) for known, asked in pairs])

        return classify

    def _images(self, numbers: Tensor) -> Tensor:
        return as_float(self.images.images.index_select(0, (numbers[:, 0].long() * BASE + numbers[:, 1].long())))

    def _classify(self, support: Tensor, query: Tensor, labels: Tensor, num_classes: int) -> Tensor:
        model = self._tuned(support, labels, num_classes).eval()

        def embed(images: Tensor, role: Role) -> Tensor:
            return torch.cat([model.embed(some, role) for some in images.split(128)])[None]

        log_probs = model.condition(embed(support, "support"), labels, num_classes)(embed(query, "query"))[0]
        if log_probs.isnan().any():
            raise DivergedError(f"Fine-tuning diverged. Try a lower --finetune-lr than {self.lr:g}.")
        return log_probs

    def _tuned(self, support: Tensor, labels: Tensor, num_classes: int) -> Method:
        """Augmented views of the support images are the queries, which works at one shot too."""
        model = self.model.copy_for_episode(support, labels, num_classes).requires_grad_()
        freeze_statistics(model)
        members = [(labels == label).nonzero()[:, 0] for label in range(num_classes)]
        places = torch.arange(max(map(len, members)), device=labels.device)
        images = torch.stack([support[rows[places % len(rows)]] for rows in members])[None]
        classes = torch.arange(num_classes, device=labels.device)[None]
        optimizer = torch.optim.Adam(model.parameters(), self.lr)
        with torch.enable_grad():
            for step in torch.arange(self.steps, device=labels.device):
                episodes = Episodes(
                    torch.cat([images, self.augment(images, step)], 2), classes, len(places), step[None]
                )
                optimizer.zero_grad()
                model.loss(episodes).backward()
                optimizer.step()
        return model
