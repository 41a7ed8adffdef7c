"""What is measured of each episode: accuracy, calibration, and how well unknown classes are told."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.process_group import SINGLE_PROCESS, ProcessGroup
from fsl_fast._utils.transfers import to_device
from fsl_fast.datasets.episodes import EpisodeSampler, episode_labels
from fsl_fast.datasets.evaluation_sampler import Batch, EvaluationSampler
from fsl_fast.evaluation.metrics import Reliability, auroc
from fsl_fast.inference.calibration import Prior, fit_scale, scaled_probabilities
from fsl_fast.inference.episodes import EmbeddedEpisodes
from fsl_fast.inference.held_out import hold_out, stratified_folds
from fsl_fast.inference.scorer import Scorer
from fsl_kernels.native.selection import row_maxima


class Outcomes(NamedTuple):
    correct: Tensor  # [episodes, queries]
    probabilities: Tensor  # [episodes, queries]: of the answers that were given
    aurocs: Tensor  # [episodes], or empty


class Measures(NamedTuple):
    accuracies: Tensor  # [episodes]
    reliability: Reliability
    aurocs: Tensor  # [episodes], or empty


def with_unknown_classes(own: EvaluationSampler) -> EpisodeSampler:
    """Twice the classes. The first half of each of its episodes is that of `own`."""
    if own.is_varied:
        raise InputError("--open-set needs one way and one shot, and no --imbalance.")
    usable = sum(count >= own.shot + own.query for count in own.data.counts)
    if usable < 2 * own.way:
        raise InputError(f"--open-set needs twice --way classes, {2 * own.way}, and there are {usable}.")
    return EpisodeSampler(own.data, 2 * own.way, own.shot, own.query, seed=own.seed)


@dataclass
class Evaluator:
    episodes: EmbeddedEpisodes
    prior: Prior | None = None  # with one, the scale is fitted to each support set
    open_set: EpisodeSampler | None = None  # with one, the AUROC is measured
    _known_folds: dict[tuple[int, ...], list[Tensor]] = field(default_factory=dict)

    def measure(self, count: int, group: ProcessGroup = SINGLE_PROCESS, *, singly: bool = False) -> Measures:
        """`singly` deals the episodes out one by one, for when each is slow."""
        parts = self.episodes.map(self._outcomes, _measures, count, group, singly=singly)
        accuracies, reliabilities, aurocs = zip(*parts, strict=True)
        order = torch.cat(self.episodes.sampler.by_way(count)).argsort()
        return Measures(torch.cat(accuracies)[order], Reliability.pooled(reliabilities), torch.cat(aurocs))

    def answers(self, scorer: Scorer, batch: Batch, query: Tensor) -> tuple[Tensor, Tensor]:
        """Each query's most probable label, `[E, Q]`, and that probability."""
        log_probs = scorer.log_probs(query)
        best, labels = row_maxima(log_probs)
        if self.prior is None:
            return labels, best.exp()
        folds = self._folds(batch)
        held_out = hold_out(
            scorer, folds, lambda fold: self.episodes.queries(batch.support[:, fold]), with_similarity=False
        )
        scale = fit_scale(held_out.log_probs, held_out.targets, self.prior)
        return labels, scaled_probabilities(log_probs, scale).amax(-1)

    def _folds(self, batch: Batch) -> list[Tensor]:
        """Most batches have the same labels. A column of padded ones holds one class, or padding."""
        way, shot = batch.classes.shape[1], self.episodes.sampler.shot
        # Reading the labels waits for a GPU, and only those of unpadded episodes do not follow from the way.
        key = tuple(batch.labels.tolist()) if self.episodes.is_unpadded else (way,)
        if key not in self._known_folds:
            labels = batch.labels if batch.labels.ndim == 1 else episode_labels(way, shot, batch.labels.device)
            self._known_folds[key] = stratified_folds(labels, self.episodes.model)
        return self._known_folds[key]

    def _outcomes(self, numbers: Tensor) -> Outcomes:
        episodes, aurocs = self.episodes, torch.empty(0)
        scorer = episodes.scorer(batch := episodes.batch(numbers))
        labels, probabilities = self.answers(scorer, batch, episodes.queries(batch.query))
        if sampler := self.open_set:
            rows, _ = sampler.indices(to_device(numbers, sampler.device))
            both = episodes.queries(rows[..., sampler.shot :].flatten(1))
            aurocs = auroc(*scorer.similarity(both).chunk(2, -1))
        return Outcomes(labels == batch.targets, probabilities, aurocs)


def _measures(outcomes: Outcomes) -> Measures:
    correct, probabilities, aurocs = outcomes
    return Measures(correct.sum(-1).double() / correct.shape[1], Reliability.of(probabilities, correct), aurocs)
