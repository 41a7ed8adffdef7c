"""The report of a classifier's answers, and the pictures of its heat maps."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from PIL import Image
from torch import Tensor

from fsl_fast.classifier.advice import advise, describe_advice
from fsl_fast.classifier.answering import neighbours
from fsl_fast.classifier.answers import Answers
from fsl_fast.classifier.findings import are_photos, findings_of, noun_for
from fsl_fast.classifier.fitted import Fitted
from fsl_fast.classifier.selection import records_of
from fsl_fast.classifier.tasks.base import TRANSDUCTIVE, UNREADABLE, Measurement
from fsl_fast.evaluation.metrics import Confusion, Reliability
from fsl_fast.evaluation.report.findings import Finding, choose_shown, wrong_answers
from fsl_fast.evaluation.report.heat_maps import close_up, overlay
from fsl_fast.evaluation.report.outlines import outlined
from fsl_fast.evaluation.report.page import NEIGHBOURS, Measured, Page, Query, neighbours_of
from fsl_fast.evaluation.report.pictures import Shown
from fsl_fast.io.label_sets import in_words
from fsl_fast.io.large_images import taking_turns
from fsl_fast.io.marks.writing import colour_of
from fsl_fast.methods import method_name
from fsl_fast.store.feature_set import FeatureSet

# The most cards on a page. With more, their pictures would be too small to tell anything.
MAX_SHOWN = 5000
MAX_SHOWN_WITH_MAPS = 1000
MAX_SHOWN_WITHOUT_PHOTOS = 20_000
MAX_NAMED = 3  # files that were skipped
OVERSAMPLING = 2  # of a large photo that is reduced before it is drawn
DETAIL = 4  # a close-up is cut from a photo of this many times its size
MAX_CLOSE_UP = 384  # its side on a page, in pixels
RIGHT_ANSWERS = "“Unknown” is the right answer for what is of none of the classes, and only for that."
BEST_CLASS = "The accuracy and the charts go by the best class, even of an unknown answer, and omit other classes."


def prediction_page(fitted: Fitted, answers: Answers, rows: Tensor) -> Page:
    """Return the page of these rows of the answers. They have no labels, so its charts are of the examples."""
    held_out, examples = fitted.on_calibration_set, "the calibration examples"
    if held_out is None and not fitted.is_tuned:
        held_out, examples = fitted.held_out, "held-out support examples"
    measured = None
    if held_out is not None and len(held_out.indices) and len(fitted.support.classes) > 1:
        probabilities, best = fitted.calibration.probabilities(held_out.log_probs[0]).max(1)
        confusion = Confusion.of(fitted.support.classes, held_out.targets, best)
        measured = Measured(confusion, Reliability.of(probabilities, best == held_out.targets), examples)
    rows = _least_sure_first(fitted, answers, rows)
    findings = findings_of(fitted.task, answers, rows)
    return Page(
        title="Predictions",
        summary=[*fitted.task.describe(fitted.summary()), *_skipped(answers)],
        findings=findings,
        queries=_cards(fitted, answers, rows, findings, is_wrong=None),
        diagnostics=_diagnostics(fitted),
        measured=measured,
        noun=noun_for(answers),
        has_one_class=len(fitted.support.classes) == 1,
        outlines=_outline_colours(answers),
    )


def evaluation_page(fitted: Fitted, answers: Answers, result: Measurement) -> Page:
    """Return the page of a labelled test set."""
    rows = _least_sure_first(fitted, answers, torch.arange(len(answers.queries)))
    findings = findings_of(fitted.task, answers, rows)
    is_wrong = result.is_wrong
    if is_wrong is None:
        best = answers.indices[:, 0].masked_fill(answers.is_unknown, -1)
        is_wrong = best != fitted.task.targets(answers.queries, fitted.support)

    summary = fitted.task.describe(fitted.summary())
    figures = [line for line in fitted.task.describe_test(result.metrics | fitted.summary()) if line not in summary]
    if any(finding.kind == "class" for finding in findings):  # with no verdicts, none is right or wrong
        right = len(rows) - int(is_wrong.sum())
        headline = fitted.task.headline(result.metrics, right, len(rows))
        findings = [wrong_answers(is_wrong[rows]), *findings]
        if result.measured and result.measured.confusion.accuracy != right / len(rows):
            headline += f" {RIGHT_ANSWERS}"
            figures.append(BEST_CLASS)
        summary = [headline, *summary]
    return Page(
        title="Evaluation",
        summary=[*summary, *_skipped(answers)],
        findings=findings,
        queries=_cards(fitted, answers, rows, findings, is_wrong),
        diagnostics={
            "The test": [line for line in figures if line != TRANSDUCTIVE] + [*result.by_class],
            **_diagnostics(fitted),
        },
        measured=result.measured,
        noun=noun_for(answers),
        has_one_class=len(fitted.support.classes) == 1,
        outlines=_outline_colours(answers),
    )


def map_pictures(fitted: Fitted, answers: Answers, row: int) -> dict[str, Callable[[int], Image.Image]]:
    """Return the functions that draw a query's heat map, its hottest patch, and the patch that this matched.

    Each takes a picture's side in pixels. The last is left out if the head does not say what matched.
    Where there are regions and no heat map, the map is of their outlines.
    """
    open_photo = _opener(answers.queries, row)
    if answers.finder is not None and not answers.maps:
        legend = answers.finder.legend
        return {"map": lambda side: outlined(open_photo(side), answers.found[row], legend, side)}
    heat = answers.maps[row]
    scale = fitted.task.colour_scale(fitted.calibration, heat)
    cells = min(heat.values.shape)

    def draw_map(side: int) -> Image.Image:
        picture = overlay(open_photo(side), heat.values, scale, side)
        if answers.finder is None or not answers.found[row].regions:
            return picture
        return outlined(picture, answers.found[row], answers.finder.legend, side)

    pictures = {
        "map": draw_map,
        "spot": lambda side: close_up(open_photo(DETAIL * side), heat.spot, cells, side),
    }
    if heat.example is not None:
        open_example = _opener(fitted.support, heat.example)
        pictures["match"] = lambda side: close_up(open_example(DETAIL * side), heat.example_spot, cells, side)
    return pictures


def map_views(fitted: Fitted, answers: Answers, row: int) -> list[tuple[Shown, str]]:
    """Return the pictures of a query's heat map as a page shows them, with their captions. The map is the first."""
    pictures = map_pictures(fitted, answers, row)
    path = answers.queries.path(row)
    whole = Shown(path, None, lambda side: pictures["map"](2 * side))  # a long photo may be that long
    if not answers.maps:
        return [(whole, "outlines")]
    example = answers.maps[row].example

    def shown_close_up(path: str, name: str) -> Shown:
        return Shown(path, None, lambda side: pictures[name](min(side, MAX_CLOSE_UP)))

    views = [(whole, "heat map"), (shown_close_up(path, "spot"), "hottest patch")]
    if example is not None:
        caption = f"its match: {in_words(fitted.support.label(example))}"
        views.append((shown_close_up(fitted.support.path(example), "match"), caption))
    return views


