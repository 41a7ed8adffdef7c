"""What is measured of each episode: accuracy, calibration, and how well unknown classes are told."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.process_group import SINGLE_PROCESS, ProcessGroup
from fsl_fast._utils.tensors import evaluating
from fsl_fast.datasets.episodes import EpisodeSampler, episode_labels
from fsl_fast.datasets.evaluation_sampler import Batch, EvaluationSampler
from fsl_fast.inference.calibration import Calibration, Prior
from fsl_fast.inference.episodes import EmbeddedEpisodes
from fsl_fast.inference.held_out import hold_out, stratified_folds
from fsl_fast.inference.scorer import Scorer
from fsl_fast.metrics import Reliability, auroc
from fsl_kernels.native.selection import row_maxima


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
        batches = self.episodes.batches(count)
        numbers = torch.cat(batches)
        with evaluating(self.episodes.model):
            parts = group.map(self._measure, numbers.split(1) if singly else batches)
        accuracies, reliabilities, aurocs = zip(*parts, strict=True)
        return Measures(
            torch.cat(accuracies)[numbers.cpu().argsort()], Reliability.pooled(reliabilities), torch.cat(aurocs)
        )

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
        return labels, Calibration.of(held_out, self.prior).probabilities(log_probs).amax(-1)

    def _folds(self, batch: Batch) -> list[Tensor]:
        """Most batches have the same labels. A column of padded ones holds one class, or padding."""
        way, shot = batch.classes.shape[1], self.episodes.sampler.shot
        labels = batch.labels if batch.labels.ndim == 1 else episode_labels(way, shot, batch.labels.device)
        if (key := tuple(labels.tolist())) not in self._known_folds:
            self._known_folds[key] = stratified_folds(labels, self.episodes.model)
        return self._known_folds[key]

    def _measure(self, numbers: Tensor) -> Measures:
        episodes, aurocs = self.episodes, torch.empty(0)
        scorer = episodes.scorer(batch := episodes.batch(numbers))
        labels, probabilities = self.answers(scorer, batch, episodes.queries(batch.query))
        correct = labels == batch.targets
        if sampler := self.open_set:
            both = episodes.queries(sampler.indices(numbers)[0][..., sampler.shot :].flatten(1))
            aurocs = auroc(*scorer.similarity(both).chunk(2, -1))
        accuracies = correct.sum(-1).cpu().double() / correct.shape[1]
        return Measures(accuracies, Reliability.of(probabilities, correct), aurocs.cpu())
