"""The report of a classifier's answers, and that of the first episodes of a test."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cache, partial

import torch
from PIL import Image
from torch import Tensor

from fsl_fast.datasets.images import ImageSet, as_float
from fsl_fast.evaluation.advice import advise
from fsl_fast.evaluation.episodes import Evaluator
from fsl_fast.evaluation.metrics import Confusion, Reliability
from fsl_fast.evaluation.report.heat_maps import close_up, overlay
from fsl_fast.evaluation.report.page import Measured, Page, Query, Shown
from fsl_fast.evaluation.report.text import TRANSDUCTIVE, describe_advice, describe_threshold
from fsl_fast.inference.answers import Answers
from fsl_fast.inference.fitted import Fitted
from fsl_fast.inference.patches import PatchFitted
from fsl_fast.io.inspection import ANOMALOUS
from fsl_fast.io.load_options import ValueMapping
from fsl_fast.methods import method_name
from fsl_fast.store.patches import Match, PatchEmbeddings

NEIGHBOURS = 3
MAX_SHOWN, MAX_SHOWN_OF_EPISODES, MAX_MAPS = 20_000, 3000, 1000  # queries


def prediction_page(fitted: Fitted, answers: Answers) -> Page:
    """New photos have no labels, so the matrix and the curve are of the examples that calibrated it."""
    evidence, measured = fitted.evidence, None
    if len(evidence.indices) and len(fitted.support.classes) > 1 and not (fitted.is_tuned and fitted.real is None):
        probabilities, best = fitted.calibration.probabilities(evidence.log_probs)[0].max(1)
        measured = Measured(
            Confusion.of(fitted.support.classes, evidence.targets, best),
            Reliability.of(probabilities, best == evidence.targets),
            "held-out support examples" if fitted.real is None else "the calibration examples",
        )
    return classifier_page(
        fitted, answers, "Predictions", describe_threshold(fitted.summary()), measured, has_truth=False
    )


def classifier_page(
    fitted: Fitted,
    answers: Answers,
    title: str,
    results: Sequence[str],
    measured: Measured | None,
    *,
    has_truth: bool,
    good: Tensor | None = None,
) -> Page:
    """For an inspector, `good` is the truth."""
    support, queries = fitted.support, answers.queries

    @cache
    def shown(row: int, is_query: bool = False) -> Shown:
        examples = queries if is_query else support
        label = str(examples.label(row)) if has_truth or not is_query else None
        return Shown(
            examples.path(row),
            label,
            partial(examples.file(row).open, value_mapping=ValueMapping.of((examples.encoder or {}).get("decoding"))),
        )

    has_one_class, statuses = len(support.classes) == 1, answers.statuses()
    sureness = answers.similarity if has_one_class else answers.probabilities[:, 0] - answers.is_unknown.float()
    order = sureness.argsort(stable=True)[: MAX_MAPS if isinstance(fitted, PatchFitted) else MAX_SHOWN]
    beside = _neighbours(*fitted.neighbours(queries, order, NEIGHBOURS, "query"), shown)
    cards = []
    for row, neighbours in zip(order.tolist(), beside, strict=True):
        label, probability = str(answers.classes[int(answers.indices[row, 0])]), float(answers.probabilities[row, 0])
        card = Query(shown(row, True), label, probability, statuses[row].replace("ok", ""), neighbours)
        if has_one_class:
            card = replace(card, score=f"score {abs(float(answers.similarity[row])):.3f}")
        if isinstance(fitted, PatchFitted) and isinstance(queries, PatchEmbeddings):
            match = queries.matches[row]
            card = replace(card, neighbours=[], views=_views(fitted, match, card.image, shown(match.example)))
        if fitted.is_inspector:
            verdict = {"ok": label, "unknown": ANOMALOUS, "review": "no verdict"}[statuses[row]]
            is_wrong = good is not None and statuses[row] == ("unknown" if good[row] else "ok")
            card = replace(card, answer=verdict, status="turned away" * (verdict == ANOMALOUS), is_wrong=is_wrong)
        cards.append(card)
    classes = "" if has_one_class else f" of {len(support.classes):,} classes"
    setting = f"{len(queries):,} queries; {len(support):,} support examples{classes}; "
    setting += f"the {method_name(fitted.method)} head on {(support.encoder or {}).get('name', 'stored embeddings')}."
    setting += f" {TRANSDUCTIVE}" * fitted.method.transductive
    if len(order) < len(queries):
        setting += f" The first {len(order):,} are shown."
    return Page(title, [*results, setting], describe_advice(asdict(advise(fitted))), cards, measured, has_one_class)


def _views(fitted: PatchFitted, match: Match, photo: Shown, example: Shown) -> list[tuple[Shown, str]]:
    """The heat map, its hottest patch, and the support patch that this matched."""
    own, other, cells = photo.open, example.open, min(match.heat.shape)
    assert own and other
    pictures: dict[str, tuple[Shown, Callable[[int], Image.Image]]] = {
        "heat map": (photo, lambda side: overlay(own(side), match.heat, fitted.colour_scale(match), 4 * side)),
        "hottest patch": (photo, lambda side: close_up(own(4 * side), match.spot, cells, side)),
        f"its match: {example.label}": (
            example,
            lambda side: close_up(other(4 * side), match.example_spot, cells, side),
        ),
    }
    return [(Shown(source.name, None, draw), caption) for caption, (source, draw) in pictures.items()]


def episodes_page(evaluator: Evaluator, count: int, reliability: Reliability, results: Sequence[str]) -> Page:
    episodes, data = evaluator.episodes, evaluator.episodes.sampler.data
    count, starts = (
        min(count, max(MAX_SHOWN_OF_EPISODES // (episodes.sampler.way * episodes.sampler.query), 1)),
        data.starts,
    )

    @cache
    def shown(row: int) -> Shown:
        index, is_image = bisect_right(starts, row) - 1, len(data.shape) == 3 and data.shape[0] in (1, 3)
        name = data.names[index]
        return Shown(
            f"{name}, image {row - starts[index]}", name, (lambda _: _picture(data, row)) if is_image else None
        )

    def answered(numbers: Tensor) -> dict[str, Tensor]:
        batch = episodes.batch(numbers)
        scorer, query = episodes.scorer(batch), episodes.queries(batch.query)
        labels, probabilities = evaluator.answers(scorer, batch, query)
        found = {"rows": batch.query, "answers": batch.classes.gather(1, labels), "probabilities": probabilities}
        found["targets"] = batch.classes.gather(1, batch.targets.expand_as(labels))
        if data.metadata is None:
            found["cosines"], places = scorer.support.nearest(query, NEIGHBOURS)
            found["neighbours"] = batch.support.gather(1, places.flatten(1).clamp(min=0)).view_as(places)
        return found

    cards, targets, answers = [], [], []
    for found in episodes.map(answered, lambda found: found, count):
        targets.append(found["targets"].flatten())
        answers.append(found["answers"].flatten())
        beside: list[list[tuple[Shown, float]]] = [[]] * len(answers[-1])
        if data.metadata is None:
            beside = _neighbours(found["cosines"], found["neighbours"], shown)
        columns = (found[key].flatten().tolist() for key in ("rows", "answers", "probabilities"))
        for row, best, probability, neighbours in zip(*columns, beside, strict=True):
            cards.append(Query(shown(row), data.names[best], probability, "", neighbours))
    cards.sort(key=lambda card: card.probability)
    confusion = Confusion.of(data.names, torch.cat(targets), torch.cat(answers))
    note = f"The queries and the matrix are those of the first {count:,} episodes. The curve is of all."
    return Page("Evaluation", [*results, note], [], cards, Measured(confusion, reliability, "the episodes' queries"))


def _neighbours(cosines: Tensor, rows: Tensor, shown: Callable[[int], Shown]) -> list[list[tuple[Shown, float]]]:
    """Return each query's nearest examples with their cosines, from `[E, Q, k]` cosines and rows."""
    pairs = zip(rows.flatten(0, 1).tolist(), cosines.flatten(0, 1).tolist(), strict=True)
    return [[(shown(row), cosine) for row, cosine in zip(*pair, strict=True) if cosine > -math.inf] for pair in pairs]


def _picture(data: ImageSet, row: int) -> Image.Image:
    pixels = as_float(data.images.index_select(0, torch.tensor([row], device=data.images.device)))[0].cpu()
    if not 0 <= pixels.min() <= pixels.max() <= 1:  # a Dataset's own normalisation
        pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min() + 1e-12)
    return Image.fromarray((255 * pixels).round().byte().expand(3, -1, -1).permute(1, 2, 0).numpy())
