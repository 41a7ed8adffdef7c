"""A head on a user's own support set, with its calibration. It sees embeddings only."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from fsl_fast._utils.batches import BYTES_PER_VALUE, BatchRunner, GpuMemoryError
from fsl_fast._utils.errors import InputError, check_fraction, listed
from fsl_fast._utils.transfers import to_device
from fsl_fast.encoders.backbones import DEFAULT_ENCODER
from fsl_fast.encoders.network import Role, overrides_embed
from fsl_fast.inference.calibration import NARROW, Calibration, Prior
from fsl_fast.inference.folds import MAX_CHECKED, Folds, calibration_sample, choose_folds
from fsl_fast.inference.held_out import HeldOut, hold_out
from fsl_fast.inference.names import WithNames
from fsl_fast.inference.scorer import Scorer, values_per_query
from fsl_fast.inference.support import InBlocks, InMemory, Support
from fsl_fast.methods import method_name
from fsl_fast.methods.base import Method, check_way
from fsl_fast.store.embeddings import Embeddings, are_same

VALUES_PER_CALL, MAX_QUERIES = 1 << 23, 4096
MIN_QUERIES_A_CLASS = 2  # for a transductive head

logger = logging.getLogger(__name__)


@dataclass
class Fitted:
    """What is costly is computed when it is first needed. A change gives a new one, which has computed nothing."""

    method: Method
    prior: Prior
    support: Embeddings
    record: dict[str, Any]  # the encoder's, which says what a row holds; empty if it is unknown
    device: torch.device
    seed: int = 0
    unknown: float | None = None  # the share of known queries that may be turned away
    real: Embeddings | None = None  # labelled examples from real use, which then calibrate in the support set's place
    is_tuned: bool = False  # the encoder has seen the support set
    kept: Calibration | None = None  # where it is not to be fitted again
    head_state: dict[str, Tensor] = field(default_factory=dict)  # these two as a file holds them
    unit_means: Tensor | None = None
    names: Embeddings | None = None  # one for each class, if they count; with no examples, they are the support set

    def __post_init__(self) -> None:
        check_fraction("unknown", self.unknown)
        if self.names:
            self.support = self.support.with_classes(self.names.classes)
            if len(self.support.classes) < 2:
                raise InputError(f"Names are compared with each other, and there is one: {self.support.classes[0]}.")
            if self.unknown and not (self.has_examples and self.support.counts.all()):
                raise InputError("--unknown goes by the examples, and some classes have only a name. Add examples.")
        check_way(self.method, len(self.support.classes))
        if len(self.support.classes) < (1 if self.unknown or self.method.takes_patches else 2):
            raise InputError(
                f"A classifier needs two classes, and there is one class: {self.support.classes[0]}. "
                "Add another; or tell it from all else with --unknown, or if it is of good parts with --good."
            )

    def __getstate__(self) -> dict[str, Any]:
        """For joblib and pickle. A head may be a closure, and is fitted again."""
        return {key: value for key, value in vars(self).items() if key != "scorer"}

    @cached_property
    def scorer(self) -> Scorer:
        stored, method, num_classes = self.support, self.method, len(self.support.classes)
        support: Support
        common = num_classes, method.backend, stored.embedding_width if stored.has_layers else None
        if stored.fits_in_memory:
            rows = self.unpack(stored.take(torch.arange(len(stored))), "support").contiguous()
            support = InMemory(rows[None], stored.labels.to(self.device), *common)
        else:
            support = InBlocks(stored, partial(self.unpack, role="support"), stored.labels, *common)
        max_queries = None
        if not method.transductive:
            max_queries = min(max(VALUES_PER_CALL // self._values_per_query, 1), MAX_QUERIES)
        if self.names:
            vectors = self.names.take(self.names.labels_among(stored.classes).argsort()).to(self.device)
            method = WithNames(method, self.prior, vectors, has_examples=self.has_examples)
        scorer = Scorer(method, support, max_queries, self.seed, self.head_state)
        if self.unit_means is not None:
            scorer.unit_means = self.unit_means.to(self.device)
        return scorer

    @property
    def is_inspector(self) -> bool:
        """Whether it has only good examples, and looks for anomalies."""
        return False

    @property
    def share(self) -> float | None:
        """Of known queries that may be turned away, whether it was asked for or not."""
        return self.unknown

    @property
    def has_examples(self) -> bool:
        return self.names is None or self.support.parts[0].source != self.names.parts[0].source

    def unpack(self, rows: Tensor, role: Role) -> Tensor:
        """From stored rows to what the head takes in that role."""
        rows = to_device(rows, self.device).chunk(self.record.get("roles", 1), -1)[-1 if role == "query" else 0]
        patches = self.record.get("patches")
        shape = (patches, -1) if patches else self.record.get("shape")
        return rows.unflatten(-1, shape) if shape and overrides_embed(self.method) else rows

    def queries(self, examples: Embeddings, indices: Tensor, role: Role = "query") -> Tensor:
        return self.unpack(examples.take(indices), role)[None]

    def map_log_probs(self, function: Callable[[Tensor], Tensor], examples: Embeddings) -> Iterator[Tensor]:
        """Apply `function` to each batch's `[1, Q, classes]` log-probabilities, and yield its results on the CPU."""
        scorer = self.scorer
        if scorer.max_queries is None:
            return iter([function(self._log_probs_together(examples)).cpu()])
        _ = scorer.head  # it is fitted first, since smaller batches would not make that fit in memory
        return self._map_queries(lambda query: function(scorer.log_probs(query)), examples)

    def similarity(self, examples: Embeddings) -> Tensor:
        """`[N]`, on the CPU: the score behind "unknown"."""
        return torch.cat(list(self._map_queries(lambda query: self.scorer.similarity(query)[0], examples)))

    def _map_queries(self, function: Callable[[Tensor], Tensor], examples: Embeddings) -> Iterator[Tensor]:
        """Apply `function` to `[1, Q, ...]` queries, as many at a time as the head and the device take."""
        most, blocks = self.scorer.max_queries, (rows for _, rows in examples.blocks(self.scorer.max_queries))
        runner = self._runner(most or len(examples))
        for _, result in runner.map(lambda rows: function(self.unpack(rows, "query")[None]), blocks):
            yield result

    def _log_probs_together(self, examples: Embeddings) -> Tensor:
        """Score all queries in one call. A transductive head would answer differently for smaller batches."""
        name = method_name(self.method)
        if len(examples) < MIN_QUERIES_A_CLASS * len(self.support.classes):
            warnings.warn(
                f"{name} learns from the queries, and {len(examples):,} are too few for "
                f"{len(self.support.classes):,} classes. Give all photos in one call, or use the default head.",
                stacklevel=2,
            )
        try:
            return self.scorer.log_probs(self.queries(examples, torch.arange(len(examples))))
        except torch.OutOfMemoryError as error:
            raise GpuMemoryError(
                f"The GPU is out of memory, and {name} must take all {len(examples):,} queries at once. "
                "Give fewer, or use the default head or --device cpu."
            ) from error

    def _runner(self, most: int) -> BatchRunner:
        bytes_each = BYTES_PER_VALUE * max(self._values_per_query, self.support.width)
        return BatchRunner(self.device, most, bytes_each, item="query", fix="give fewer examples")

    @property
    def _values_per_query(self) -> int:
        return values_per_query(self.method, len(self.support), self.support.width, len(self.support.classes))

    def head_tensors(self) -> dict[str, Tensor]:
        """What a file keeps, and gives back as `head_state`."""
        return self.scorer.head_state()

    def nearest(self, examples: Embeddings, indices: Tensor) -> tuple[Tensor, Tensor]:
        """For each, the cosine to the support example that is most like it, and that one's index."""
        cosines, others = self.neighbours(examples, indices, 1, "support")
        return cosines.flatten(), others.flatten()

    def neighbours(self, examples: Embeddings, indices: Tensor, k: int, role: Role) -> tuple[Tensor, Tensor]:
        """Return the cosines and the indices of the k nearest support examples to each, `[1, N, k]` on the CPU."""
        support = self.scorer.support

        def search(some: Tensor) -> tuple[Tensor, Tensor]:
            return support.nearest(self.queries(examples, some, role), k)

        parts = [found for _, found in self._runner(MAX_QUERIES).map(search, [indices])]
        cosines, others = (torch.cat(part, 1) for part in zip(*parts, strict=True))
        return cosines, others

    @cached_property
    def folds(self) -> Folds:
        return choose_folds(self.support, self.scorer.support, self.method, self.seed)

    @cached_property
    def held_out(self) -> HeldOut:
        return hold_out(self.scorer, self.folds.indices, partial(self.queries, self.support))

    @cached_property
    def evidence(self) -> HeldOut:
        """What the calibration rests on."""
        if self.real is None:
            return self.held_out
        targets = self.real.labels_among(self.support.classes)
        indices = calibration_sample((targets >= 0).nonzero()[:, 0], len(self.support.classes), self.seed)
        if not len(indices):  # their classes have been removed
            return hold_out(self.scorer, [indices], partial(self.queries, self.real))
        query, scorer = self.queries(self.real, indices), self.scorer
        return HeldOut(indices, targets[indices].to(self.device), scorer.log_probs(query), scorer.similarity(query))

    @cached_property
    def calibration(self) -> Calibration:
        prior = Prior(1.0, self.prior.spread) if self.names else self.prior
        calibration = self.kept or Calibration.of(self.evidence, prior, "support" if self.real is None else "real")
        has_own_prior = (self.support.encoder or {}).get("backbone") == DEFAULT_ENCODER and not self.is_tuned
        has_own_prior &= self.prior.spread == NARROW
        has_own_prior |= self.method.zero_shot or self.is_inspector or not self.has_examples
        if calibration.source == "prior" and not has_own_prior:
            warnings.warn(
                "The probabilities are a guess: with one example a class, none can be held out to fit their scale. "
                "Add examples, or give --calibrate.",
                stacklevel=2,
            )
        return calibration

    @cached_property
    def threshold(self) -> float:
        return self.calibration.threshold(self.unknown) if self.unknown else -math.inf

    def suited_to(self, examples: Embeddings) -> Self:
        """Embeddings that lack the other layers' features are answered from the last layer's alone."""
        if examples.has_layers or not self.support.has_layers:
            return self
        warnings.warn(
            f"The embeddings of {examples.parts[0].source} are the last layer's alone, so the other layers are not "
            "used. Images, or a file from 'fslfast embed', usually get better answers.",
            stacklevel=2,
        )
        return self._without_layers

    @cached_property
    def _without_layers(self) -> Self:
        return replace(self.with_support(self.support.without_layers()), real=self.real and self.real.without_layers())

    def with_unknown(self, share: float | None) -> Self:
        changed, dropped = replace(self, unknown=share), ("unknown", "threshold", "_without_layers")
        vars(changed).update({key: x for key, x in vars(self).items() if key not in dropped})
        return changed

    def with_support(self, support: Embeddings, names: Embeddings | None = None) -> Self:
        """To be calibrated again, unless only the support set could do that and the encoder has seen it."""
        kept = self.kept if self.is_tuned and self.real is None else None
        return replace(self, support=support, kept=kept, head_state={}, unit_means=None, names=names or self.names)

    def with_further(self, further: Embeddings, names: Embeddings | None = None) -> Self:
        """An example that is given again takes the old one's place and id, since its label may have been corrected."""
        if not self.has_examples:
            return self.with_support(further, names)
        return self.with_support(self.support.extended(further, self.replaced_by(further)), names)

    def replaced_by(self, further: Embeddings) -> Tensor:
        """For each, the index of the example that is the same photo, or −1."""
        old = torch.full((len(further),), -1)
        if len(further) <= MAX_CHECKED:
            indices = torch.arange(len(further))
            nearest = self.nearest(further, indices)[1]
            old = nearest.where(are_same(further, indices, self.support, nearest), -1)
        if again := len(old[old >= 0].unique()):
            logger.info("%s examples were there already, and take their new labels", f"{again:,}")
        return old

    def calibrated_on(self, real: Embeddings) -> Self:
        unknown = self.unknown_classes(real)
        if len(unknown) == len(real.classes):
            raise InputError(f"No class to calibrate on is one of the support set's: {listed(unknown)}.")
        if unknown:
            message = f"The calibration leaves out classes that the support set lacks: {listed(unknown)}."
            warnings.warn(message, stacklevel=2)
        self.warn_if_seen(real, "calibration")
        return replace(self, real=real, kept=None)

    def unknown_classes(self, examples: Embeddings) -> list[str]:
        return sorted(set(map(str, examples.classes)) - set(map(str, self.support.classes)))

    def warn_if_seen(self, examples: Embeddings, purpose: str) -> None:
        sample = torch.arange(0, len(examples), -(-len(examples) // MAX_CHECKED))
        if count := int(are_same(examples, sample, self.support, self.nearest(examples, sample)[1]).sum()):
            message = f"{count:,} of the {purpose} examples are in the support set too, which flatters it."
            warnings.warn(message, stacklevel=2)

    def summary(self) -> dict[str, Any]:
        return {
            "classes": list(map(str, self.support.classes)),
            "encoder": (self.support.encoder or {}).get("name"),
            "method": method_name(self.method),
            "class_names": self.names is not None,
            "transductive": self.method.transductive,
            "scale": float(self.calibration.scale),
            "calibrated_on": self.calibration.source,
            "unknown": self.share,
            "threshold": self.threshold if math.isfinite(self.threshold) else None,
        }
