"""The patch head on a user's own support set. With one class it is an inspector: it scores, and gives a verdict."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.errors import InputError, listed
from fsl_fast._utils.tensors import evaluating
from fsl_fast.inference.bursts import same_burst
from fsl_fast.inference.fitted import Fitted
from fsl_fast.inference.folds import Folds, choose_folds
from fsl_fast.inference.held_out import HeldOut
from fsl_fast.inference.support import InMemory
from fsl_fast.methods.parts.coreset import coreset
from fsl_fast.methods.parts.patch_bank import whitening_of
from fsl_fast.methods.parts.patch_head import Examples, PatchHead, held_out_evidence
from fsl_fast.store.embeddings import Embeddings, are_same
from fsl_fast.store.patches import Match, PatchEmbeddings, Patches, as_tensors, from_tensors

USUAL_SHARES = (0.05, 0.1)  # of good photos to turn away: the first for which there are enough
MAX_HELD_OUT = 60  # photos, unless a small share needs more
DEVIATIONS, MIN_EXCESS = 4, 0.2  # above the median, in its absolute deviations and as a share of it, is unusual
UNUSUAL = "These good photos are unlike the others, which raises the threshold. Check that they are good: {}"
COLD, HOT = 0.8, 1.4  # the ends of an inspector's colour scale, in units of a good photo's usual score

logger = logging.getLogger(__name__)


@dataclass
class PatchFitted(Fitted):
    """Its support set has the photos' pooled features. Queries come as `PatchEmbeddings` that it has matched."""

    patches: dict[int, Patches] = field(default_factory=dict)  # by the examples' ids
    progress: Callable[[str, int, int], None] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(given := self.support, PatchEmbeddings):
            self.patches = dict(zip(given.ids.tolist(), given.patches, strict=True))
            self.support = _plain(given)
        elif not self.patches:
            self.patches = dict(zip(given.ids.tolist(), from_tensors(self.head_state), strict=True))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"progress": None}

    @property
    def is_inspector(self) -> bool:
        return len(self.support.classes) == 1

    @property
    def side(self) -> int:
        assert self.support.encoder is not None
        return self.support.encoder["side"]

    @property
    def head(self) -> PatchHead:
        return self._fit[0]

    @cached_property
    def folds(self) -> Folds:
        """Photos of one product are all much alike. With every feature at the same spread, only copies still are."""
        support = self.scorer.support
        if isinstance(support, InMemory):
            rows = support.rows - support.rows.mean(1, keepdim=True)
            rows = rows / (rows.square().mean(1, keepdim=True).sqrt() + 1e-4 * support.rows.abs().mean() + 1e-12)
            support = replace(support, rows=functional.pad(rows, (0, 1), value=1.0), width=None)
        bursts = partial(same_burst, self._photos, self.support.labels)
        return choose_folds(self.support, support, self.method, self.seed, bursts)

    @cached_property
    def held_out(self) -> HeldOut:
        return self._fit[1]

    @cached_property
    def evidence(self) -> HeldOut:
        if not isinstance(real := self.real, PatchEmbeddings):
            return self.held_out if real is None else self._stored("evidence")
        targets = real.labels_among(self.support.classes)
        known = (targets >= 0).nonzero()[:, 0]
        log_probs, scores = _log_probs(real).to(self.device), self.similarity(real)[None].to(self.device)
        return HeldOut(known, targets[known].to(self.device), log_probs[:, known], scores[:, known])

    @property
    def share(self) -> float | None:
        if self.unknown is not None or not self.is_inspector:
            return self.unknown
        return next((x for x in USUAL_SHARES if self.calibration.rank(x)), USUAL_SHARES[-1])

    @cached_property
    def threshold(self) -> float:
        share = self.share
        if self.is_inspector and share is not None and not self.calibration.rank(share):
            needed = f"{math.ceil(1 / share - 1e-9) - 1:,}" if share > 1e-12 else "endlessly many"
            warnings.warn(
                f"There are too few good photos for a threshold, so each photo gets a score and no verdict. Turning "
                f"away a share of {share:g} needs {needed} of different parts.",
                stacklevel=2,
            )
            return -math.inf
        return self.calibration.threshold(share) if share else -math.inf

    def match(self, features: Tensor, photo: Patches) -> Match:
        head = self.head
        with evaluating(self.method):
            return head.match(features, photo)

    def map_log_probs(self, function: Callable[[Tensor], Tensor], examples: Embeddings) -> Iterator[Tensor]:
        assert isinstance(examples, PatchEmbeddings)
        yield function(_log_probs(examples))

    def similarity(self, examples: Embeddings) -> Tensor:
        assert isinstance(examples, PatchEmbeddings)
        return torch.tensor([match.score for match in examples.matches])

    def colour_scale(self, match: Match) -> tuple[float, float] | None:
        """An inspector's goes by its good photos, so that those stay cold. Otherwise a map has its own."""
        if self.is_inspector and len(known := self.calibration.known) and (usual := -float(known.median())) > 0:
            return COLD * usual, max(HOT * usual, float(match.heat.max()))
        return None

    def head_tensors(self) -> dict[str, Tensor]:
        head = self.head
        tensors = as_tensors(head.bank.photos) | {"whitening": head.bank.whitening, "weights": head.weights}
        parts = {"held_out": self.held_out, "evidence": self.evidence}
        return tensors | {f"{name}.{key}": x for name, part in parts.items() for key, x in vars(part).items()}

    def with_support(self, support: Embeddings, names: Embeddings | None = None) -> Self:
        return self._with_patches(support, self.patches)

    def with_further(self, further: Embeddings, names: Embeddings | None = None) -> Self:
        assert isinstance(further, PatchEmbeddings)
        support = self.support.extended(_plain(further), self.replaced_by(further))
        own = dict(zip(support.ids[-len(further) :].tolist(), further.patches, strict=True))
        return self._with_patches(support, self.patches | own)

    def calibrated_on(self, real: Embeddings) -> Self:
        """A photo of the support set would match itself, and set a threshold that nothing passes."""
        rows = torch.arange(len(real))
        is_seen = are_same(real, rows, self.support, self.nearest(real, rows)[1])
        if is_seen.all():
            raise InputError(
                "The calibration photos are all among the examples. Give others, or leave out --calibrate."
            )
        changed = super().calibrated_on(replace(real, labels=real.labels.masked_fill(is_seen, -1)))
        changed._fit = self._fit
        if unusual := [real.path(row) for row, _ in changed.unusual(changed.evidence)]:
            warnings.warn(UNUSUAL.format(listed(unusual, 5)), stacklevel=3)
        return changed

    def warn_if_seen(self, examples: Embeddings, purpose: str) -> None:
        if purpose != "calibration":  # which leaves them out
            super().warn_if_seen(examples, purpose)

    def unusual(self, among: HeldOut) -> list[tuple[int, float]]:
        """An inspector's photos that score far above the others, the highest first, with their anomaly scores."""
        if not (self.is_inspector and len(among.indices)):
            return []
        scores, order = (-among.similarity[0].cpu()).sort(descending=True)
        usual = float(scores.median())
        limit = usual + max(DEVIATIONS * float((scores - usual).abs().median()), MIN_EXCESS * usual)
        return [x for x in zip(among.indices[order].tolist(), scores.tolist(), strict=True) if x[1] > limit]

    def summary(self) -> dict[str, Any]:
        summary = super().summary()
        threshold = summary["threshold"] and -summary["threshold"]
        return summary | ({"anomaly_threshold": threshold} if self.is_inspector else {})

    def _with_patches(self, support: Embeddings, patches: dict[int, Patches]) -> Self:
        own = {number: patches[number] for number in support.ids.tolist()}
        changed = replace(self, support=support, patches=own, real=None, kept=None, head_state={}, unit_means=None)
        if all(photo.kept is None for photo in own.values()):
            if self.real is not None:
                warnings.warn(
                    "The calibration photos were matched with the old examples. Calibrate again.", stacklevel=4
                )
            return changed
        logger.info("Only a coreset of the old examples is left, which cannot be held out. The calibration stays")
        changed.kept = self.calibration
        changed.head_state = {"whitening": self.head.bank.whitening, "weights": self.head.weights}
        return changed

    @property
    def _photos(self) -> list[Patches]:
        return [self.patches[number] for number in self.support.ids.tolist()]

    @cached_property
    def _fit(self) -> tuple[PatchHead, HeldOut]:
        support, photos, state, backend = self.support, self._photos, self.head_state, self.method.backend
        features = support.take(torch.arange(len(support))).to(self.device)
        common: Any = support.labels, len(support.classes), self.method.discriminant, backend
        with evaluating(self.method):
            if "rows" in state:  # as it was saved
                head = PatchHead.of(Examples(features, photos, photos, *common), state["whitening"], state["weights"])
                return head, self._stored("held_out")
            whitening = state["whitening"].to(self.device) if state else whitening_of(photos, self.device)
            kept = coreset(photos, support.labels.tolist(), whitening, backend, self.progress)
            examples = Examples(features, photos, kept, *common)
            is_whole = all(photo.kept is None for photo in photos)
            limit = max(MAX_HELD_OUT, math.ceil(2 / max(self.unknown or 1, 1e-9)))
            folds = self.folds.indices if is_whole else []
            indices, evidence, scores = held_out_evidence(examples, folds, limit, self.progress)
            targets = support.labels[indices].to(self.device)
            head, log_probs = PatchHead.of(examples, whitening, state.get("weights")).weighed(evidence, targets)
        return head, HeldOut(indices, targets, log_probs[None], scores[None])

    def _stored(self, name: str) -> HeldOut:
        indices, *others = (self.head_state[f"{name}.{key}"] for key in HeldOut.__dataclass_fields__)
        return HeldOut(indices, *(x.to(self.device) for x in others))


def _log_probs(examples: PatchEmbeddings) -> Tensor:
    """Return `[1, N, classes]` on the CPU, from the photos' matches."""
    return torch.stack([match.log_probs for match in examples.matches])[None]


def _plain(examples: Embeddings) -> Embeddings:
    return Embeddings(examples.parts, examples.labels, examples.classes, examples.encoder)
