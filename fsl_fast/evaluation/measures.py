"""What a test measures of each episode: accuracy, the honesty of its probabilities, and its sense of the unknown."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.process_group import ProcessGroup
from fsl_fast.datasets.episodes import EpisodeSampler
from fsl_fast.inference.episodes import EmbeddedEpisodes
from fsl_fast.methods.base import evaluating
from fsl_fast.metrics import MAX_FOLDS, Prior, Reliability, auroc, fit_scale, similarity
from fsl_kernels import ops
from fsl_kernels.native.selection import row_maxima


class Measures(NamedTuple):
    accuracies: Tensor  # [episodes]
    reliability: Reliability
    aurocs: Tensor  # [episodes], or empty


def with_strangers(own: EpisodeSampler) -> EpisodeSampler:
    """Twice the classes. The first half of each of its episodes is that of `own`."""
    usable = sum(count >= own.shot + own.query for count in own.data.counts)
    if usable < 2 * own.way:
        raise InputError(f"--open-set needs twice --way classes, {2 * own.way}, and there are {usable}.")
    return EpisodeSampler(own.data, 2 * own.way, own.shot, own.query, seed=own.seed)


@dataclass
class Examiner:
    episodes: EmbeddedEpisodes
    prior: Prior | None  # with one, the scale is fitted to each support set
    strangers: EpisodeSampler | None  # with one, the AUROC is measured

    def measure(self, count: int, group: ProcessGroup, *, singly: bool = False) -> Measures:
        """`singly` shares the episodes out one by one, for when each is slow."""
        batches = self.episodes.batches(count)
        with evaluating(self.episodes.model):
            parts = group.map(self._measure, torch.cat(list(batches)).split(1) if singly else batches)
        accuracies, reliabilities, aurocs = zip(*parts, strict=True)
        return Measures(torch.cat(accuracies), Reliability.pooled(reliabilities), torch.cat(aurocs))

    def answers(self, support_rows: Tensor, query_rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each query's most probable label, `[E, Q]`, and that probability."""
        log_probs = self.episodes.log_probs(support_rows, query_rows)
        best, answers = row_maxima(log_probs)
        if self.prior is None:
            return answers, best.exp()
        scale = fit_scale(*self._held_out(support_rows), self.prior)
        return answers, (scale[:, None, None] * log_probs).softmax(-1).amax(-1)

    def _measure(self, numbers: Tensor) -> Measures:
        support_rows, query_rows = self.episodes.rows(numbers)
        answers, probabilities = self.answers(support_rows, query_rows)
        correct = answers == self.episodes.targets
        aurocs = self._aurocs(self.strangers, numbers, support_rows) if self.strangers else torch.empty(0)
        accuracies = correct.sum(-1).cpu().double() / correct.shape[1]
        return Measures(accuracies, Reliability.of(probabilities, correct), aurocs.cpu())

    def _held_out(self, support_rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each support image as a query against the others. At one shot there are none."""
        sampler, labels = self.episodes.sampler, self.episodes.labels
        if sampler.shot < 2:
            return torch.empty(len(support_rows), 0, sampler.way, device=sampler.device), labels[:0]
        folds = torch.arange(len(labels), device=sampler.device) % sampler.shot % MAX_FOLDS
        masks = [folds == fold for fold in range(min(sampler.shot, MAX_FOLDS))]
        parts = [self.episodes.log_probs(support_rows[:, ~out], support_rows[:, out], labels[~out]) for out in masks]
        return torch.cat(parts, 1), torch.cat([labels[out] for out in masks])

    def _aurocs(self, sampler: EpisodeSampler, numbers: Tensor, support_rows: Tensor) -> Tensor:
        episodes = self.episodes
        support = functional.normalize(episodes.support[support_rows], dim=-1)
        queries = episodes.query[sampler.indices(numbers)[0][..., sampler.shot :].flatten(1)]
        means = ops.prototypes(support, episodes.labels, episodes.sampler.way, backend=episodes.model.backend)
        scores = similarity(queries, means)
        return auroc(*scores.chunk(2, -1))
