"""A linear discriminant for each of the encoder's pooled features, weighed by how well it classifies left-out examples.

With an encoder that gives one feature, it is that one discriminant.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.tensors import in_float32
from fsl_fast.encoders.backbones.pooling import PRIOR
from fsl_fast.methods.base import Blocks, Info
from fsl_fast.methods.feature_head import FeatureHead
from fsl_fast.methods.parts.discriminant import TINY, Whitening, left_out_distances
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


class LDA(FeatureHead):
    """Fit a linear discriminant to each pooled feature, and add up their logits.

    Each discriminant has a shrunk within-class covariance. A feature's weight falls with its leave-one-out loss on the
    support set, and is fixed if no class has two examples. This method has no options.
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
            counts = labels.bincount(minlength=num_classes)
            means = self.means(rows.flatten(0, 1), labels, num_classes).unflatten(0, rows.shape[:2])
            residuals = rows - means[:, :, labels]
            whitening = Whitening.of_residuals(residuals, _degrees_of_freedom(counts))
            left_out = _choose_left_out(labels, counts)
            within = residuals.square().sum((2, 3))
            return self._head(means, counts, whitening, within, rows[:, :, left_out], labels[left_out])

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

    def condition_on_moments(self, moments: Moments, blocks: Blocks) -> Head:
        """Fit the head to the blocks that have these moments. It reads only the few rows that weigh the features."""
        counts = moments.counts
        left_out = _choose_left_out(blocks.labels, counts.cpu())
        rows = self._features(blocks.take(left_out))
        labels = blocks.labels[left_out].to(counts.device)
        whitening = Whitening.of_scatter(moments.scatter.float()[None], _degrees_of_freedom(counts))
        within = moments.scatter.diagonal(0, 1, 2).sum(1).float()
        return self._head(moments.means.float()[None], counts, whitening, within[None], rows[None], labels)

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

    def _head(
        self, means: Tensor, counts: Tensor, whitening: Whitening, within: Tensor, rows: Tensor, labels: Tensor
    ) -> Head:
        """Return the weighted sum of the features' discriminants.

        `means` is `[E, features, classes, D]`, and `within` is `[E, features]`, the trace of the within-class scatter.
        `rows` and `labels` are of the examples to leave out.
        """
        total = int(counts.sum())
        centre = (means * counts[:, None]).sum(2, keepdim=True) / total
        means = means - centre
        between = (means.square().sum(3) * counts).sum(2)
        variance = (within + between) / max(total - 1, 1) + TINY
        prior = torch.tensor(list(PRIOR.values())[: means.shape[1]], device=means.device)
        if len(labels):
            weights, biases, shares = _fit_few_shot(means, counts, whitening, variance, prior, rows - centre, labels)
        else:
            weights, biases, shares = _fit_one_shot(means, total, variance, prior)
        factors = (self.scale * shares / variance)[..., None]
        uncentred_biases = biases - (weights * centre).sum(3)
        biases = (uncentred_biases * factors).sum(1).where(counts > 0, -math.inf)
        return Head(_answer, weights=weights * factors[..., None], biases=biases)

    def _scale_of_cosines(self) -> float:
        return 20.0


def _answer(query: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """Return log-probabilities by `[E, features, classes, D]` weights. A query's features count at unit length."""
    with in_float32(query):
        logits = biases[:, None]
        for feature, feature_weights in zip(query.chunk(weights.shape[1], -1), weights.unbind(1), strict=True):
            scores = feature @ feature_weights.mT
            lengths = torch.linalg.vector_norm(feature, dim=-1, keepdim=True).clamp(min=1e-12)
            logits = logits + scores / lengths
        return logits.log_softmax(-1)


def _fit_few_shot(
    means: Tensor, counts: Tensor, whitening: Whitening, variance: Tensor, prior: Tensor, rows: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each feature's weights, biases and share, from centred means and the centred rows to leave out."""
    is_present = counts > 0
    weights = whitening(means)
    distances = left_out_distances(whitening, means, weights, counts, rows, labels)
    members = functional.one_hot(labels, len(counts))

    # A mean of few rows is noisy, which lengthens every distance to it. Uncorrected, small classes lose.
    noise = ((distances * members).sum(3) * (1 - 1 / counts[labels])).mean(2)[..., None]
    biases = (noise / counts.clamp(min=1) - (means * weights).sum(3)) / 2
    scores = (noise[..., None] / (counts.clamp(min=1) - members) - distances) / (2 * variance[..., None, None])
    shares = _feature_shares(scores[..., is_present], members[:, is_present], prior)

    # More examples whiten more away, and give surer means. With both taken out, one scale suits any number.
    remaining_noise = (shares * noise[..., 0] / variance).sum(1, keepdim=True) / shares.sum(1, keepdim=True)
    shot = min(int(counts.sum()) / int(is_present.sum()), MAX_SHOT)
    shares = shares * shot**0.5 * USUAL_NOISE / remaining_noise.clamp(min=MIN_NOISE)
    return weights, biases, shares


def _fit_one_shot(means: Tensor, total: int, variance: Tensor, prior: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each feature's weights, biases and share, from the centred means of one example each."""
    # Such a mean's distance from the centre is mostly noise, so all get the same length.
    length = (variance * (1 - 1 / total)).sqrt()
    weights = functional.normalize(means, dim=3) * length[..., None, None]
    biases = torch.zeros_like(means[..., 0])
    # Examples that are much alike are of classes that are hard to tell apart.
    shares = prior / prior.sum() * variance[:, :1].sqrt()
    return weights, biases, shares


def _feature_shares(scores: Tensor, members: Tensor, prior: Tensor) -> Tensor:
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
    power = LOSS_POWER * len(members) / (len(members) + ROWS_AT_HALF_POWER)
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
