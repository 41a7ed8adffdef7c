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

MAX_LEFT_OUT, MAX_SCORES = 256, 1 << 20  # rows that weigh the features, and those times the classes
TRUST, DOUBT = 8.0, 10  # the power of a feature's loss in its weight, which is halved at DOUBT left-out rows
LOSS_FLOOR = 0.1  # so that among features that are all right, none takes all the weight
TEMPERATURES = (1, 1.5, 2, 3, 4, 6, 9)
USUAL_NOISE, MIN_NOISE = 0.42, 0.1  # within a class, as a share of the variance
MAX_SHOT = 20  # beyond it, answers get no surer
USUAL_SCALE = 18.0  # of logits in units of the support set's variance, as 20 is of cosines


class LDA(FeatureHead):
    takes_layers, takes_padding = True, False

    def __init__(self, backbone: nn.Module, info: Info) -> None:
        super().__init__(backbone, info, USUAL_SCALE)

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Head:
        with in_float32(support):
            rows, labels = self._features(support[:, labels >= 0]), labels[labels >= 0]
            means = self.means(rows.flatten(0, 1), labels, num_classes).unflatten(0, rows.shape[:2])
            counts, residuals = labels.bincount(minlength=num_classes), rows - means[:, :, labels]
            whitening = Whitening.of_residuals(residuals, _freedom(counts))
            chosen = _left_out(labels, counts)
            return self._head(
                means, counts, whitening, residuals.square().sum((2, 3)), rows[:, :, chosen], labels[chosen]
            )

    def condition_on_blocks(self, blocks: Blocks, num_classes: int) -> Head:
        counts = (blocks.labels + 1).bincount(minlength=num_classes + 1)[1:]
        is_chosen = torch.zeros_like(blocks.labels, dtype=torch.bool).index_fill(0, _left_out(blocks.labels, counts), 1)
        sums: Any = 0.0
        for block, labels in blocks:
            sizes = (labels + 1).bincount(minlength=num_classes + 1)[1:, None]
            sums += self.means(self._features(block.float()), labels, num_classes).double() * sizes
        counts, start, sample = counts.to(sums.device), 0, []
        means, scatter = (sums / counts.clamp(min=1)[:, None]).float(), sums.new_zeros(())
        for block, labels in blocks:
            rows, here = self._features(block.float()), is_chosen[start : start + len(labels)]
            sample.append((rows[:, here], labels[here]))
            residuals = rows.sub_(means[:, labels]).mul_(labels[:, None] >= 0)
            scatter, start = scatter + (residuals.mT @ residuals).double(), start + len(labels)
        rows, labels = (torch.cat(part, axis) for part, axis in zip(zip(*sample, strict=True), (1, 0), strict=True))
        whitening, within = (
            Whitening.of_scatter(scatter.float()[None], _freedom(counts)),
            scatter.diagonal(0, 1, 2).sum(1),
        )
        return self._head(means[None], counts, whitening, within.float()[None], rows[None], labels)

    def _features(self, rows: Tensor) -> Tensor:
        """`[..., features, N, D]`, each at unit length."""
        count = len(PRIOR) if rows.shape[-1] == len(PRIOR) * self.info.width else 1
        return functional.normalize(rows.unflatten(-1, (count, -1)), dim=-1).transpose(-2, -3)

    def _head(
        self, means: Tensor, counts: Tensor, whitening: Whitening, within: Tensor, rows: Tensor, labels: Tensor
    ) -> Head:
        """`within` is `[E, features]`, the trace of Sw. `rows` are those to leave out."""
        total, is_present = int(counts.sum()), counts > 0
        centre = (means * counts[:, None]).sum(2, keepdim=True) / total
        means = means - centre
        variance = (within + (means.square().sum(3) * counts).sum(2)) / max(total - 1, 1) + TINY
        prior = torch.tensor([*PRIOR.values()][: means.shape[1]], device=means.device)
        if len(labels):
            weights = whitening(means)
            distances = left_out_distances(whitening, means, weights, counts, rows - centre, labels)
            is_own = functional.one_hot(labels, len(counts))
            # A mean of few rows is noisy, which lengthens every distance to it. Uncorrected, small classes lose.
            noise = ((distances * is_own).sum(3) * (1 - 1 / counts[labels])).mean(2)[..., None]
            biases = (noise / counts.clamp(min=1) - (means * weights).sum(3)) / 2
            scores = (noise[..., None] / (counts.clamp(min=1) - is_own) - distances) / (2 * variance[..., None, None])
            shares = _shares(scores[..., is_present], is_own[:, is_present], prior)
            # More examples whiten more away, and give surer means. With both taken out, one scale suits any number.
            left = (shares * noise[..., 0] / variance).sum(1, keepdim=True) / shares.sum(1, keepdim=True)
            shares = (
                shares * min(total / int(is_present.sum()), MAX_SHOT) ** 0.5 * USUAL_NOISE / left.clamp(min=MIN_NOISE)
            )
        else:  # with one example a class, a mean's distance from the centre is mostly noise
            weights = functional.normalize(means, dim=3) * (variance * (1 - 1 / total)).sqrt()[..., None, None]
            # Examples that are much alike are of classes that are hard to tell apart.
            biases, shares = torch.zeros_like(means[..., 0]), prior / prior.sum() * variance[:, :1].sqrt()
        factors = (self.scale * shares / variance)[..., None]
        biases = ((biases - (weights * centre).sum(3)) * factors).sum(1).where(is_present, -math.inf)
        return Head(_answer, weights=weights * factors[..., None], biases=biases)

    def _scale_of_cosines(self) -> float:
        return 20.0


def _answer(query: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """Of `[E, features, classes, D]` weights. Each feature of a query counts at unit length."""
    with in_float32(query):
        logits = biases[:, None]
        for feature, own in zip(query.chunk(weights.shape[1], -1), weights.unbind(1), strict=True):
            logits = logits + feature @ own.mT / torch.linalg.vector_norm(feature, dim=-1, keepdim=True).clamp(
                min=1e-12
            )
        return logits.log_softmax(-1)


def _shares(scores: Tensor, is_own: Tensor, prior: Tensor) -> Tensor:
    """`[E, features]`, from `[E, features, N, classes]` left-out scores. The sum keeps the scores' size."""
    scores = scores - scores.mean(3, keepdim=True)
    sizes = (scores.square().mean((2, 3)) + TINY).sqrt()
    scores = (scores / sizes[..., None, None]).mT.contiguous()  # a softmax along a short last axis is slower
    losses = torch.stack([-((factor * scores).log_softmax(2) * is_own.T).sum(2).mean(2) for factor in TEMPERATURES])
    power = TRUST * len(is_own) / (len(is_own) + DOUBT)
    shares = (prior.log() - power * (losses.amin(0) + LOSS_FLOOR).log()).softmax(1)
    return shares / sizes * (shares * sizes).sum(1, keepdim=True)


def _left_out(labels: Tensor, counts: Tensor) -> Tensor:
    """An even sample of the rows whose class has another."""
    usable = ((labels >= 0) & (counts[labels] > 1)).nonzero()[:, 0]
    usable = usable[labels[usable].argsort(stable=True)]
    count = min(len(usable), MAX_LEFT_OUT, max(MAX_SCORES // len(counts), 8))
    return usable[torch.arange(count, device=labels.device) * len(usable) // max(count, 1)]


def _freedom(counts: Tensor) -> int:
    return int((counts - 1).clamp(min=0).sum())
