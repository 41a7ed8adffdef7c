"""What known bad parts teach an inspector: a direction for each kind of defect, in which good patches do not lie.

It is Fisher's discriminant between a kind's patches and the good ones, so it needs no search. docs/methods.md has
the rules. No photo is scored by anything that has seen it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.tensors import ranks_in_class
from fsl_fast.io.marks.legend import UNMARKED
from fsl_fast.methods.parts.ignoring import is_seen, seen_patches
from fsl_fast.methods.parts.patch_bank import MAX_SAMPLED, sample_patches, whitened, whitening_of
from fsl_fast.methods.parts.patch_head import top_count
from fsl_fast.store.features import Patches

RIDGE = 0.1  # of the good patches' mean variance
MIN_GOOD = 3  # held-out photos, below which no kind adds to the score
MARGIN = 0.5  # of the way from the highest good part to the next bad one
LONE_MARGIN = 3.0  # in spreads above the highest good part, for a kind of which no part can be held out
NEVER = -1e4  # the excess of a rule that does not count
# A defect is of a known kind from this share of the cosine that the kind's held-out parts usually have.
COSINE_SHARE = 0.6
LEAST_COSINE = 0.2
LONE_COSINE = 0.4  # for a kind of which no part can be held out


class GoodParts(NamedTuple):
    """An inspector's good photos, and those of them, or others, that stand for new good parts."""

    photos: Sequence[Patches]
    trials: Sequence[Patches]
    left_out: Sequence[tuple[Tensor, Tensor]]  # pairs: some of the photos, and the trials that must not meet them
    parts: Tensor  # [trials]: the same number for the shots of one part
    scores: Tensor  # the trials' anomaly scores or, if `are_matched` is false, those of earlier good parts
    are_matched: bool


class BadParts(NamedTuple):
    photos: Sequence[Patches]
    kinds: Tensor  # [photos], from 0
    parts: Tensor  # [photos]: the same number for the shots of one part
    scores: Tensor  # [photos]: the anomaly scores by the good photos alone
    maps: Sequence[Tensor]  # and the heat maps


class KnownDefects(NamedTuple):
    """A patch's *excess* for a kind is above 0 where that kind's rule rejects it. It is in units of the score."""

    space: Tensor  # a whitening, in which good patches vary alike in all directions
    directions: Tensor  # [D, kinds]: with `offsets`, they give the excess
    offsets: Tensor  # [kinds]
    looks: Tensor  # [kinds, D]: each kind's usual patch in that space, of length 1
    least_cosines: Tensor  # [kinds]: to those, for a defect to be of that kind
    good: Tensor  # [parts, 2]: each held-out good part's score by the good photos alone, and its largest excess
    bad: Tensor  # [parts, 2]: likewise

    def excess(self, patches: Tensor) -> Tensor:
        """Return `[N, kinds, P]` for `[N, P, D]` patches."""
        return ((patches - self.space[0]) @ self.directions + self.offsets).mT

    def kind_of(self, defects: Tensor) -> Tensor:
        """Return the kind of each `[N, D]` mean of a defect's patches. They count from 1, and 0 is a new kind."""
        cosines = functional.normalize(whitened(defects, self.space), dim=1) @ self.looks.T
        cosines = cosines * (cosines >= self.least_cosines)
        return (cosines.argmax(1) + 1) * (cosines.amax(1) > 0)


class _Rules(NamedTuple):
    """What turns each kind's raw score into its excess, and the largest excess of each held-out photo."""

    factors: Tensor  # [kinds]
    offsets: Tensor  # [kinds]
    good_excess: Tensor  # [trials]
    bad_excess: Tensor  # [bad photos]

    @classmethod
    def that_never_reject(cls, num_kinds: int, num_good: int, num_bad: int) -> "_Rules":
        offsets = torch.full((num_kinds,), NEVER)
        return cls(torch.zeros(num_kinds), offsets, torch.full((num_good,), NEVER), torch.full((num_bad,), NEVER))


def fit_defects(good: GoodParts, bad: BadParts, ignored: Tensor | None) -> KnownDefects:
    """Learn each kind's direction, and put its scores on the scale of the good parts'. All is on the CPU."""
    photos = [seen_patches(photo, ignored) for photo in good.photos]
    whitening = whitening_of(photos, torch.device("cpu"))
    space = _fit_whitening(photos, whitening)
    num_kinds = int(bad.kinds.max()) + 1
    own = torch.stack([_defect_of(photo, heat, ignored) for photo, heat in zip(bad.photos, bad.maps, strict=True)])
    # A column for each kind, and then one for each bad photo: its kind, as the other parts show it.
    of_kind = bad.kinds == torch.arange(num_kinds)[:, None]
    of_others = (bad.kinds == bad.kinds[:, None]) & (bad.parts != bad.parts[:, None])
    means = functional.normalize(torch.cat([of_kind, of_others]).float(), p=1) @ own
    has_others = of_others.any(1)

    def scores_of(trials: Sequence[Patches], space: Tensor) -> Tensor:
        directions = _directions(means, space)
        return torch.stack([_top_scores(seen_patches(photo, ignored), space, directions) for photo in trials])

    of_good = torch.zeros(len(good.trials), len(means))
    for rows, trials in good.left_out:
        rest = [photos[row] for row in sorted(set(range(len(photos))) - set(rows.tolist()))]
        of_good[trials] = scores_of([good.trials[trial] for trial in trials.tolist()], _fit_whitening(rest, whitening))

    if min(len(of_good), len(good.scores)) >= MIN_GOOD:
        of_bad = scores_of(bad.photos, space)
        rules = _fit_rules(of_good, of_bad, of_kind, has_others, bad.parts, unit=_spread(good.scores))
    else:
        rules = _Rules.that_never_reject(num_kinds, len(of_good), len(own))

    looks = functional.normalize(whitened(means, space))
    cosines = (functional.normalize(whitened(own, space)) * looks[num_kinds:]).sum(1)
    least_cosines = torch.tensor([_least_cosine(cosines[members & has_others]) for members in of_kind])
    if good.are_matched:
        good_parts = _median_shots(torch.stack([good.scores, rules.good_excess], 1), good.parts)
    else:
        good_parts = torch.stack([good.scores, torch.full_like(good.scores, NEVER)], 1)
    bad_parts = _median_shots(torch.stack([bad.scores, rules.bad_excess], 1), bad.parts)
    directions = _directions(means[:num_kinds], space) * rules.factors
    looks = looks[:num_kinds].clone()
    return KnownDefects(space, directions, rules.offsets, looks, least_cosines, good_parts, bad_parts)


