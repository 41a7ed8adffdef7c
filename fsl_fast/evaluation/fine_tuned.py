"""A method that is fine-tuned on each episode's support set."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.episodes import Episodes
from fsl_fast.datasets.images import ImageSet, as_float
from fsl_fast.encoders.network import embed_images
from fsl_fast.methods.base import Method, weights_to_train
from fsl_fast.methods.parts.head import Classifier
from fsl_fast.training.fine_tuning import EPISODE_STEPS, LR, FineTuning, check_converged, fine_tune
from fsl_fast.training.update import Update

BASE = 1 << 16  # a number is held as two digits, which float32 keeps exact
Augmenter = Callable[[Tensor, Tensor], Tensor]  # takes an episode's images and the number of the step


class FineTuned(Method):
    """A wrapper that fine-tunes a copy of any method in each episode.

    Each episode has an encoder of its own, so what stands for an embedding is only a row number of `images`.
    """

    is_slow: ClassVar[bool] = True

    def __init__(self, model: Method, images: ImageSet, augment: Augmenter, tuning: FineTuning) -> None:
        super().__init__(nn.Identity(), replace(model.info, width=2))
        self.model = model
        self.images = images
        self.augment = augment
        self.settings = tuning.recipe(EPISODE_STEPS, LR, optimizer="adam", schedule="constant")
        if len(images.shape) != 3 or model.zero_shot:
            raise InputError("--finetune needs support images. Stored embeddings and zero-shot episodes have none.")
        if model.episodic and not (list(model.backbone.parameters()) or weights_to_train(model)):
            raise InputError("--finetune needs an encoder with weights.")

    @property
    def numbered(self) -> ImageSet:
        """The data set to score it on: the same classes, with each image's number in its place."""
        numbers = torch.arange(sum(self.images.counts), device=self.images.images.device)
        return replace(self.images, images=torch.stack([numbers // BASE, numbers % BASE], 1).float())

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        def classify(query: Tensor) -> Tensor:
            # The episodes take turns, so that each copy of the model is dropped before the next is made.
            log_probs = [
                self._classify(self._images(support_numbers), self._images(query_numbers), labels, num_classes)
                for support_numbers, query_numbers in zip(support, query, strict=True)
            ]
            return torch.stack(log_probs)

        return classify

    def _images(self, numbers: Tensor) -> Tensor:
        """Return the images that these rows of `numbered` stand for."""
        rows = numbers[:, 0].long() * BASE + numbers[:, 1].long()
        return as_float(self.images.images.index_select(0, rows))

    def _classify(self, support: Tensor, query: Tensor, labels: Tensor, num_classes: int) -> Tensor:
        """Return the log-probabilities of one episode's queries, from a copy that is tuned on its support images."""
        model = self._tuned(support, labels, num_classes)
        head = model.condition(embed_images(model, support, "support")[None], labels, num_classes)
        log_probs = head(embed_images(model, query, "query")[None])[0]
        check_converged(log_probs, self.settings)
        return log_probs

    def _tuned(self, support: Tensor, labels: Tensor, num_classes: int) -> Method:
        """Return a tuned copy of the model. Its queries are augmented support images, which works at one shot too."""
        model = self.model.copy_for_episode(support, labels, num_classes).requires_grad_()
        class_rows = [(labels == label).nonzero()[:, 0] for label in range(num_classes)]
        shots = torch.arange(max(map(len, class_rows)), device=labels.device)
        # A class with fewer shots than the others repeats its images.
        images = torch.stack([support[rows[shots % len(rows)]] for rows in class_rows])[None]
        classes = torch.arange(num_classes, device=labels.device)[None]
        update = Update(model, self.settings, labels.device, "float32")

        def step() -> Tensor:
            views = torch.cat([images, self.augment(images, update.number)], 2)
            return update.learn(Episodes(views, classes, len(shots), update.number[None].clone()))

        fine_tune(update, step, None)
        return model
