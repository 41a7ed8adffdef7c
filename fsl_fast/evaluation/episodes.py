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
from fsl_fast.inference.calibration import Prior, fit_scale
from fsl_fast.inference.episodes import EmbeddedEpisodes, Sampler
from fsl_fast.inference.held_out import hold_out, stratified_folds
from fsl_fast.inference.scorer import Scorer
from fsl_fast.store.features import Features
from fsl_kernels.native.selection import row_maxima


class Outcomes(NamedTuple):
    correct: Tensor  # [episodes, queries]
    probabilities: Tensor  # [episodes, queries]: of the answers that were given
    aurocs: Tensor  # [episodes], or empty


class Measures(NamedTuple):
    accuracies: Tensor  # [episodes]
    reliability: Reliability
    aurocs: Tensor  # [episodes], or empty


def with_unknown_classes(sampler: Sampler) -> EpisodeSampler:
    """Return a sampler of twice the classes. The first half of each of its episodes is that of the given one.

    Where the images have groups, the given one is therefore held to those deals of them that have so many classes.
    """
    if not isinstance(sampler, EvaluationSampler) or sampler.is_varied:
        raise InputError("--open-set needs one way and one shot, and no --imbalance.")
    usable = sum(count >= sampler.shot + sampler.query for count in sampler.data.counts)
    if usable < 2 * sampler.way:
        raise InputError(f"--open-set needs twice --way classes, {2 * sampler.way}, and there are {usable}.")
    wider = EpisodeSampler(sampler.data, 2 * sampler.way, sampler.shot, sampler.query, seed=sampler.seed)
    sampler.deals = wider.deals
    return wider


@dataclass
class Evaluator:
    """Answers the queries of embedded episodes, and measures those answers."""

    episodes: EmbeddedEpisodes
    prior: Prior | None = None  # with one, the scale is fitted to each support set
    open_set: EpisodeSampler | None = None  # with one, the AUROC is measured
    _known_folds: dict[tuple[int, ...], list[Tensor]] = field(default_factory=dict)

    def measure(self, count: int, group: ProcessGroup = SINGLE_PROCESS) -> Measures:
        """Score the first `count` episodes."""
        parts = self.episodes.map(self._outcomes, _measures, count, group)
        accuracies, reliabilities, aurocs = zip(*parts, strict=True)
        order = torch.cat(self.episodes.sampler.by_way(count)).argsort()
        return Measures(torch.cat(accuracies)[order], Reliability.pooled(reliabilities), torch.cat(aurocs))

    def answers(self, scorer: Scorer, batch: Batch, query: Features) -> tuple[Tensor, Tensor]:
        """Return each query's most probable label, `[E, Q]`, and that probability."""
        log_probs = scorer.log_probs(query)
        best, labels = row_maxima(log_probs)
        if self.prior is None:
            return labels, best.exp()

        def as_queries(fold: Tensor) -> Features:
            return self.episodes.queries(batch.support[:, fold])

        held_out = hold_out(scorer, self._folds(batch), as_queries, log_probs.device, with_similarity=False)
        scale = fit_scale(held_out.log_probs, held_out.targets, self.prior)
        return labels, (scale[:, None, None] * log_probs).softmax(-1).amax(-1)

    def _folds(self, batch: Batch) -> list[Tensor]:
        """Return the folds of a batch's support sets. A column of padded labels holds one class, or padding."""
        way, shot = batch.classes.shape[1], self.episodes.sampler.shot
        # Reading the labels waits for a GPU, and only those of unpadded episodes do not follow from the way.
        key = tuple(batch.labels.tolist()) if self.episodes.is_unpadded else (way,)
        if key not in self._known_folds:
            labels = batch.labels if batch.labels.ndim == 1 else episode_labels(way, shot, batch.labels.device)
            self._known_folds[key] = stratified_folds(labels, self.episodes.model)
        return self._known_folds[key]

    def _outcomes(self, numbers: Tensor) -> Outcomes:
        batch = self.episodes.batch(numbers)
        scorer = self.episodes.scorer(batch)
        labels, probabilities = self.answers(scorer, batch, self.episodes.queries(batch.query))
        aurocs = torch.empty(0)
        if self.open_set:
            rows, _ = self.open_set.indices(to_device(numbers, self.open_set.device))
            queries = self.episodes.queries(rows[..., self.open_set.shot :].flatten(1))
            of_known, of_unknown = scorer.similarity(queries).view(len(numbers), -1).chunk(2, -1)
            aurocs = auroc(of_known, of_unknown)
        return Outcomes(labels == batch.targets, probabilities, aurocs)


def _measures(outcomes: Outcomes) -> Measures:
    correct, probabilities, aurocs = outcomes
    return Measures(correct.sum(-1).double() / correct.shape[1], Reliability.of(probabilities, correct), aurocs)
