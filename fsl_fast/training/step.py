"""One optimiser step, from drawing the episode to moving the weights."""

from dataclasses import replace

import torch
from torch import Tensor

from fsl_fast._utils.process_group import SINGLE_PROCESS, ProcessGroup
from fsl_fast._utils.randomness import stream_key
from fsl_fast._utils.tensors import evaluating
from fsl_fast.datasets.augment import augment, augment_photos
from fsl_fast.datasets.episodes import Episodes, EpisodeSampler
from fsl_fast.datasets.images import ImageSet, as_float
from fsl_fast.encoders.network import is_built_in
from fsl_fast.methods.base import Method, check_log_probs
from fsl_fast.training.recipes import Recipe
from fsl_fast.training.update import Update


class Step(Update):
    """Each call trains `model` on the next episodes and returns the loss. It computes on the device of `images`."""

    def __init__(
        self,
        model: Method,
        images: ImageSet,
        recipe: Recipe,
        *,
        seed: int = 0,
        group: ProcessGroup = SINGLE_PROCESS,
        precision: str = "auto",
    ) -> None:
        self.sampler = EpisodeSampler(images, recipe.way, recipe.shot, recipe.query, seed=seed, rank=group.rank)
        super().__init__(model, recipe, images.images.device, precision, group)
        self._in_batch = torch.arange(recipe.batch, device=self.device)
        self._augment_key = stream_key("augment", seed, group.rank)

    def __call__(self) -> Tensor:
        episodes = self._episodes()
        if self.recipe.augment and self.recipe.photos:
            episodes = replace(episodes, images=augment_photos(episodes.images, self._augment_key, self.number))
        elif self.recipe.augment:
            images = augment(episodes.images, self._augment_key, self.number, mirror=self.recipe.mirror)
            episodes = replace(episodes, images=images)
        return self.learn(episodes)

    def check_head(self) -> None:
        """Check, before the first step, that the head of a user's own method gives log-probabilities."""
        if is_built_in(self.model):
            return
        episodes = self._episodes()
        with evaluating(self.model):
            log_probs = self.model.classify(episodes)
        queries = episodes.targets.expand(len(episodes.seeds), -1)
        check_log_probs(self.model, log_probs, queries, episodes.way)

    def accuracy(self) -> float:
        """Return the accuracy on the next episodes. It is measured apart, so that a loss need not supply it."""
        episodes = self._episodes()
        with evaluating(self.model), self._autocast():
            return (self.model.classify(episodes).argmax(-1) == episodes.targets).float().mean().item()

    def is_finite(self) -> bool:
        """Return whether the weights, and the embeddings of a few images, are finite."""
        images = next(iter(self.sampler.data.images.split(4)))
        with evaluating(self.model):
            embeddings = self.model.embed(as_float(images), "query")
        return all(tensor.isfinite().all() for tensor in (embeddings, *self.model.parameters()))

    def _episodes(self) -> Episodes:
        """Draw the episodes of the next step."""
        return self.sampler.sample(self.number * self.recipe.batch + self._in_batch)