def _fit_rules(
    of_good: Tensor, of_bad: Tensor, of_kind: Tensor, has_others: Tensor, parts: Tensor, unit: Tensor
) -> _Rules:
    """Set each kind's threshold between the good photos and the held-out bad ones, and measure the excess in `unit`.

    The raw scores `of_good` and `of_bad` have a column for each kind, and then one for each bad photo. `of_kind` is
    `[kinds, bad photos]`, and `has_others` says which bad photos can be held out.
    """
    num_kinds = len(of_kind)
    medians, spreads = of_good.median(0).values, _spread(of_good)
    of_good, of_bad = (of_good - medians) / spreads, (of_bad - medians) / spreads
    held_out = of_bad[:, num_kinds:].diagonal().where(has_others, -math.inf)
    thresholds = torch.tensor(
        [_threshold(of_good[:, kind], held_out[members & has_others]) for kind, members in enumerate(of_kind)]
    )
    is_used = thresholds.isfinite()
    factors = (unit / spreads[:num_kinds]).where(is_used, 0)
    offsets = (-factors * medians[:num_kinds] - unit * thresholds).clamp(min=NEVER).where(is_used, NEVER)

    def largest_excess(scores: Tensor) -> Tensor:
        return (unit * (scores - thresholds)).amax(1).clamp(min=NEVER)

    # A part that shows another kind too has taught that kind's rule, which then says nothing of it.
    has_taught = (parts == parts[:, None]).float() @ of_kind.T.float() > 0
    by_other_kinds = of_bad[:, :num_kinds].masked_fill(has_taught, -math.inf)
    by_kind = held_out[:, None].where(of_kind.T, by_other_kinds)
    return _Rules(factors, offsets, largest_excess(of_good[:, :num_kinds]), largest_excess(by_kind))


def _defect_of(photo: Patches, heat: Tensor, ignored: Tensor | None) -> Tensor:
    """Return the mean of a bad photo's most marked patches or, if none is marked, of its most anomalous ones."""
    shares = torch.zeros(photo.grid)
    if photo.marks is not None:
        numbers = photo.marks.numbers
        is_defect = (numbers != UNMARKED) & (numbers != (photo.marks.legend.background or 0))
        shares = functional.adaptive_avg_pool2d(is_defect[None].float(), photo.grid)[0]
    if ignored is not None:
        shares = shares * is_seen(ignored, photo.grid)
    if shares.any():
        rows = (shares.flatten() >= shares.max() / 2).nonzero()[:, 0]
    else:
        rows = heat.flatten().topk(top_count(photo)).indices
    return photo.rows[rows].cpu().float().mean(0)


def _fit_whitening(photos: Sequence[Patches], whitening: Tensor) -> Tensor:
    """Return a whitening that goes on from the given one, until these photos' patches vary alike in all directions."""
    rows = sample_patches(photos, MAX_SAMPLED // 4).cpu().float()
    mean = rows.mean(0, keepdim=True)
    rows = (rows - mean) @ whitening[1:]
    covariance = (rows.T @ rows / len(rows)).double()
    covariance.diagonal().add_(RIDGE * covariance.diagonal().mean() + 1e-9)
    upper = torch.linalg.cholesky(covariance, upper=True)
    matrix = torch.linalg.solve_triangular(upper, whitening[1:].double(), upper=True, left=False)
    return torch.cat([mean, matrix.float()])


def _directions(means: Tensor, space: Tensor) -> Tensor:
    return space[1:] @ whitened(means, space).T


def _top_scores(photo: Patches, space: Tensor, directions: Tensor) -> Tensor:
    if not len(photo.rows):  # a coreset has kept only ignored patches, so the rest were usual ones
        return torch.zeros(directions.shape[1])
    scores = (photo.rows.cpu().float() - space[0]) @ directions
    return scores.topk(top_count(photo), dim=0).values.mean(0)


def _spread(scores: Tensor) -> Tensor:
    return (scores - scores.median(0).values).abs().mean(0).clamp(min=1e-6)


def _threshold(good: Tensor, bad: Tensor) -> float:
    """Return the score from which a kind's rule rejects. It is infinite if the rule caught no held-out bad part."""
    highest = float(good.max())
    if not len(bad):
        return highest + LONE_MARGIN
    caught = bad[bad > highest]
    return highest + MARGIN * (float(caught.min()) - highest) if len(caught) else math.inf


def _least_cosine(held_out: Tensor) -> float:
    return max(COSINE_SHARE * float(held_out.median()), LEAST_COSINE) if len(held_out) else LONE_COSINE


def _median_shots(scores: Tensor, parts: Tensor) -> Tensor:
    """Return the row of each part's median shot. Several shots say no more about the next part than one does."""
    order = scores[:, 0].argsort(stable=True)
    scores, parts = scores[order], parts[order]
    return scores[ranks_in_class(parts) == parts.bincount()[parts] // 2]
