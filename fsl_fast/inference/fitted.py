"""A classifier: an encoder, a head, a support set and a calibration."""

import copy
import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError, check_share, listed
from fsl_fast.classifier.embedder import Embedder
from fsl_fast.classifier.examples import Examples, Photos
from fsl_fast.classifier.tuning import Tuning, tuned_encoder
from fsl_fast.encoders.backbones import DEFAULT_ENCODER
from fsl_fast.encoders.backbones.plain import Pixels
from fsl_fast.encoders.encoder import Choices, Encoder
from fsl_fast.inference.calibration import Calibration
from fsl_fast.inference.held_out import MAX_CHECKED, HeldOut, answer_others, count_in_support, hold_out
from fsl_fast.inference.scorer import Scorer
from fsl_fast.methods import method_class, method_name
from fsl_fast.methods.base import Info, Method
from fsl_fast.methods.proto import Proto
from fsl_fast.methods.zeroshot import ZeroShot
from fsl_fast.metrics import Prior
from fsl_fast.models.heads import with_head
from fsl_fast.store.embeddings import Embeddings
from fsl_kernels import backends

DEFAULT_HEAD = "whitened"
SAME_ROW = 1e-3  # of its length; float16 rounds by less

logger = logging.getLogger(__name__)


@dataclass
class Fitted:
    embedder: Embedder
    head: Method
    prior: Prior
    support: Embeddings
    real: Embeddings | None = None  # labelled examples from real use, which then calibrate in the support set's place
    unknown: float | None = None  # the share of known queries that may be turned away
    kept: Calibration | None = None  # where it is not to be fitted again

    def __post_init__(self) -> None:
        check_share("unknown", self.unknown)
        if len(self.support.classes) < (1 if self.unknown else 2):
            raise InputError(
                f"A classifier needs two classes, and there is only: {listed(list(map(str, self.support.classes)))}. "
                "Add another, or tell one class from all else with --unknown."
            )

    @property
    def is_tuned(self) -> bool:
        return bool(self.embedder.encoder and self.embedder.encoder.is_tuned)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.head, self.support, self.support.labels, choose_device(self.embedder.choices.device))

    @cached_property
    def held_out(self) -> HeldOut:
        return hold_out(self.scorer, self.embedder.choices.seed)

    @cached_property
    def evidence(self) -> HeldOut:
        """What the calibration rests on."""
        return self.held_out if self.real is None else answer_others(self.scorer, self.real, self.embedder.choices.seed)

    @cached_property
    def calibration(self) -> Calibration:
        return self.kept or Calibration.of(self.evidence, self.prior, "support" if self.real is None else "real")

    @cached_property
    def threshold(self) -> float:
        return self.calibration.threshold(self.unknown)

    def __getstate__(self) -> dict[str, Any]:
        """For joblib and pickle. A fitted head is a closure, and is fitted again."""
        return {key: value for key, value in self.__dict__.items() if key != "scorer"}

    def embed(self, several: Sequence[Examples]) -> Embeddings:
        return self.embedder.embed(several, self.support)

    def with_support(self, support: Embeddings) -> "Fitted":
        """Calibrated again, unless only the support set could do that and the encoder has seen it."""
        return replace(self, support=support, kept=self.kept if self.is_tuned and self.real is None else None)

    def with_further(self, several: Sequence[Examples]) -> "Fitted":
        """An example that is given again takes the old one's place, since its label may have been corrected."""
        further, kept = self.embed(several), torch.ones(len(self.support), dtype=torch.bool)
        if len(further) <= MAX_CHECKED:
            rows = further.take(torch.arange(len(further)))
            nearest = self.scorer.nearest(rows, 1, "support")[1][:, 0]
            kept[nearest[(self.support.take(nearest) - rows).norm(dim=1) <= SAME_ROW * rows.norm(dim=1)]] = False
        if kept.all():
            return self.with_support(Embeddings.joined([self.support, further]))
        logger.info("%s examples were there already, and take their new labels", f"{int((~kept).sum()):,}")
        return self.with_support(Embeddings.joined([self.support.only(kept), further]) if kept.any() else further)

    def with_unknown(self, share: float | None) -> "Fitted":
        return replace(self, unknown=share, kept=self.calibration)

    def calibrated_on(self, several: Sequence[Examples]) -> "Fitted":
        real = self.embed(several)
        strangers = sorted(set(map(str, real.classes)) - set(map(str, self.support.classes)))
        if len(strangers) == len(real.classes):
            raise InputError(f"No class to calibrate on is one of the support set's: {listed(strangers)}.")
        if strangers:
            warnings.warn(
                f"The calibration leaves out classes that the support set lacks: {listed(strangers)}.", stacklevel=2
            )
        self.warn_if_seen(real, "calibration")
        return replace(self, real=real, kept=None)

    def summary(self) -> dict[str, Any]:
        return {
            "classes": list(map(str, self.support.classes)),
            "encoder": (self.support.encoder or {}).get("name"),
            "method": method_name(self.head),
            "scale": self.calibration.scale,
            "calibrated_on": self.calibration.source,
            "unknown": self.unknown,
            "threshold": self.threshold if math.isfinite(self.threshold) else None,
        }

    def encoder_to_keep(self) -> Encoder | None:
        """For a file. That of stored embeddings may not have been needed so far."""
        if self.embedder.encoder is None and self.support.encoder:
            try:
                self.embedder.load_encoder([], [self.support])
            except InputError as error:
                warnings.warn(f"The classifier takes only embeddings. {error}", stacklevel=3)
        return self.embedder.encoder

    def warn_if_seen(self, examples: Embeddings, purpose: str) -> None:
        if count := count_in_support(self.scorer, examples):
            warnings.warn(
                f"{count:,} of the {purpose} examples are in the support set too, which flatters it.", stacklevel=2
            )

    def warn_if_guessing(self) -> None:
        is_default = (self.support.encoder or {}).get("backbone") == DEFAULT_ENCODER and not self.is_tuned
        if self.calibration.source == "prior" and not is_default:
            warnings.warn(
                "The probabilities are a guess: with one example a class, none can be held out to fit their scale. "
                "Add examples, or give --calibrate.",
                stacklevel=2,
            )


