"""A linear discriminant for each of the encoder's pooled features, weighed by how well it classifies left-out examples.

With an encoder that gives one feature, it is that one discriminant.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.caching import cached_property
from fsl_fast._utils.tensors import in_float32
from fsl_fast.encoders.backbones.pooling import PRIOR
from fsl_fast.methods.base import USUAL_COSINE_SCALE, Blocks, Info
from fsl_fast.methods.feature_head import FeatureHead
from fsl_fast.methods.parts.discriminant import TINY, Whitening, distances_to_means, left_out_distances
from fsl_fast.methods.parts.groups import folds_of_groups
from fsl_fast.methods.parts.head import Head
from fsl_fast.methods.parts.moments import Moments

MAX_LEFT_OUT = 256  # the most rows that are left out to weigh the features
MAX_SCORES = 1 << 20  # the most of those rows times the classes
LOSS_POWER = 8.0  # a feature's weight falls with this power of its loss
ROWS_AT_HALF_POWER = 10  # with this many left-out rows, that power is halved
LOSS_FLOOR = 0.1  # so that among features that are all right, none takes all the weight
LOGIT_FACTORS = (1, 1.5, 2, 3, 4, 6, 9)  # a feature's loss is its least with any of these
USUAL_NOISE = 0.42  # within a class, as a share of the variance
MIN_NOISE = 0.1  # as the same share; less makes answers no surer
MAX_SHOT = 20  # beyond it, answers get no surer
USUAL_SCALE = 18.0  # of logits in units of the support set's variance, as 20 is of cosines
GROUP_FOLDS = 5  # each takes a fit of its own
ROWS_AT_ONCE = 4096  # that are read to take a fold out of the moments


@dataclass
class _Fit:
    """What the discriminants need to know of a set of rows."""

    centre: Tensor  # [E, features, 1, D]: the mean of all rows
    means: Tensor  # [E, features, classes, D], less the centre
    counts: Tensor  # [classes]
    whitening: Whitening
    within: Tensor  # [E, features]: the trace of the within-class scatter

    @classmethod
    def of(cls, means: Tensor, counts: Tensor, whitening: Whitening, within: Tensor) -> "_Fit":
        centre = (means * counts[:, None]).sum(2, keepdim=True) / int(counts.sum())
        return cls(centre, means - centre, counts, whitening, within)

    @cached_property
    def whitened_means(self) -> Tensor:
        return self.whitening(self.means)


class _LeftOut(NamedTuple):
    """Support rows, each measured against the means of a fit that lacked it."""

    distances: Tensor  # [E, features, N, classes]
    labels: Tensor  # [N]
    counts: Tensor  # [N, classes]: how many rows each of those means had
    independent: int  # how many of the rows count, which is one for each group of a class


class LDA(FeatureHead):
    """Fit a linear discriminant to each pooled feature, and add up their logits.

    Each discriminant has a shrunk within-class covariance. A feature's weight falls with its leave-one-out loss on the
    support set, and is fixed if no class has two examples. Examples with groups are left out by group. This method has
    no options.
    """

    takes_layers = True
    takes_padding = False

    def __init__(self, backbone: nn.Module, info: Info) -> None:
        super().__init__(backbone, info, USUAL_SCALE)

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Head:
        with in_float32(support):
            is_example = labels >= 0
            rows = self._features(support[:, is_example])
            labels = labels[is_example]
            fit = self._fit(rows, labels, num_classes)
            chosen = _choose_left_out(labels, fit.counts)
            return self._head(fit, _leave_out_rows(fit, rows[:, :, chosen], labels[chosen]))

    def condition_with_groups(self, support: Tensor, labels: Tensor, num_classes: int, groups: Tensor) -> Head:
        """Fit the head to examples that come in groups. Whole groups are then left out to weigh the features."""
        with in_float32(support):
            rows = self._features(support)

            def without(is_out: Tensor) -> _Fit:
                is_kept = ~is_out.to(rows.device)
                return self._fit(rows[:, :, is_kept], labels[is_kept], num_classes)

            fit = self._fit(rows, labels, num_classes)
            left_out = _leave_out_groups(fit, labels.cpu(), groups, without, lambda chosen: rows[:, :, chosen])
            return self._head(fit, left_out)

    def condition_on_blocks(self, blocks: Blocks, num_classes: int) -> Head:
        return self.condition_on_moments(self.moments(blocks, num_classes), blocks)

    def moments(self, blocks: Blocks, num_classes: int) -> Moments:
        """Return the moments of these rows. Those of two sets add up to those of both."""
        sums = self._class_sums(blocks, num_classes)
        counts = _class_counts(blocks.labels, num_classes).to(sums.device)
        means = sums / counts.clamp(min=1)[:, None]
        rounded_means = means.float()
        scatter = sums.new_zeros(len(sums), sums.shape[2], sums.shape[2])
        for block, labels in blocks:
            residuals = self._features(block.float()).sub_(rounded_means[:, labels]).mul_(labels[:, None] >= 0)
            scatter += residuals.mT @ residuals
        return Moments(counts, means, scatter)

    def condition_on_moments(self, moments: Moments, blocks: Blocks, groups: Tensor | None = None) -> Head:
        """Fit the head to the blocks that have these moments. It reads only the rows that weigh the features."""
        fit, labels, device = _fit_of_moments(moments), blocks.labels, moments.counts.device

        def take(indices: Tensor) -> Tensor:
            return self._features(blocks.take(indices))[None]

        def without(is_out: Tensor) -> _Fit:
            rest = moments
            for indices in is_out.nonzero()[:, 0].split(ROWS_AT_ONCE):
                rest -= self._moments_of_rows(take(indices)[0], labels[indices].to(device), len(fit.counts))
            return _fit_of_moments(rest)

        if groups is not None:
            return self._head(fit, _leave_out_groups(fit, labels, groups, without, take))
        chosen = _choose_left_out(labels, fit.counts.cpu())
        return self._head(fit, _leave_out_rows(fit, take(chosen), labels[chosen].to(device)))

    def _fit(self, rows: Tensor, labels: Tensor, num_classes: int) -> _Fit:
        """Fit `[E, features, N, D]` rows, none of which is padding."""
        counts = labels.bincount(minlength=num_classes)
        means = self.means(rows.flatten(0, 1), labels, num_classes).unflatten(0, rows.shape[:2])
        residuals = rows - means[:, :, labels]
        whitening = Whitening.of_residuals(residuals, _degrees_of_freedom(counts))
        return _Fit.of(means, counts, whitening, residuals.square().sum((2, 3)))

    def _moments_of_rows(self, rows: Tensor, labels: Tensor, num_classes: int) -> Moments:
        means = self.means(rows, labels, num_classes)
        residuals = rows - means[:, labels]
        return Moments(_class_counts(labels, num_classes), means.double(), (residuals.mT @ residuals).double())

    def _class_sums(self, blocks: Blocks, num_classes: int) -> Tensor:
        """Return the `[features, classes, D]` sums of each class's rows, in float64."""
        sums: Any = 0.0
        for block, labels in blocks:
            means = self.means(self._features(block.float()), labels, num_classes)
            sums += means.double() * _class_counts(labels, num_classes)[:, None]
        return sums

    def _features(self, rows: Tensor) -> Tensor:
        """Split `[..., N, features · D]` rows into `[..., features, N, D]`, each at unit length."""
        num_features = len(PRIOR) if rows.shape[-1] == len(PRIOR) * self.info.width else 1
        return functional.normalize(rows.unflatten(-1, (num_features, -1)), dim=-1).transpose(-2, -3)

    def _head(self, fit: _Fit, left_out: _LeftOut | None) -> Head:
        """Return the weighted sum of the features' discriminants."""
        means, centre, counts = fit.means, fit.centre, fit.counts
        between = (means.square().sum(3) * counts).sum(2)
        variance = (fit.within + between) / max(int(counts.sum()) - 1, 1) + TINY
        prior = torch.tensor(list(PRIOR.values())[: means.shape[1]], device=means.device)
        if left_out is not None:
            weights, biases, shares = _fit_few_shot(fit, variance, prior, left_out)
        else:
            weights, biases, shares = _fit_one_shot(fit, variance, prior)
        factors = (self.scale * shares / variance)[..., None]
        uncentred_biases = biases - (weights * centre).sum(3)
        biases = (uncentred_biases * factors).sum(1).where(counts > 0, -math.inf)
        return Head(_answer, weights=weights * factors[..., None], biases=biases)

    def _scale_of_cosines(self) -> float:
        return USUAL_COSINE_SCALE


