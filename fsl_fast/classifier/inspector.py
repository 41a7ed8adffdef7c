"""What an inspector does beyond its head: it adds the known defects, sets the threshold, and outlines what fails."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsl_fast._utils.caching import cached_property
from fsl_fast._utils.errors import InputError, check_fraction
from fsl_fast._utils.tensors import in_float32
from fsl_fast.evaluation.metrics import share_interval
from fsl_fast.inference.calibration import Calibration, held_out_needed
from fsl_fast.inference.defects import NEVER, KnownDefects
from fsl_fast.inference.regions import RegionFinder
from fsl_fast.io.inspection import ANOMALOUS, NEW_KIND
from fsl_fast.io.marks.legend import BACKGROUND, Legend
from fsl_fast.methods.parts.ignoring import is_seen, without_ignored
from fsl_fast.methods.parts.patch_head import top_mean
from fsl_fast.methods.scores import Scores
from fsl_fast.store.feature_set import FeatureSet
from fsl_fast.store.features import Features

CYAN = (0, 220, 255)  # which no heat map has
EDGE = 0.1  # of the rise from a map's mean to its peak: half the width of a region's soft edge
MAX_TURNED_AWAY = 0.2  # of held-out good parts, for the sake of bad ones. More is the user's choice


@dataclass(frozen=True)
class Inspection:
    """What an inspector was given beside its good photos."""

    bad: FeatureSet | None = None  # known bad parts, whose labels are their kinds
    ignored: Tensor | None = None  # [height, width]: the share of each cell of the picture that does not count
    pass_bad: float | None = None  # the share of bad parts that may pass
    anomaly_threshold: float | None = None

    @property
    def kinds(self) -> list[str]:
        return [str(kind) for kind in self.bad.classes] if self.bad else []

    @property
    def finder(self) -> RegionFinder:
        names = [BACKGROUND, NEW_KIND if self.bad else ANOMALOUS, *self.kinds]
        return RegionFinder(range(len(names)), Legend(dict(enumerate(names)), {1: CYAN}), {})

    @property
    def has_settings(self) -> bool:
        return any(each is not None for each in (self.ignored, self.pass_bad, self.anomaly_threshold))

    def ignored_on(self, device: torch.device) -> Tensor | None:
        return None if self.ignored is None else self.ignored.to(device)

    def as_seen(self, photos: FeatureSet) -> FeatureSet:
        """Return the photos without their ignored patches, for the checks that compare them with each other."""
        if self.ignored is None:
            return photos
        return photos.with_patches(without_ignored(photos.patches, self.ignored))

    def check(self, unknown: float | None) -> None:
        """Refuse settings that contradict each other."""
        check_fraction("pass_bad", self.pass_bad)
        if self.anomaly_threshold is not None and not math.isfinite(self.anomaly_threshold):
            raise InputError(f"anomaly_threshold must be a score, such as 1.2, not {self.anomaly_threshold}.")
        limits = {"--unknown": unknown, "--pass-bad": self.pass_bad, "--anomaly-threshold": self.anomaly_threshold}
        given = [flag for flag, value in limits.items() if value is not None]
        if len(given) > 1:
            raise InputError(f"{' and '.join(given)} each set the threshold. Give one of them.")

    def rank_among(self, count: int) -> int:
        """Return the rank, from 1, of the bad part below whose score a new one falls with the chance `pass_bad`."""
        assert self.pass_bad is not None
        rank = math.floor(self.pass_bad * (count + 1) + 1e-9)
        if not rank:
            fix = (
                "Give some as a support set" if not count else f"Add some, give a share of {1 / (count + 1) + 5e-3:.2f}"
            )
            raise InputError(
                f"To pass at most {100 * self.pass_bad:g}% of bad parts takes {held_out_needed(self.pass_bad)} "
                f"different bad parts to measure on, and there are {count:,}. {fix}, or leave out --pass-bad."
            )
        return rank


@dataclass(frozen=True)
class Inspector:
    """Its scores and thresholds are anomaly scores, which are minus the similarities."""

    settings: Inspection
    defects: KnownDefects | None  # on the device
    ignored: Tensor | None  # likewise
    calibration: Calibration
    share: float  # of good parts to turn away
    is_share_given: bool

    @property
    def set_by(self) -> str:
        """What decides the threshold: a parameter's name, or "bad parts"."""
        if self.settings.anomaly_threshold is not None:
            return "anomaly_threshold"
        if self.settings.pass_bad is not None:
            return "pass_bad"
        return "unknown" if self.defects is None or self.is_share_given else "bad parts"

    @cached_property
    def threshold(self) -> float:
        """The score above which a part fails. Bad parts only ever lower it, so that no other defect passes for it."""
        if self.settings.anomaly_threshold is not None:
            return float(torch.tensor(self.settings.anomaly_threshold, dtype=torch.float32))  # as scores are
        by_good = -self.calibration.threshold(self.share)
        good, bad = self.held_out_scores
        if self.settings.pass_bad is not None:
            lowest = bad.sort().values[self.settings.rank_among(len(bad)) - 1]
            return min(by_good, float(lowest.nextafter(torch.tensor(-math.inf))))
        if self.set_by == "unknown" or math.isinf(by_good):
            return by_good
        in_order = torch.cat([good, bad]).sort(descending=True).values
        cuts = (in_order[1:] + in_order[:-1]) / 2
        # One bad part that scores like a good one would otherwise be worth nearly all good parts.
        is_allowed = (cuts < by_good) & ((good > cuts[:, None]).sum(1) <= MAX_TURNED_AWAY * len(good))
        cuts = torch.cat([torch.tensor([by_good]), cuts[is_allowed]])
        # Whole numbers, so that of equally good cuts the highest is taken.
        errors = len(bad) * (good > cuts[:, None]).sum(1) + len(good) * (bad <= cuts[:, None]).sum(1)
        return float(cuts[errors.argmin()])

    @cached_property
    def held_out_scores(self) -> tuple[Tensor, Tensor]:
        """The scores of the good parts and of the bad ones, each by what has not seen it."""
        if self.defects is None:
            return -self.calibration.known, torch.empty(0)
        good, bad = self.defects.good.cpu(), self.defects.bad.cpu()
        return good[:, 0].maximum(good[:, 1] + self._level), bad[:, 0].maximum(bad[:, 1] + self._level)

    @cached_property
    def _level(self) -> float:
        """The score at which a known defect's rule begins to reject: the threshold of the good parts alone."""
        known = self.calibration.known
        return -float(known[max(self.calibration.rank(self.share), 1) - 1]) if len(known) else 0.0

    def summary(self) -> dict[str, Any]:
        errors = None
        if math.isfinite(self.threshold):
            good, bad = self.held_out_scores
            errors = error_rates(good > self.threshold, bad > self.threshold)
        return {
            "kinds": self.settings.kinds,
            "pass_bad": self.settings.pass_bad,
            "threshold_set_by": self.set_by,
            "held_out_errors": errors,
            "ignored": None if self.ignored is None else float(self.ignored.mean()),
        }

    def judged(self, query: Features, scores: Scores) -> Scores:
        """Return a head's scores with the known defects in them, and with the `pixels` of the photos that fail."""
        if scores.maps is None or scores.similarity is None:
            return scores
        heat, score = scores.maps.float(), -scores.similarity
        grid = heat.shape[1], heat.shape[2]
        seen = torch.ones_like(heat[0]) if self.ignored is None else is_seen(self.ignored, grid).float()
        kinds = torch.zeros_like(score).long()
        with in_float32(heat):
            if self.defects is not None:
                patches = query.patch_grids.flatten(1, 2).float()
                by_kind = self.defects.excess(patches) + self._level + NEVER * (1 - seen.flatten())
                score = score.maximum(top_mean(by_kind).amax(1))
                heat = heat.maximum(by_kind.amax(1).view(heat.shape))
                is_hot = (heat.flatten(1) >= top_mean(heat.flatten(1))[:, None] - 1e-5).float()
                kinds = self.defects.kind_of(
                    (is_hot[:, None] @ patches)[:, 0] / is_hot.sum(1, keepdim=True).clamp(min=1)
                )
                # The hottest patch may now be another than the one whose match the head gave.
                scores = scores._replace(similarity=-score, maps=heat, matches=None)
        if math.isinf(self.threshold):
            return scores
        return scores._replace(pixels=self._pixels(heat, seen * (score > self.threshold)[:, None, None], kinds))

    def _pixels(self, heat: Tensor, may_fail: Tensor, kinds: Tensor) -> Tensor:
        """Return each patch's probabilities. It is of its photo's kind above the threshold, and at the peak."""
        peak = heat.amax((1, 2), keepdim=True)
        edge = (EDGE * (peak - heat.mean((1, 2), keepdim=True))).clamp(min=1e-4)
        level = (peak - edge).clamp(max=self.threshold)
        inside = ((0.5 + (heat - level) / (2 * edge)).clamp(0, 1) * may_fail)[:, None]
        is_kind = kinds[:, None] == torch.arange(len(self.settings.kinds) + 1, device=heat.device)
        return torch.cat([1 - inside, inside * is_kind[..., None, None]], 1)


def error_rates(good_fail: Tensor, bad_fail: Tensor) -> dict[str, Any]:
    """Return both kinds of error with their 95% intervals, from whether each good part and each bad one fails."""
    rates: dict[str, Any] = {"good": len(good_fail), "bad": len(bad_fail)}
    for name, is_wrong in (("bad_passed", ~bad_fail), ("good_turned_away", good_fail)):
        wrong, count = int(is_wrong.sum()), len(is_wrong)
        rates[name] = wrong / count if count else None
        rates[f"{name}_interval"] = list(share_interval(wrong, count)) if count else None
    return rates