def fit(
    choices: Choices,
    support: Sequence[Examples] | Path,
    *,
    real: Sequence[Examples] = (),
    unknown: float | None = None,
    tuning: Tuning | None = None,
) -> Fitted:
    """A `support` that is a path is a zero-shot model's metadata."""
    check_share("unknown", unknown)
    backends.resolve(choices.backend, choose_device(choices.device))
    method_class(choices.method or DEFAULT_HEAD)
    if tuning and (isinstance(support, Path) or not all(isinstance(some, Photos) for some in support)):
        raise InputError("--finetune needs support images. Stored embeddings and metadata are none.")
    if not isinstance(support, Path) and any(isinstance(some, Photos) and some.splits for some in support):
        warnings.warn("The support set has splits, and all are used. To use one, name its folder.", stacklevel=2)
    embedder = Embedder(choices)
    if isinstance(support, Path):
        rows = embedder.of_metadata(support)
    elif choices.model is not None and isinstance(embedder.load_encoder([], []).model, ZeroShot):
        raise InputError("A zeroshot run takes --metadata FILE in place of a support set.")
    else:
        rows = embedder.embed(support)
    fitted = Fitted(embedder, *choose_head(embedder.encoder, rows, choices), rows, unknown=unknown)
    logger.info(
        "Head: %s, on %s examples of %s classes", method_name(fitted.head), f"{len(rows):,}", f"{len(rows.classes):,}"
    )
    if tuning:
        assert embedder.encoder is not None and not isinstance(support, Path)
        before = fitted.calibration
        tuned = Embedder(choices, tuned_encoder(embedder.encoder, rows, tuning, choices))
        rows = tuned.embed(support)
        kept = Calibration(before.scale, torch.empty(0), "prior" if before.source == "prior" else "untuned")
        fitted = Fitted(tuned, *choose_head(tuned.encoder, rows, choices), rows, unknown=unknown, kept=kept)
    fitted = fitted.calibrated_on(real) if real else fitted
    if not isinstance(support, Path):
        fitted.warn_if_guessing()
    return fitted


def choose_head(encoder: Encoder | None, support: Embeddings, choices: Choices) -> tuple[Method, Prior]:
    """A run's own, and otherwise the best that was measured."""
    if encoder is None and (support.encoder or {}).get("roles", 1) > 1:
        raise InputError(f"{support.parts[0].source} holds the embeddings of two encoders. Give their run as --model.")
    model = encoder.model if encoder else Proto(Pixels([]), Info(support.width, 0), normalise=True)
    is_run = bool(encoder and encoder.is_run)
    if isinstance(model, ZeroShot) and (method_class(choices.method or ZeroShot) is not ZeroShot or choices.options):
        raise InputError("A zeroshot run has one head. Leave out --method and its options.")
    head = with_head(model, choices.method or (None if is_run else DEFAULT_HEAD), choices.options)
    prior = Prior.of(head, is_trained=is_run and head is model)
    if head.backend != choices.backend:
        head = copy.copy(head)  # it may be the caller's own model
        head.backend = choices.backend
    return head.to(choose_device(choices.device)), prior
