"""A head on a user's own support set, with its calibration and its task. It sees features only."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from fsl_fast._utils.caching import cached_property
from fsl_fast._utils.errors import InputError, check_fraction
from fsl_fast.classifier.defect_fitting import Trials, good_parts_of, held_out_good_parts, scored_bad_parts
from fsl_fast.classifier.inspector import Inspection, Inspector
from fsl_fast.classifier.left_out import LeftOut
from fsl_fast.classifier.tasks.base import Task
from fsl_fast.encoders.backbones import DEFAULT_ENCODER
from fsl_fast.inference.calibration import NARROW, Calibration, Prior
from fsl_fast.inference.defects import KnownDefects, fit_defects
from fsl_fast.inference.folds import Folds, choose_folds
from fsl_fast.inference.groups import group_numbers
from fsl_fast.inference.held_out import hold_out
from fsl_fast.inference.names import WithNames
from fsl_fast.inference.regions import RegionFinder
from fsl_fast.inference.scorer import Scorer, values_per_query
from fsl_fast.inference.support import InBlocks, InMemory, Support, keeps_moments
from fsl_fast.io.pixel_size import PixelSize
from fsl_fast.methods import method_name
from fsl_fast.methods.base import Method, Validation, check_way
from fsl_fast.methods.parts.moments import Moments
from fsl_fast.methods.scores import HeldOut
from fsl_fast.store.feature_set import FeatureSet, Label
from fsl_fast.store.features import Features, Role

VALUES_PER_CALL = 1 << 23
MAX_QUERIES = 4096  # in a call
MAX_UPDATED_WIDTH = 768  # of an embedding, beyond which factoring the scatter takes longer than most fits
MIN_ROWS_A_VALUE = 2  # examples for each value of an embedding, from which an update is quicker than a fit
# The results that depend on the examples alone.
OF_SUPPORT = ("scorer", "moments", "folds", "held_out", "on_calibration_set", "calibration")


@dataclass(frozen=True)
class Precomputed:
    """Results that are not to be computed again, as when a file holds them."""

    calibration: Calibration | None = None
    head_state: dict[str, Tensor] = field(default_factory=dict)
    unit_means: Tensor | None = None
    held_out: HeldOut | None = None
    on_calibration_set: HeldOut | None = None
    moments: Moments | None = None  # of the support set, where they have been updated
    defects: KnownDefects | None = None


@dataclass
class Fitted:
    """A fitted classifier without its encoder.

    What is costly is computed when it is first needed. A change gives a new one, and leaves this as it was.
    """

    task: Task
    method: Method
    prior: Prior
    support: FeatureSet
    device: torch.device
    seed: int = 0
    unknown: float | None = None  # the share of known queries that may be turned away
    calibration_set: FeatureSet | None = None  # labelled examples from real use, which calibrate in the support's place
    names: FeatureSet | None = None  # one for each class, if they count; with no examples, they are the support set
    is_tuned: bool = False  # the encoder has seen the support set
    precomputed: Precomputed = field(default_factory=Precomputed)
    progress: Callable[[str, int, int], None] | None = None
    trust_good: bool = False  # the user says that each photo is of a different part, and belongs
    left_out: Sequence[LeftOut] = ()  # the photos that were given, and would have misled it
    pixel_size: PixelSize | None = None
    group_rule: str | None = None  # the column or the pattern that gave the groups, and gives those of further photos
    inspection: Inspection = field(default_factory=Inspection)
    without_layers: "Fitted | None" = field(default=None, init=False, repr=False)  # once `suited_to` has needed it

    def __post_init__(self) -> None:
        check_fraction("unknown", self.unknown)
        self.inspection.check(self.unknown)
        if self.inspection.has_settings:
            self.task.check_use("inspection")
        if self.unknown is not None:
            self.task.check_use("unknown")
        if self.names:
            self.support = self.support.with_classes(self.names.classes)
            if len(self.support.classes) < 2:
                raise InputError(f"Names are compared with each other, and there is one: {self.support.classes[0]}.")
            if self.unknown and not (self.has_examples and self.support.counts.all()):
                raise InputError("--unknown goes by the examples, and some classes have only a name. Add examples.")
        check_way(self.method, self.task.way(self.support))
        self.task.check_classes(self.support.classes, self.unknown)
        self.task.check_support(self.support)
        self.method.select_features(self.support.parts[0].features, "support")  # which refuses features that it lacks

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for pickle and joblib. A head may be a closure, and so is fitted again."""
        state = vars(self) | {"progress": None}
        scorer = state.pop("scorer", None)
        if scorer and vars(scorer).get("validated"):
            state["precomputed"] = replace(self.precomputed, head_state=scorer.head_state(), held_out=self.held_out)
        return state

    @property
    def has_examples(self) -> bool:
        return self.names is None or self.support.source != self.names.source

    @property
    def classes(self) -> Sequence[Label]:
        """What it tells apart: the examples' labels, or the classes of their marks."""
        return self.task.classes(self.support)

    @property
    def learnt_from(self) -> list[FeatureSet]:
        """The sets of photos that its answers rest on: the examples, and any known bad parts."""
        sets = [self.support] if self.has_examples else []
        return sets if self.inspection.bad is None else [*sets, self.inspection.bad]

    # The head

    @cached_property
    def finder(self) -> RegionFinder | None:
        return self.task.region_finder(self)

    @cached_property
    def _head_method(self) -> Method:
        return self.task.head_method(self.method, self.support)

    @cached_property
    def scorer(self) -> Scorer:
        stored, method, num_classes = self.support, self.method, len(self.support.classes)
        support: Support
        if stored.fits_in_memory and self.precomputed.moments is None:
            features = self.prepare(stored.take(), "support").map_pooled(Tensor.contiguous)
            labels = stored.labels.to(self.device)
            support = InMemory(features, labels, num_classes, method.backend, groups=group_numbers(stored))
        else:
            support = replace(self._in_blocks(stored, stored.classes), moments=self.precomputed.moments)
        max_queries = None
        if not method.transductive:
            max_queries = min(max(VALUES_PER_CALL // self.values_per_query, 1), MAX_QUERIES)
        method = self._head_method
        validation = self._validation() if method.validates_itself else None
        if self.names:
            vectors = self.names.vectors(self.names.labels_among(stored.classes).argsort()).to(self.device)
            method = WithNames(method, self.prior, vectors, has_examples=self.has_examples)
        scorer = Scorer(method, support, max_queries, self.seed, self.precomputed.head_state, validation)
        if self.precomputed.unit_means is not None:
            scorer.unit_means = self.precomputed.unit_means.to(self.device)
        return scorer

    @property
    def can_update(self) -> bool:
        """Whether the head for a few examples more or fewer follows from the moments, without a new fit."""
        return keeps_moments(self._head_method) and not self.names and self.support.width <= MAX_UPDATED_WIDTH

    @cached_property
    def moments(self) -> Moments:
        """Those of the support set, for a method that keeps them."""
        return self.precomputed.moments or self.moments_of(self.support, self.support.classes)

    def moments_of(self, examples: FeatureSet, classes: Sequence[Label]) -> Moments:
        blocks = self._in_blocks(examples, classes).for_method(self.method)
        assert keeps_moments(self.method)
        with torch.no_grad():
            return self.method.moments(blocks, len(classes))

    def _in_blocks(self, examples: FeatureSet, classes: Sequence[Label]) -> InBlocks:
        labels = examples.labels if classes is examples.classes else examples.labels_among(classes)
        return InBlocks(examples, partial(self.prepare, role="support"), labels, len(classes), self.method.backend)

    def _validation(self) -> Validation:
        def folds() -> list[Tensor]:
            return self.folds.indices if self.precomputed.held_out is None else []

        # With twice as many as a threshold needs, no single photo sets it.
        min_held_out = math.ceil(2 / max(self.unknown, 1e-9)) if self.unknown else 0
        validation = Validation(folds, min_held_out, progress=self.progress, originals=lambda: self.folds.originals)
        return replace(validation, ignored=self.inspection.ignored_on(self.device))

    def prepare(self, features: Features, role: Role) -> Features:
        """Return those of these stored features that the method takes in that role, on the device."""
        return self.method.select_features(features, role).to(self.device)

    def _as_queries(self, examples: FeatureSet, indices: Tensor) -> Features:
        return self.prepare(examples.take(indices), "query")

    @property
    def values_per_query(self) -> int:
        return values_per_query(self.method, len(self.support), self.support.row_width, len(self.support.classes))

    # An inspector

    @cached_property
    def defects(self) -> KnownDefects | None:
        """What its bad parts teach, on the CPU."""
        if self.inspection.bad is None or self.precomputed.defects is not None:
            return self.precomputed.defects
        if self.calibration_set and self.can_score_calibration_set and self.on_calibration_set is not None:
            good = good_parts_of(Trials(self.calibration_set, self.on_calibration_set), self.support)
        else:
            good = held_out_good_parts(self.support, self.folds, self.held_out, self.calibration)
        bad = scored_bad_parts(self.inspection.bad, self.scorer, self.device, self.inspection.ignored)
        return fit_defects(good, bad, self.inspection.ignored)

    @cached_property
    def inspector(self) -> Inspector | None:
        return self.task.inspector(self)

    # Calibration

    @cached_property
    def folds(self) -> Folds:
        stored = self.task.stratified(self.inspection.as_seen(self.support))
        support = self.scorer.support
        support = replace(support, labels=stored.labels.to(support.labels.device), num_classes=len(stored.classes))
        return choose_folds(stored, support, self.method, self.seed, find_shots=not self.trust_good)

    @cached_property
    def held_out(self) -> HeldOut:
        """The answers to support examples from heads that have not seen them."""
        if self.precomputed.held_out is not None:
            return self.precomputed.held_out
        if self.scorer.validated is not None:
            return self.scorer.validated.held_out
        scorer, stored = self.scorer, self.support
        if self.can_update and len(stored) > MIN_ROWS_A_VALUE * stored.width:  # each fold is then an update
            scorer = replace(scorer, support=replace(self._in_blocks(stored, stored.classes), moments=self.moments))
        as_queries = partial(self._as_queries, stored)
        return hold_out(scorer, self.folds.indices, as_queries, self.device, asked=self.folds.asked)

    @property
    def can_score_calibration_set(self) -> bool:
        """Whether it has calibration photos with all their features. A file of version 2 lacks their patches."""
        return self.calibration_set is not None and not self.calibration_set.lacks_patches_of(self.support)

    @cached_property
    def on_calibration_set(self) -> HeldOut | None:
        """The answers to the calibration set, if there is one."""
        examples = self.calibration_set
        if examples is None or self.precomputed.on_calibration_set is not None:
            return self.precomputed.on_calibration_set
        return self.task.score_calibration_set(
            self, examples, lambda indices: self.scorer.scores(self._as_queries(examples, indices))
        )

    @cached_property
    def calibration(self) -> Calibration:
        prior = Prior(1.0, self.prior.spread) if self.names else self.prior
        calibration = self.precomputed.calibration or self.task.calibrate(self, prior)
        if calibration.source == "prior" and self._needs_examples_for_scale:
            warnings.warn(
                "The probabilities are a guess: with one example a class, none can be held out to fit their scale. "
                "Add examples, or give --calibrate.",
                stacklevel=2,
            )
        return calibration

    @property
    def _needs_examples_for_scale(self) -> bool:
        if self.method.zero_shot or len(self.support.classes) < 2 or not self.has_examples:
            return False
        # The narrow prior was chosen for the default encoder.
        is_default_encoder = self.support.encoder is not None and self.support.encoder.backbone == DEFAULT_ENCODER
        return self.is_tuned or not (is_default_encoder and self.prior.spread == NARROW)

    @property
    def share(self) -> float | None:
        """The share of known queries that may be turned away: the one that was asked for, or else the task's."""
        shares = self.task.default_shares
        if self.unknown is not None or not shares:
            return self.unknown
        return next((share for share in shares if self.calibration.rank(share)), shares[-1])

    @cached_property
    def threshold(self) -> float:
        """The similarity below which a query is turned away."""
        share = self.share
        if self.inspector and math.isfinite(self.inspector.threshold):
            return -self.inspector.threshold
        return -math.inf if share is None else self.task.threshold(self.calibration, share)

    def summary(self) -> dict[str, Any]:
        return {
            "task": self.task.name,
            "classes": [str(label) for label in self.classes],
            "encoder": self.support.encoder.name if self.support.encoder else None,
            "method": method_name(self.method),
            "class_names": self.names is not None,
            "transductive": self.method.transductive,
            "scale": float(self.calibration.scale),
            "calibrated_on": self.calibration.source,
            "unknown": self.share,
            "threshold": self.threshold if math.isfinite(self.threshold) else None,
            **self.task.summary(self.threshold),
            **({} if self.inspector is None else self.inspector.summary()),
            **self.thresholds_by_class(),
            **({} if self.finder is None else self.finder.summary(self.pixel_size)),
        }

    def thresholds_by_class(self) -> dict[str, Any]:
        """Return the key for a summary, if each class has a threshold of its own."""
        thresholds = self.task.thresholds(self)
        return {} if thresholds is None else {"thresholds": thresholds}

    # Changes that leave the examples as they are. The others are in updating.py.

    def with_limits(self, unknown: float | None, pass_bad: float | None, anomaly_threshold: float | None) -> Self:
        """Return the classifier with the threshold that one of these sets."""
        inspection = replace(self.inspection, pass_bad=pass_bad, anomaly_threshold=anomaly_threshold)
        return self.keeping((*OF_SUPPORT, "defects"), unknown=unknown, inspection=inspection)

    def with_bad(self, bad: FeatureSet | None) -> Self:
        """Return the inspector with these known bad parts. What it has of its good photos stays as it is."""
        inspection, precomputed = replace(self.inspection, bad=bad), replace(self.precomputed, defects=None)
        return self.keeping(OF_SUPPORT, inspection=inspection, precomputed=precomputed)

    def with_pixel_size(self, pixel_size: PixelSize | None) -> Self:
        if pixel_size:
            self.task.check_use("pixel size")
        return self.keeping((*OF_SUPPORT, "defects", "threshold"), pixel_size=pixel_size)

    def with_trust(self, trust_good: bool) -> Self:
        """Return the classifier that takes further photos so. What has been fitted stays as it is."""
        return self.keeping((*OF_SUPPORT, "defects", "threshold"), trust_good=trust_good)

    def with_scale(self, scale: float) -> Self:
        """Return the classifier with this scale, so that no example is held out."""
        self.task.check_use("scale")
        calibration = Calibration(torch.tensor([scale]), torch.empty(0), "support")
        held_out = HeldOut.empty(len(self.support.classes), self.device)
        return replace(self, precomputed=Precomputed(calibration, held_out=held_out))

    def keeping(self, results: tuple[str, ...], **changes: Any) -> Self:
        """Return a changed copy that keeps these of the results that have been computed."""
        changed = replace(self, **changes)
        vars(changed).update({name: vars(self)[name] for name in results if name in vars(self)})
        return changed
