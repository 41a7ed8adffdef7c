"""The report of a classifier's answers, and the pictures of its heat maps."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache, partial

import torch
from PIL import Image
from torch import Tensor

from fsl_fast.classifier.advice import advise, describe_advice
from fsl_fast.classifier.answers import Answers
from fsl_fast.classifier.fitted import Fitted
from fsl_fast.classifier.tasks.base import TRANSDUCTIVE, UNREADABLE, Measurement
from fsl_fast.evaluation.metrics import Confusion, Reliability
from fsl_fast.evaluation.report.heat_maps import close_up, overlay
from fsl_fast.evaluation.report.page import NEIGHBOURS, Measured, Page, Query, Shown, neighbours_of
from fsl_fast.methods import method_name
from fsl_fast.store.feature_set import FeatureSet

MAX_SHOWN = 20_000  # queries
MAX_SHOWN_WITH_MAPS = 1000
DETAIL = 4  # a close-up is cut from a photo of this many times its size


def prediction_page(fitted: Fitted, answers: Answers) -> Page:
    """Return the page of new photos. They have no labels, so its charts are of the examples that calibrated it."""
    held_out, examples = fitted.on_calibration_set, "the calibration examples"
    if held_out is None and not fitted.is_tuned:
        held_out, examples = fitted.held_out, "held-out support examples"
    measured = None
    if held_out is not None and len(held_out.indices) and len(fitted.support.classes) > 1:
        probabilities, best = fitted.calibration.probabilities(held_out.log_probs[0]).max(1)
        confusion = Confusion.of(fitted.support.classes, held_out.targets, best)
        measured = Measured(confusion, Reliability.of(probabilities, best == held_out.targets), examples)
    cards = _cards(fitted, answers, has_truth=False)
    return _page(fitted, answers, "Predictions", fitted.task.describe(fitted.summary()), cards, measured)


def evaluation_page(fitted: Fitted, answers: Answers, result: Measurement) -> Page:
    """Return the page of a labelled test set."""
    sentences = fitted.task.describe_test(result.metrics | fitted.summary())
    cards = _cards(fitted, answers, has_truth=True, is_wrong=result.is_wrong)
    return _page(fitted, answers, "Evaluation", sentences, cards, result.measured)


def map_pictures(fitted: Fitted, answers: Answers, row: int) -> dict[str, Callable[[int], Image.Image]]:
    """Return the functions that draw a query's heat map, its hottest patch, and the patch that this matched.

    Each takes a picture's side in pixels. The last is left out if the head does not say what matched.
    """
    heat = answers.maps[row]
    open_photo = _opener(answers.queries, row)
    scale = fitted.task.colour_scale(fitted.calibration, heat)
    cells = min(heat.values.shape)
    pictures = {
        "map": lambda side: overlay(open_photo(side), heat.values, scale, side),
        "spot": lambda side: close_up(open_photo(DETAIL * side), heat.spot, cells, side),
    }
    if heat.example is not None:
        open_example = _opener(fitted.support, heat.example)
        pictures["match"] = lambda side: close_up(open_example(DETAIL * side), heat.example_spot, cells, side)
    return pictures


def _page(
    fitted: Fitted, answers: Answers, title: str, results: Sequence[str], cards: list[Query], measured: Measured | None
) -> Page:
    support = fitted.support
    has_one_class = len(support.classes) == 1
    classes = "" if has_one_class else f" of {len(support.classes):,} classes"
    encoder = support.encoder.name if support.encoder else "stored embeddings"
    setting = (
        f"{len(answers.queries):,} queries; {len(support):,} support examples{classes}; "
        f"the {method_name(fitted.method)} method on {encoder}."
    )
    if fitted.method.transductive:
        setting += f" {TRANSDUCTIVE}"
    if len(cards) < len(answers.queries):
        setting += f" The first {len(cards):,} are shown."
    return Page(title, [*results, setting], describe_advice(asdict(advise(fitted))), cards, measured, has_one_class)


def _cards(fitted: Fitted, answers: Answers, *, has_truth: bool, is_wrong: Tensor | None = None) -> list[Query]:
    """Return a card for each query, the least sure first."""
    support, queries = fitted.support, answers.queries

    @cache
    def example(row: int) -> Shown:
        return Shown(support.path(row), str(support.label(row)), _opener(support, row))

    if len(support.classes) == 1:
        sureness = answers.similarity
    else:
        sureness = answers.probabilities[:, 0] - answers.is_unknown.float()
    losses = queries.losses
    sureness = sureness.index_fill(0, torch.tensor(list(losses), dtype=torch.int64), -torch.inf)
    order = sureness.argsort(stable=True)[: MAX_SHOWN_WITH_MAPS if answers.maps else MAX_SHOWN]
    cosines, nearest = fitted.neighbours(queries, order, NEIGHBOURS, "query")
    rows = set(order.tolist())
    records = {row: record for row, record in enumerate(fitted.task.records(answers)) if row in rows}
    cards = []
    for row, neighbours in zip(order.tolist(), neighbours_of(cosines, nearest, example), strict=True):
        if row in losses:
            image = Shown(queries.path(row), None, _opener(queries, row))
            cards.append(Query(image, losses[row], 0.0, UNREADABLE, [], score="no answer:"))
            continue
        views = _views(fitted, answers, row) if answers.maps else []
        card = Query(
            image=Shown(queries.path(row), str(queries.label(row)) if has_truth else None, _opener(queries, row)),
            answer="",
            probability=float(answers.probabilities[row, 0]),
            status="",
            neighbours=[] if views else neighbours,
            views=views,
            is_wrong=None if is_wrong is None else bool(is_wrong[row]),
        )
        cards.append(fitted.task.card(card, records[row], support.classes))
    return cards


def _views(fitted: Fitted, answers: Answers, row: int) -> list[tuple[Shown, str]]:
    """Return the pictures of a query's heat map, with their captions."""
    pictures = map_pictures(fitted, answers, row)
    path, example = answers.queries.path(row), answers.maps[row].example
    views = [
        (Shown(path, None, lambda side: pictures["map"](DETAIL * side)), "heat map"),
        (Shown(path, None, pictures["spot"]), "hottest patch"),
    ]
    if example is not None:
        caption = f"its match: {fitted.support.label(example)}"
        views.append((Shown(fitted.support.path(example), None, pictures["match"]), caption))
    return views


def _opener(examples: FeatureSet, row: int) -> Callable[[int], Image.Image]:
    """Return the function that opens an example's photo, given the least size that will do."""
    return partial(examples.file(row).open, value_mapping=examples.value_mapping)