def shown_query(answers: Answers, row: int, label: str | None = None) -> Shown:
    """Return a query's photo as a page shows it."""
    return Shown(answers.queries.path(row), label, _opener(answers.queries, row))


def _outline_colours(answers: Answers) -> dict[str, tuple[int, int, int]]:
    if answers.finder is None or answers.maps:
        return {}
    return {name: colour_of(number, answers.finder.legend) for number, name in answers.finder.names.items()}


def _skipped(answers: Answers) -> list[str]:
    """Return a sentence on the files that have no answer and no card, if there are any."""
    faults = [fault for part in answers.queries.parts for fault in part.skipped]
    if not faults:
        return []
    return [f"Files that could not be read, and are not counted here: {len(faults):,}. {' '.join(faults[:MAX_NAMED])}"]


def _diagnostics(fitted: Fitted) -> dict[str, list[str]]:
    """Return the sentences on the classifier and on its examples, by their headings."""
    support = fitted.support
    encoder = support.encoder.name if support.encoder else "stored embeddings"
    given = fitted.task.describe_support(support) if fitted.has_examples else f"{len(support.classes):,} class names"
    setting = [f"The {method_name(fitted.method)} method on {encoder}, with {given}."]
    if fitted.method.transductive:
        setting.append(TRANSDUCTIVE)
    advice = describe_advice(fitted.task, advise(fitted)) if fitted.has_examples else []
    return {"The classifier": setting, "The examples": advice}


