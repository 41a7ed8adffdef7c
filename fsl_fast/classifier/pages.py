"""A classifier's answers as a report."""

from collections.abc import Sequence

from fsl_fast.classifier.advice import advise
from fsl_fast.classifier.predictions import Predictions
from fsl_fast.confusion import Confusion
from fsl_fast.evaluation.test_set import Assessment
from fsl_fast.inference.fitted import Fitted
from fsl_fast.methods import method_name
from fsl_fast.metrics import Reliability
from fsl_fast.report.page import MAX_QUERIES, NEIGHBOURS, Page, Query, Shown
from fsl_fast.store.embeddings import Embeddings


def prediction_page(fitted: Fitted, predictions: Predictions) -> Page:
    """New photos have no labels, so the matrix and the curve are of the examples that calibrated it."""
    page = _page(fitted, predictions, "Predictions", [], has_truth=False)
    evidence = fitted.evidence
    if len(evidence.rows) and not (fitted.is_tuned and fitted.real is None):
        probabilities, answers = fitted.calibration.probabilities(evidence.log_probs).max(1)
        page.confusion = Confusion.of(fitted.support.classes, evidence.targets, answers)
        page.reliability = Reliability.of(probabilities, answers == evidence.targets)
        page.measured_on = "held-out support examples" if fitted.real is None else "the calibration examples"
    return page


def assessment_page(fitted: Fitted, assessment: Assessment) -> Page:
    page = _page(fitted, assessment.predictions, "Evaluation", assessment.sentences(), has_truth=True)
    page.confusion, page.reliability = assessment.confusion, assessment.reliability
    page.measured_on = "the test examples"
    return page


def _page(fitted: Fitted, predictions: Predictions, title: str, results: Sequence[str], *, has_truth: bool) -> Page:
    support, queries = fitted.support, predictions.queries
    order = (predictions.probabilities[:, 0] - predictions.is_unknown.float()).argsort(stable=True)[:MAX_QUERIES]
    cosines, neighbours = fitted.scorer.nearest(queries.take(order), NEIGHBOURS)
    examples = {row: _shown(support, row) for row in neighbours.unique().tolist()}
    cards = [
        Query(
            _shown(queries, row, with_label=has_truth),
            str(predictions.classes[int(predictions.places[row, 0])]),
            float(predictions.probabilities[row, 0]),
            "unknown" if predictions.is_unknown[row] else "review" if predictions.is_unsure[row] else "",
            [(examples[other], cosine) for other, cosine in zip(others, own, strict=True)],
        )
        for row, others, own in zip(order.tolist(), neighbours.tolist(), cosines.tolist(), strict=True)
    ]
    encoder = (support.encoder or {}).get("name", "stored embeddings")
    setting = f"{len(queries):,} queries; {len(support):,} support examples of {len(support.classes):,} classes; "
    setting += f"the {method_name(fitted.head)} head on {encoder}."
    if len(order) < len(queries):
        setting += f" The {len(order):,} least sure are shown."
    return Page(title, [*results, setting], advise(fitted).sentences(), cards)


def _shown(examples: Embeddings, row: int, *, with_label: bool = True) -> Shown:
    return Shown(examples.path(row), str(examples.label(row)) if with_label else None, examples.picture(row).open)
