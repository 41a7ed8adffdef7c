"""Classifies a photo by four rules, which held-out photos weigh. docs/methods.md says what each is good for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fsl_fast._utils.transfers import to_device
from fsl_fast.methods.parts.head import Classifier
from fsl_fast.methods.parts.patch_bank import Nearest, PatchBank, whitening_of
from fsl_fast.store.patches import Comparison, Match, Patches, patch_centre

TOP_SHARE = 0.01  # of a photo's patches: the few that a small defect covers
# In the order of `evidence`. A rule's weight until examples say more, and the usual deviation of its scores.
RULES = {"pooled": (2.0, 4.0), "mean cosine": (0.6, 0.04), "worst distance": (1.0, 0.1), "best margin": (1.0, 0.1)}
SPREAD, SHIFTS = 1.5, torch.arange(-4.0, 3)  # of a weight's logarithm: its prior's deviation, and the values tried
MAX_SCORES = 1 << 22


class Examples(NamedTuple):
    features: Tensor  # [S, W], pooled, on the device
    photos: Sequence[Patches]  # whole, where they still are
    kept: Sequence[Patches]  # their coreset
    labels: Tensor  # [S], on the CPU
    num_classes: int
    discriminant: Callable[[Tensor, Tensor, int], Classifier]  # fits a head to pooled features
    backend: str

    def without(self, indices: Tensor) -> "Examples":
        rest = sorted(set(range(len(self.labels))) - set(indices.tolist()))
        photos, kept = ([own[x] for x in rest] for own in (self.photos, self.kept))
        return self._replace(features=self.features[rest], photos=photos, kept=kept, labels=self.labels[rest])


@dataclass(frozen=True)
class PatchHead:
    bank: PatchBank
    pooled: Classifier | None  # None with one class
    weights: Tensor  # [rules]

    @classmethod
    def of(cls, examples: Examples, whitening: Tensor | None = None, weights: Tensor | None = None) -> Self:
        features, count, device = examples.features, examples.num_classes, examples.features.device
        whitening = whitening_of(examples.photos, device) if whitening is None else whitening.to(device)
        bank = PatchBank(examples.kept, examples.labels.tolist(), count, whitening, examples.backend)
        pooled = examples.discriminant(features[None], examples.labels.to(device), count) if count > 1 else None
        usual = torch.tensor([weight / size for weight, size in RULES.values()]) / 2
        return cls(bank, pooled, (usual if weights is None else weights).to(device))

    def __call__(self, features: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
        """For `[N, W]` and `[N, P, D]`: the log-probabilities, and minus the anomaly scores."""
        evidence, scores = self.evidence(features, self.bank.nearest(patches))
        return (evidence @ self.weights).log_softmax(-1), scores

    def evidence(self, features: Tensor, nearest: Nearest) -> tuple[Tensor, Tensor]:
        """Each rule's scores, `[N, classes, rules]`, and minus the anomaly scores."""
        distances = nearest.distances
        scores = -_top_mean(distances.amin(1)).sqrt()
        if self.pooled is None:
            return torch.zeros_like(scores)[:, None, None].expand(-1, 1, len(RULES)), scores
        rules = [nearest.cosines.mean(2), -_top_mean(distances), _top_mean(_margins(-distances))]
        evidence = torch.stack([self.pooled(features[None])[0].clamp(min=-1e3), *rules], 2)
        return evidence - evidence.mean(1, keepdim=True), scores

    def match(self, features: Tensor, photo: Patches) -> Match:
        device = self.weights.device
        (found,) = self.compare(features.to(device)[None], photo.rows.to(device)[None])
        return self.locate(Comparison(*(x.cpu() for x in found)), photo.grid, photo.size)

    def compare(self, features: Tensor, patches: Tensor) -> list[Comparison]:
        """Compare each of `[N, W]` and `[N, P, D]` with the support set. It never waits for the device."""
        nearest = self.bank.nearest(patches)
        evidence, scores = self.evidence(features, nearest)
        log_probs = (evidence @ self.weights).log_softmax(-1)
        photos, labels = torch.arange(len(features), device=features.device), log_probs.argmax(1)
        if self.pooled is None:
            heat = nearest.distances[:, 0].sqrt()
        else:
            _, of_all, *of_few = (self.weights * evidence.std(1).clamp(min=1e-9)).split(1, 1)
            margins = (_margins(x)[photos, labels] for x in (nearest.cosines, -nearest.distances))
            by_cosine, by_distance = (x / x.square().mean(1, keepdim=True).sqrt().clamp(min=1e-9) for x in margins)
            heat = (of_all * by_cosine + sum(of_few) * by_distance) / (of_all + sum(of_few))
        places = heat.argmax(1)
        columns = log_probs, scores, heat, places, nearest.rows[photos, labels, places]
        return [Comparison(*own) for own in zip(*columns, strict=True)]

    def locate(self, found: Comparison, grid: tuple[int, int], size: tuple[int, int]) -> Match:
        """Complete a comparison that has reached the host, with the places in both photos."""
        spot, example = patch_centre(int(found.place), grid), self.bank.locate(int(found.row))
        return Match(found.log_probs, float(found.score), found.heat.view(grid), size, spot, *example)

    def weighed(self, evidence: Tensor, targets: Tensor) -> tuple[Self, Tensor]:
        """With the weights that held-out photos favour. Also their log-probabilities, each by the others' weights."""
        if self.pooled is None or not len(targets):
            return self, evidence[..., 0]
        device, sizes = evidence.device, evidence.square().mean((0, 1)).sqrt().clamp(min=1e-9)
        shifts = torch.cartesian_prod(*[SHIFTS] * len(RULES)).to(device)
        logarithms = shifts + (torch.tensor([x[0] for x in RULES.values()], device=device) / sizes).log()
        own = torch.arange(len(targets), device=device), targets
        blocks = logarithms.exp().split(max(MAX_SCORES // evidence[..., 0].numel(), 1))
        fits = torch.cat([(evidence @ block.T).log_softmax(1)[own] for block in blocks], 1)
        posterior = fits.sum(0) - shifts.square().sum(1) / (2 * SPREAD**2)
        weights, left_out = ((x.softmax(-1) @ logarithms).exp() for x in (posterior, posterior - fits))
        return replace(self, weights=weights), (evidence * left_out[:, None]).sum(2).log_softmax(1)


def held_out_evidence(
    examples: Examples, folds: Sequence[Tensor], limit: int, progress: Callable[[str, int, int], None] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The indices of up to `limit` photos, and their `evidence` from heads that have seen nothing of their fold."""
    found: list[tuple[Tensor, Tensor]] = []
    indices: list[int] = []
    total, device = min(limit, sum(map(len, folds))), examples.features.device
    for fold in folds:
        if not (count := min(len(fold), limit - len(indices))):
            continue
        head = PatchHead.of(examples.without(fold))
        for index in fold[torch.arange(count) * len(fold) // count].tolist():
            nearest = head.bank.nearest(to_device(examples.photos[index].rows, device)[None])
            found.append(head.evidence(examples.features[index, None], nearest))
            indices.append(index)
            if progress:
                progress("Holding out", len(indices), total)
    nothing = examples.features.new_empty(0, examples.num_classes, len(RULES)), examples.features.new_empty(0)
    evidence, scores = (torch.cat(part) for part in zip(nothing, *found, strict=True))
    return torch.tensor(indices, dtype=torch.int64), evidence, scores


def _top_mean(values: Tensor) -> Tensor:
    return values.topk(max(round(TOP_SHARE * values.shape[-1]), 1))[0].mean(-1)


def _margins(scores: Tensor) -> Tensor:
    """By how much each class leads the best of the others, along axis 1."""
    best, second = scores.topk(2, 1)[0].split(1, 1)
    return scores - torch.where(scores == best, second, best)