def _least_sure_first(fitted: Fitted, answers: Answers, rows: Tensor) -> Tensor:
    """Return the rows in the page's order: those with no answer, the unknown ones, and then the others."""
    sureness = fitted.task.sureness(answers) - answers.is_unknown.float()
    if len(fitted.support.classes) == 1:
        sureness = answers.similarity
    sureness = sureness.index_fill(0, torch.tensor(list(answers.queries.losses), dtype=torch.int64), -torch.inf)
    return rows[sureness[rows].argsort(stable=True)]


def _cards(
    fitted: Fitted, answers: Answers, rows: Tensor, findings: Sequence[Finding], is_wrong: Tensor | None
) -> dict[int, Query]:
    """Return the cards of as many of these rows as fit, by their positions. `is_wrong` is given for a test set."""
    support, queries, losses = fitted.support, answers.queries, answers.queries.losses
    positions = choose_shown(findings, len(rows), _max_shown(answers))
    rows = rows[positions]
    explained = zip(records_of(fitted.task, answers, rows), _neighbours(fitted, answers, rows), strict=True)
    cards = {}
    for position, ((row, record), nearest) in zip(positions.tolist(), explained, strict=True):
        if row in losses:
            cards[position] = Query(shown_query(answers, row), "", 0.0, UNREADABLE, [], reason=losses[row])
            continue
        card = Query(
            image=shown_query(answers, row, None if is_wrong is None else in_words(queries.label(row))),
            answer="",
            probability=float(answers.probabilities[row, 0]),
            status="",
            neighbours=nearest,
            views=map_views(fitted, answers, row) if answers.has_pictures else [],
            is_wrong=None if is_wrong is None else bool(is_wrong[row]),
        )
        cards[position] = fitted.task.card(card, record, support.classes)
    return cards


def _max_shown(answers: Answers) -> int:
    if answers.has_pictures:
        return MAX_SHOWN_WITH_MAPS
    return MAX_SHOWN if are_photos(answers) else MAX_SHOWN_WITHOUT_PHOTOS


def _neighbours(fitted: Fitted, answers: Answers, rows: Tensor) -> list[list[tuple[Shown, float]]]:
    """Return each row's nearest examples. There are none beside a heat map, or if the classes have only names."""
    if answers.has_pictures or not fitted.has_examples or not len(rows):
        return [[] for _ in range(len(rows))]
    support = fitted.support

    @cache
    def example(row: int) -> Shown:
        return Shown(support.path(row), in_words(support.label(row)), _opener(support, row))

    return neighbours_of(*neighbours(fitted, answers.queries, rows, NEIGHBOURS, "query"), example)


def _opener(examples: FeatureSet, row: int) -> Callable[[int], Image.Image]:
    """Return the function that opens an example's photo, given the least size that will do."""

    def opened(min_size: int) -> Image.Image:
        file = examples.file(row)
        with taking_turns(file.content()):  # threads draw the pictures, and each would hold a whole slide
            photo = file.open(min_size, examples.value_mapping)
            factor = min(photo.size) // (OVERSAMPLING * min_size)
            return photo.reduce(factor) if factor > 1 else photo

    return opened
