"""Runs queries through a fitted classifier, in batches that fit in memory."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from fsl_fast._utils.batches import BYTES_PER_VALUE, BatchRunner, GpuMemoryError
from fsl_fast._utils.errors import InputError, check_count
from fsl_fast._utils.transfers import map_tensors
from fsl_fast.classifier.answers import Answers, best_first, heat_maps_of, with_regions
from fsl_fast.classifier.fitted import MAX_QUERIES, Fitted
from fsl_fast.methods import method_name
from fsl_fast.methods.base import Method
from fsl_fast.methods.scores import Scores
from fsl_fast.store.feature_set import FeatureSet, numbered
from fsl_fast.store.features import Features, Role

MIN_QUERIES_A_CLASS = 2  # for a transductive head

Result = TypeVar("Result")


class Queries(Protocol):
    """Features to be scored. They may be stored, or be encoded as their batches are taken."""

    def batches(self, max_rows: int | None) -> Iterator[Features]: ...

    def collected(self) -> FeatureSet:
        """Return the queries' paths, labels and pooled features, once their batches have been taken."""


def answer(
    fitted: Fitted, queries: Queries, *, top: int = 1, min_confidence: float | None = None, parent: bool = False
) -> Answers:
    """Answer the queries. With `parent`, the classes of one folder count as one, with their summed probability."""
    check_count("top", top)
    if not 0 <= (min_confidence or 0) <= 1:
        raise InputError(f"min_confidence must be a fraction from 0 to 1, such as 0.9, not {min_confidence}.")
    classes, parents = fitted.task.scored_classes(fitted.support), None
    if parent:
        fitted.task.check_use("parent")
        parents, classes = numbered([str(label).rpartition("/")[0] or str(label) for label in classes])
    calibration = fitted.calibration

    def calibrated(scores: Scores) -> Scores:
        return scores._replace(log_probs=calibration.probabilities(scores.log_probs))

    best, similarity, maps, found = [], [], [], []
    scored = _map_scores(fitted, calibrated, queries, with_similarity=True)
    for batch, scores, of_batch in with_regions(scored, fitted.finder):
        found += of_batch
        probabilities = scores.log_probs
        if parents is not None:
            summed = probabilities.new_zeros(len(probabilities), len(classes))
            probabilities = summed.index_add_(1, parents, probabilities).clamp_(max=1)
        best.append(best_first(probabilities, fitted.task.classes_to_keep(top, len(classes))))
        assert scores.similarity is not None
        similarity.append(scores.similarity)
        maps += heat_maps_of(scores, batch.photo_sizes)
    return Answers(
        queries=queries.collected().without_patches(),
        classes=classes,
        indices=torch.cat([indices for _, indices in best]),
        probabilities=torch.cat([values for values, _ in best]),
        similarity=torch.cat(similarity),
        calibration=calibration,
        threshold=fitted.threshold,
        min_confidence=min_confidence or 0,
        maps=maps,
        found=found,
        finder=fitted.finder if found else None,
        pixel_size=fitted.pixel_size,
    )


def decisions(fitted: Fitted, queries: Queries) -> Tensor:
    """Return what the task decides for each query, such as its class, without all that `answer` adds."""
    rule = fitted.task.decision_rule(fitted)
    batches = _map_scores(fitted, rule, queries, with_similarity=math.isfinite(fitted.threshold))
    return torch.cat([decided for _, decided in batches])


def probabilities(fitted: Fitted, queries: Queries) -> Tensor:
    """Return `[queries, classes]` on the CPU."""
    calibration = fitted.calibration
    batches = _map_scores(fitted, lambda scores: calibration.probabilities(scores.log_probs), queries)
    return torch.cat([probabilities for _, probabilities in batches])


def similarity(fitted: Fitted, queries: Queries) -> Tensor:
    """Return the score behind "unknown" for each query, on the CPU."""
    if fitted.defects is not None:
        batches = _map_scores(fitted, lambda scores: scores.similarity, queries, with_similarity=True)
        return torch.cat([similarity for _, similarity in batches if similarity is not None])
    return torch.cat([similarity for _, similarity in _map_batches(fitted, fitted.scorer.similarity, queries)])


def neighbours(fitted: Fitted, examples: FeatureSet, indices: Tensor, k: int, role: Role) -> tuple[Tensor, Tensor]:
    """Return the cosines and the indices of the k nearest support examples to each, `[1, N, k]` on the CPU."""
    support, pooled = fitted.scorer.support, examples.without_patches()

    def search(rows: Tensor) -> tuple[Tensor, Tensor]:
        features = Method.select_features(fitted.method, pooled.take(rows), role)  # patches play no part here
        return support.nearest(features.to(fitted.device), k)

    results = [result for _, result in _runner(fitted, MAX_QUERIES).map(search, [indices])]
    return torch.cat([cosines for cosines, _ in results], 1), torch.cat([rows for _, rows in results], 1)


def _map_scores(
    fitted: Fitted, function: Callable[[Scores], Result], queries: Queries, *, with_similarity: bool = False
) -> Iterator[tuple[Features, Result]]:
    """Apply a function to each batch's scores on the device, and yield the batch with the result on the CPU."""
    inspector = fitted.inspector

    def of_batch(query: Features) -> Result:
        scores = fitted.scorer.scores(query, with_similarity=with_similarity)
        return function(inspector.judged(query, scores) if inspector else scores)

    if fitted.method.transductive:
        return _all_at_once(fitted, of_batch, queries.collected())
    _ = fitted.scorer.head  # it is fitted first, since smaller batches would not make that fit in memory
    return _map_batches(fitted, of_batch, queries)


def _map_batches(
    fitted: Fitted, function: Callable[[Features], Result], queries: Queries
) -> Iterator[tuple[Features, Result]]:
    most = fitted.scorer.max_queries or MAX_QUERIES
    return _runner(fitted, most).map(lambda batch: function(fitted.prepare(batch, "query")), queries.batches(most))


def _all_at_once(
    fitted: Fitted, function: Callable[[Features], Result], queries: FeatureSet
) -> Iterator[tuple[Features, Result]]:
    """Score all queries in one call. A transductive head would answer differently for smaller batches."""
    name, num_classes = method_name(fitted.method), len(fitted.support.classes)
    if len(queries) < MIN_QUERIES_A_CLASS * num_classes:
        warnings.warn(
            f"{name} learns from the queries, and {len(queries):,} are too few for {num_classes:,} classes. "
            "Give all photos in one call, or use the default method.",
            stacklevel=2,
        )
    features = queries.take()
    try:
        result = function(fitted.prepare(features, "query"))
    except torch.OutOfMemoryError as error:
        raise GpuMemoryError(
            f"The GPU is out of memory, and {name} must take all {len(queries):,} queries at once. "
            "Give fewer, or use the default method or --device cpu."
        ) from error
    yield features, map_tensors(Tensor.cpu, result)


def _runner(fitted: Fitted, most: int) -> BatchRunner:
    bytes_each = BYTES_PER_VALUE * max(fitted.values_per_query, fitted.support.row_width)
    return BatchRunner(fitted.device, most, bytes_each, item="query", fix="give fewer examples")