def _answer(query: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """Return log-probabilities by `[E, features, classes, D]` weights. A query's features count at unit length."""
    with in_float32(query):
        logits = biases[:, None]
        for feature, feature_weights in zip(query.chunk(weights.shape[1], -1), weights.unbind(1), strict=True):
            scores = feature @ feature_weights.mT
            lengths = torch.linalg.vector_norm(feature, dim=-1, keepdim=True).clamp(min=1e-12)
            logits = logits + scores / lengths
        return logits.log_softmax(-1)


def _fit_of_moments(moments: Moments) -> _Fit:
    whitening = Whitening.of_scatter(moments.scatter.float()[None], _degrees_of_freedom(moments.counts))
    within = moments.scatter.diagonal(0, 1, 2).sum(1).float()
    return _Fit.of(moments.means.float()[None], moments.counts, whitening, within[None])


def _leave_out_rows(fit: _Fit, rows: Tensor, labels: Tensor) -> _LeftOut | None:
    """Leave out each of these support rows alone, in closed form. It gives None if there are none."""
    if not len(labels):
        return None
    distances = left_out_distances(fit.whitening, fit.means, fit.whitened_means, fit.counts, rows - fit.centre, labels)
    return _LeftOut(distances, labels, fit.counts - functional.one_hot(labels, len(fit.counts)), len(labels))


def _leave_out_groups(
    fit: _Fit, labels: Tensor, groups: Tensor, without: Callable[[Tensor], _Fit], take: Callable[[Tensor], Tensor]
) -> _LeftOut | None:
    """Leave out whole groups, a fold at a time. It gives None if every group has all the rows of some class.

    `without` fits all rows but those of a mask, and `take` gives the rows at some indices, both on the CPU.
    """
    is_example = labels >= 0
    folds = folds_of_groups(labels[is_example], groups[is_example], GROUP_FOLDS)
    row_folds = torch.full_like(labels, -1).masked_scatter(is_example, folds[groups[is_example]])
    chosen = _choose_left_out(labels.where(row_folds >= 0, -1), fit.counts.cpu())
    if not len(chosen):
        return None
    chosen = chosen[row_folds[chosen].argsort(stable=True)]
    distances, counts = [], []
    for fold in row_folds[chosen].unique():
        asked = chosen[row_folds[chosen] == fold]
        rest = without(torch.isin(groups, groups[asked]) & is_example)
        distances.append(distances_to_means(rest.whitening, rest.means, take(asked) - rest.centre))
        counts.append(rest.counts.expand(len(asked), -1))
    independent = len((groups[chosen] * len(fit.counts) + labels[chosen]).unique())
    return _LeftOut(torch.cat(distances, 2), labels[chosen].to(fit.counts.device), torch.cat(counts), independent)


def _fit_few_shot(fit: _Fit, variance: Tensor, prior: Tensor, left_out: _LeftOut) -> tuple[Tensor, Tensor, Tensor]:
    """Return each feature's weights, biases and share."""
    counts, weights, distances = fit.counts, fit.whitened_means, left_out.distances
    is_present = counts > 0
    members = functional.one_hot(left_out.labels, len(counts))

    # A mean of few rows is noisy, which lengthens every distance to it. Uncorrected, small classes lose.
    own_counts = (left_out.counts * members).sum(1)
    noise = ((distances * members).sum(3) * (1 - 1 / (own_counts + 1))).mean(2)[..., None]
    biases = (noise / counts.clamp(min=1) - (fit.means * weights).sum(3)) / 2
    scores = (noise[..., None] / left_out.counts.clamp(min=1) - distances) / (2 * variance[..., None, None])
    shares = _feature_shares(scores[..., is_present], members[:, is_present], prior, left_out.independent)

    # More examples whiten more away, and give surer means. With both taken out, one scale suits any number.
    remaining_noise = (shares * noise[..., 0] / variance).sum(1, keepdim=True) / shares.sum(1, keepdim=True)
    shot = min(int(counts.sum()) / int(is_present.sum()), MAX_SHOT)
    shares = shares * shot**0.5 * USUAL_NOISE / remaining_noise.clamp(min=MIN_NOISE)
    return weights, biases, shares


def _fit_one_shot(fit: _Fit, variance: Tensor, prior: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each feature's weights, biases and share, where each class has one example or one group."""
    if _degrees_of_freedom(fit.counts):  # the rows of a group still show in which directions a class varies
        lengths = (fit.means * fit.whitened_means).sum(3, keepdim=True).clamp(min=TINY).sqrt()
        directions = fit.whitened_means / lengths
    else:
        directions = functional.normalize(fit.means, dim=3)
    # Such a mean's distance from the centre is mostly noise, so all get the same length.
    length = (variance * (1 - 1 / int(fit.counts.sum()))).sqrt()
    weights = directions * length[..., None, None]
    biases = torch.zeros_like(fit.means[..., 0])
    # Examples that are much alike are of classes that are hard to tell apart.
    shares = prior / prior.sum() * variance[:, :1].sqrt()
    return weights, biases, shares


def _feature_shares(scores: Tensor, members: Tensor, prior: Tensor, independent: int) -> Tensor:
    """Return `[E, features]` weights, from the `[E, features, N, classes]` scores of the left-out rows.

    The weighted sum of the scores keeps their size.
    """
    scores = scores - scores.mean(3, keepdim=True)
    sizes = (scores.square().mean((2, 3)) + TINY).sqrt()
    scores = (scores / sizes[..., None, None]).mT.contiguous()  # a softmax along a short last axis is slower
    losses = []
    for factor in LOGIT_FACTORS:
        log_probs = (factor * scores).log_softmax(2)
        losses.append(-(log_probs * members.T).sum(2).mean(2))
    least_loss = torch.stack(losses).amin(0)
    power = LOSS_POWER * independent / (independent + ROWS_AT_HALF_POWER)
    shares = (prior.log() - power * (least_loss + LOSS_FLOOR).log()).softmax(1)
    return shares / sizes * (shares * sizes).sum(1, keepdim=True)


def _choose_left_out(labels: Tensor, counts: Tensor) -> Tensor:
    """Return the indices of an even sample of the rows whose class has another."""
    usable = ((labels >= 0) & (counts[labels] > 1)).nonzero()[:, 0]
    usable = usable[labels[usable].argsort(stable=True)]
    count = min(len(usable), MAX_LEFT_OUT, max(MAX_SCORES // len(counts), 8))
    return usable[torch.arange(count, device=labels.device) * len(usable) // max(count, 1)]


def _class_counts(labels: Tensor, num_classes: int) -> Tensor:
    """Return the number of rows in each class. Those with the label −1 are in none."""
    return (labels + 1).bincount(minlength=num_classes + 1)[1:]


def _degrees_of_freedom(counts: Tensor) -> int:
    return int((counts - 1).clamp(min=0).sum())
