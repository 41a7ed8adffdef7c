"""Classifies a photo by four rules, which held-out photos weigh. docs/methods.md says what each is good for.

With one class it gives an anomaly score: the larger of those by the nearest patch and by the layout.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fsl_fast._utils.tensors import in_float32
from fsl_fast._utils.transfers import to_device
from fsl_fast.methods.parts.head import Classifier
from fsl_fast.methods.parts.ignoring import is_seen
from fsl_fast.methods.parts.patch_bank import Nearest, PatchBank, whitening_of
from fsl_fast.methods.parts.patch_layout import Layouts, References
from fsl_fast.methods.parts.patch_scale import fit_scale, held_out_scores, scaled
from fsl_fast.methods.parts.resampling import resampled
from fsl_fast.methods.scores import HeldOut, Scores
from fsl_fast.store.features import Features, Patches


class Rule(NamedTuple):
    weight: float  # until examples say more
    deviation: float  # the usual one of its scores


# In the order of `PatchHead.evidence`.
RULES = {
    "pooled": Rule(2.0, 4.0),
    "mean cosine": Rule(0.6, 0.04),
    "worst distance": Rule(1.0, 0.1),
    "best margin": Rule(1.0, 0.1),
}
TOP_SHARE = 0.01  # of a photo's patches: the few that a small defect covers
PRIOR_DEVIATION = 1.5  # of a weight's logarithm
SHIFTS = torch.arange(-4.0, 3)  # the changes of that logarithm that are tried
MAX_SCORES = 1 << 22  # that are held at a time while they are tried


class PatchSupport(NamedTuple):
    pooled: Tensor  # [S, features · D], on the device
    photos: Sequence[Patches]  # whole, where they still are
    kept: Sequence[Patches]  # their coreset
    labels: Tensor  # [S], on the CPU
    num_classes: int
    discriminant: Callable[[Tensor, Tensor, int, int], Classifier]  # fits a head to pooled features
    backend: str
    max_regions: int  # of the layout's references
    ignored: Tensor | None = None  # the part of the picture that does not count, on the device

    @property
    def is_thinned_now(self) -> bool:
        """Whether a photo that is still whole will be kept only as a coreset."""
        pairs = zip(self.photos, self.kept, strict=True)
        return any(photo.kept is None and kept.kept is not None for photo, kept in pairs)

    def without(self, indices: Tensor) -> "PatchSupport":
        rest = sorted(set(range(len(self.labels))) - set(indices.tolist()))
        return self._replace(
            pooled=self.pooled[rest],
            photos=[self.photos[index] for index in rest],
            kept=[self.kept[index] for index in rest],
            labels=self.labels[rest],
        )


class HeldOutEvidence(NamedTuple):
    indices: Tensor  # [N]
    targets: Tensor  # [N]
    evidence: Tensor  # [N, classes, rules]
    similarity: Tensor  # [N]
    layout_scores: Tensor  # [N, 2], or [0, 2] with several classes


@dataclass(frozen=True)
class PatchHead:
    bank: PatchBank
    discriminant: Classifier | None  # None with one class
    weights: Tensor  # [rules]
    held_out: HeldOut
    layouts: Layouts | None = None  # only with one class
    layout_scale: Tensor | None = None  # until held-out photos have given it, the layouts do not count
    lasting_references: References | None = None  # those that a coreset could not give again
    ignored: Tensor | None = None

    @classmethod
    def of(cls, support: PatchSupport, state: Mapping[str, Tensor]) -> Self:
        """Fit a head. What `state` has of an earlier one is kept."""
        device, num_classes = support.pooled.device, support.num_classes
        whitening, weights = state.get("whitening"), state.get("weights")
        if whitening is None:
            whitening = whitening_of(support.photos, device)
        if weights is None:
            weights = torch.tensor([rule.weight / rule.deviation for rule in RULES.values()]) / 2
        bank = PatchBank(
            support.kept, support.labels.tolist(), num_classes, whitening, support.backend, support.ignored
        )
        discriminant = None
        if num_classes > 1:
            width = whitening.shape[1]
            discriminant = support.discriminant(support.pooled[None], support.labels.to(device), num_classes, width)
        head = cls(bank, discriminant, weights.to(device), HeldOut.empty(num_classes, device), ignored=support.ignored)
        return head._with_layouts(support, state) if num_classes == 1 else head

    def _with_layouts(self, support: PatchSupport, state: Mapping[str, Tensor]) -> Self:
        earlier = None
        if "layout.regions" in state:
            earlier = References(state["layout.regions"], state["layout.patch_grid"])
        references = References.of(support.photos, support.max_regions, earlier)
        if references is None:
            return self
        scale = state.get("layout.scale")
        return replace(
            self,
            layouts=Layouts(references, self.bank.whitening),
            layout_scale=None if scale is None else scale.to(self.weights.device),
            lasting_references=references if support.is_thinned_now else earlier,
        )

    @property
    def patches(self) -> Sequence[Patches]:
        return self.bank.photos

    def state(self) -> dict[str, Tensor]:
        state = {"whitening": self.bank.whitening, "weights": self.weights}
        if self.layout_scale is not None:
            state["layout.scale"] = self.layout_scale
            if self.lasting_references is not None:
                state |= {f"layout.{name}": tensor for name, tensor in self.lasting_references._asdict().items()}
        return state

    def __call__(self, query: Features) -> Scores:
        """Score photos that share a grid. It never waits for the device."""
        grids = query.patch_grids
        with in_float32(grids):
            nearest = self.nearest(grids)
            evidence, similarity = self.evidence(query.as_rows(), nearest)
            log_probs = (evidence @ self.weights).log_softmax(-1)
            photos, answers = torch.arange(grids.shape[0], device=grids.device), log_probs.argmax(1)
            heat = self._heat(nearest, evidence, answers)
            if self.layouts is not None and self.layout_scale is not None:
                distances = self.layout_distances(grids)
                similarity = torch.minimum(similarity, -scaled(_layout_scores(distances), self.layout_scale))
                by_region = scaled(distances.sqrt(), self.layout_scale)[..., None]
                heat = torch.maximum(heat, resampled(by_region, (grids.shape[1], grids.shape[2])).flatten(1))
                heat = self._where_seen(heat.view(*grids.shape[:3], 1)).flatten(1)
        matched_rows = nearest.rows[photos, answers, heat.argmax(1)]
        return Scores(log_probs, similarity, heat.view(grids.shape[:3]), self.bank.origins[matched_rows])

    def nearest(self, grids: Tensor) -> Nearest:
        """Search for `[N, height, width, D]` patches. An ignored one is at no distance."""
        nearest = self.bank.nearest(grids.flatten(1, 2))
        if self.ignored is None:
            return nearest
        seen = is_seen(self.ignored, (grids.shape[1], grids.shape[2]))
        return nearest._replace(distances=nearest.distances * seen.flatten())

    def layout_distances(self, grids: Tensor) -> Tensor:
        assert self.layouts is not None
        return self._where_seen(self.layouts.distances(grids))

    def _where_seen(self, values: Tensor) -> Tensor:
        """Return `[N, height, width, D]` values with 0 in the cells that are ignored."""
        if self.ignored is None:
            return values
        return values * is_seen(self.ignored, (values.shape[1], values.shape[2]))[..., None]

    def evidence(self, pooled: Tensor, nearest: Nearest) -> tuple[Tensor, Tensor]:
        """Return each rule's scores, `[N, classes, rules]`, and minus the anomaly scores."""
        distances = nearest.distances
        similarity = -top_mean(distances.amin(1)).sqrt()
        if self.discriminant is None:
            return torch.zeros_like(similarity)[:, None, None].expand(-1, 1, len(RULES)), similarity
        by_rule = [
            self.discriminant(pooled[None])[0].clamp(min=-1e3),
            nearest.cosines.mean(2),
            -top_mean(distances),
            top_mean(_margins(-distances)),
        ]
        evidence = torch.stack(by_rule, 2)
        return evidence - evidence.mean(1, keepdim=True), similarity

    def weighed(self, held_out: HeldOutEvidence) -> Self:
        """Return the head with the weights that these photos favour, and with its answers to them.

        Each of those answers takes the weights that the other photos favour.
        """
        indices, targets, evidence, similarity, layout_scores = held_out
        if len(layout_scores):
            scores = torch.cat([-similarity[:, None], layout_scores], 1)
            answers = HeldOut(indices, targets, evidence[None, ..., 0], -held_out_scores(scores)[None])
            return replace(self, held_out=answers, layout_scale=fit_scale(scores))
        if self.discriminant is None or not len(targets):
            return replace(self, held_out=HeldOut(indices, targets, evidence[None, ..., 0], similarity[None]))
        device = evidence.device
        sizes = evidence.square().mean((0, 1)).sqrt().clamp(min=1e-9)
        shifts = torch.cartesian_prod(*[SHIFTS] * len(RULES)).to(device)
        usual = torch.tensor([rule.weight for rule in RULES.values()], device=device)
        log_weights = shifts + (usual / sizes).log()  # [candidates, rules]
        blocks = log_weights.exp().split(max(MAX_SCORES // evidence[..., 0].numel(), 1))
        photos = torch.arange(len(targets), device=device)
        likelihoods = torch.cat([(evidence @ block.T).log_softmax(1)[photos, targets] for block in blocks], 1)
        posterior = likelihoods.sum(0) - shifts.square().sum(1) / (2 * PRIOR_DEVIATION**2)
        weights = (posterior.softmax(-1) @ log_weights).exp()
        left_out_weights = ((posterior - likelihoods).softmax(-1) @ log_weights).exp()
        log_probs = (evidence * left_out_weights[:, None]).sum(2).log_softmax(1)
        return replace(self, weights=weights, held_out=HeldOut(indices, targets, log_probs[None], similarity[None]))

    def _heat(self, nearest: Nearest, evidence: Tensor, answers: Tensor) -> Tensor:
        """Return `[N, P]`: each patch's lead for the answer or, with one class, its distance."""
        if self.discriminant is None:
            return nearest.distances[:, 0].sqrt()
        photos = torch.arange(answers.shape[0], device=answers.device)

        def lead(scores: Tensor) -> Tensor:
            margins = _margins(scores)[photos, answers]
            return margins / margins.square().mean(1, keepdim=True).sqrt().clamp(min=1e-9)

        # The two kinds of lead count as much as their rules did in this photo's answer.
        _, of_cosines, of_worst, of_best = (self.weights * evidence.std(1).clamp(min=1e-9)).split(1, 1)
        of_distances = of_worst + of_best
        heat = of_cosines * lead(nearest.cosines) + of_distances * lead(-nearest.distances)
        return heat / (of_cosines + of_distances)


def held_out_evidence(
    support: PatchSupport,
    folds: Sequence[Tensor],
    asked: Sequence[Tensor],
    limit: int,
    progress: Callable[[str, int, int], None] | None = None,
) -> HeldOutEvidence:
    """Return evidence on up to `limit` of the `asked` photos, each from a head that has seen nothing of its fold."""
    device = support.pooled.device
    indices: list[int] = []
    evidence = [support.pooled.new_empty(0, support.num_classes, len(RULES))]
    similarity = [support.pooled.new_empty(0)]
    layout_scores = [support.pooled.new_empty(0, 2)]
    total = min(limit, sum(len(photos) for photos in asked))
    for fold, photos in zip(folds, asked, strict=True):
        count = min(len(photos), limit - len(indices))
        if not count:
            continue
        head = PatchHead.of(support.without(fold), {})
        for index in photos[torch.arange(count) * len(photos) // count].tolist():
            grids = to_device(support.photos[index].rows, device)[None].unflatten(1, support.photos[index].grid)
            nearest = head.nearest(grids)
            if head.layouts is not None:
                layout_scores.append(_layout_scores(head.layout_distances(grids)))
            photo_evidence, photo_similarity = head.evidence(support.pooled[index, None], nearest)
            evidence.append(photo_evidence)
            similarity.append(photo_similarity)
            indices.append(index)
            if progress:
                progress("Holding out", len(indices), total)
    rows = torch.tensor(indices, dtype=torch.int64)
    targets = support.labels[rows].to(device)
    return HeldOutEvidence(rows, targets, torch.cat(evidence), torch.cat(similarity), torch.cat(layout_scores))


def _layout_scores(distances: Tensor) -> Tensor:
    """Return `[N, 2]`: the root mean square of the worst regions, by each of the layout's two rules."""
    return top_mean(distances.flatten(1, 2).mT).sqrt()


def top_count(photo: Patches) -> int:
    """Return how many patches make a photo's score. It goes by the grid, since a coreset keeps the extreme ones."""
    count = max(round(TOP_SHARE * math.prod(photo.grid)), 1)
    return min(count, len(photo.rows))


def top_mean(values: Tensor, share: float = TOP_SHARE) -> Tensor:
    """Return the mean of that share of the highest values, along the last axis."""
    if torch.compiler.is_exporting():  # a graph learns the number of patches only as it runs
        ranks = torch.arange(1, values.shape[-1] + 1).double()
        count = (ranks[-1] * torch.tensor(share, dtype=torch.float64)).round().clamp(min=1)
        in_order = values.sort(descending=True, stable=True).values
        return (in_order * (ranks <= count)).sum(-1) / count.float()
    return values.topk(max(round(share * values.shape[-1]), 1)).values.mean(-1)


def _margins(scores: Tensor) -> Tensor:
    """Return by how much each class leads the best of the others, along axis 1."""
    best, second = scores.topk(2, 1).values.split(1, 1)
    return scores - torch.where(scores == best, second, best)
