"""The task of giving each pixel a class, which tells where things are, how large and how many."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.classifier.answers import Answers
from fsl_fast.classifier.examples import Examples
from fsl_fast.classifier.overlap import describe_overlap, in_groups
from fsl_fast.classifier.region_tables import area_phrase, total_columns
from fsl_fast.classifier.tasks.base import NOT_AN_INSPECTOR, Fit, Measurement, Table, Task, Use
from fsl_fast.classifier.tasks.marked_photos import read_marked
from fsl_fast.evaluation.regions import mean_iou, region_metrics, tallies_of
from fsl_fast.evaluation.report.findings import Finding, class_findings
from fsl_fast.evaluation.report.page import Query
from fsl_fast.evaluation.report.text import counted
from fsl_fast.inference.regions import RegionFinder
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.methods.base import Method
from fsl_fast.methods.parts.mask_fitting import iou_of
from fsl_fast.methods.scores import HeldOut
from fsl_fast.store.feature_set import FeatureSet, Label
from fsl_fast.store.marks import marked_numbers, whole_legend

MARKED = "marked"  # the label of every example, as a whole photo
FOUND, NOTHING = "found", "nothing"  # the labels of a query
MIN_RIGHT = 0.5  # a test photo's mean IoU, below which the report calls its answer wrong
MAX_SAID = 12  # classes in a sentence
MAX_COLUMNS = 4  # classes that have columns of their own in a terminal
NO_LABELS = "A segmenter gives masks, and no labels. Load it with FewShotSegmenter.load, or use classify."


class Segmentation(Task):
    name: ClassVar[str] = "segmentation"
    default_method: ClassVar[str | None] = "segment"
    needs_fine_patches: ClassVar[bool] = True
    table_suffixes: ClassVar[Mapping[str, str]] = {"regions": "", "photos": "_totals"}
    keeps_calibration: ClassVar[bool] = False  # its head holds all that it learns, and so must be fitted again
    pictures: ClassVar[str] = "masks"
    refusals: ClassVar[Mapping[Use, str]] = {
        **NOT_AN_INSPECTOR,
        "unknown": "A segmenter gives what is like no example to the background. Leave out --unknown.",
        "labels": NO_LABELS,
        "probabilities": "A segmenter gives no probabilities for a whole photo. Each region has a confidence.",
        "removing classes": "A segmenter removes photos, given as examples. To drop a class, fit on masks without it.",
    }

    def read_examples(self, given: Any, labels: Any, options: LoadOptions, classes: Sequence[Label] = ()) -> Examples:
        return read_marked(given, labels, options).all_labelled(MARKED)

    def read_calibration(self, given: Any, labels: Any, options: LoadOptions, classes: Sequence[Label]) -> Examples:
        raise InputError("A segmenter is not calibrated. Add the marked photos to its examples.")

    def check_method(self, method: type[Method]) -> None:
        if not method.takes_pixels:
            raise InputError("Masks are learnt by the segment method. Leave out --method.")

    def check_support(self, support: FeatureSet) -> None:
        names = self.classes(support)
        if len(names) < 2:
            raise InputError(
                f"A segmenter needs marks of two classes, and these show {listed([*map(str, names)]) or 'none'}. Mark "
                "both the things and some background. If the marks are a few pixels in a large photo, draw them wider."
            )

    def classes(self, support: FeatureSet) -> Sequence[Label]:
        legend = whole_legend(support.marks)
        return [legend.names[number] for number in marked_numbers(support.marks)]

    def held_out_figures(self, held_out: HeldOut, support: FeatureSet) -> dict[str, Any]:
        if held_out.confusions is None:
            return {"iou": {}}
        confusions = held_out.confusions
        values = iou_of(confusions.sum(0)).tolist()
        # A class that only one photo has cannot be found when that photo is held out.
        counts = torch.stack([marks.counts for marks in support.marks])
        photos = counts[:, marked_numbers(support.marks)].count_nonzero(0)
        is_judged = ((photos > 1) & (confusions.sum((0, 2)) > 0)).tolist()
        triples = zip(self.classes(support), values, is_judged, strict=True)
        return {"iou": {name: value if judged else None for name, value, judged in triples}}

    def describe_held_out(self, advice: Mapping[str, Any]) -> list[str]:
        judged = [f"{name} {iou:.1%}" for name, iou in advice["iou"].items() if iou is not None]
        if not judged:
            return ["No held-out IoU: that takes two different photos with marks of a class."]
        sentence = (
            f"Held-out IoU, on {advice['held_out']:,} of the {advice['examples']:,} marked photos"
            f"{in_groups(advice['groups'])}: {listed(judged, MAX_SAID)}. New photos usually score lower."
        )
        others = [name for name, iou in advice["iou"].items() if iou is None]
        if others:
            sentence += f" Too few photos show {listed(others, MAX_SAID)} for a figure."
        return [sentence]

    def region_finder(self, fit: Fit) -> RegionFinder:
        return RegionFinder.of(fit.support.marks)

    def labels(self, best: Tensor, classes: Sequence[Label], threshold: float, *, may_reject: bool) -> np.ndarray:
        raise InputError(NO_LABELS)

    def records(self, answers: Answers) -> Iterator[dict[str, Any]]:
        for row, similarity in enumerate(answers.similarity.tolist()):
            regions = answers.regions_record(row)
            sureness = min((region["confidence"] for region in regions["regions"]), default=1)
            yield {
                "path": answers.queries.path(row),
                "label": FOUND if regions["regions"] else NOTHING,
                "probability": None,
                "status": "review" if sureness < answers.min_confidence else "ok",
                "top": [],
                "score": similarity,
                **regions,
            }

    def columns(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return {key: record[key] for key in ("path", "label", "status", "width", "height")} | total_columns(record)

    def table(self, records: Sequence[Mapping[str, Any]], classes: Sequence[Label]) -> Table:
        totals = records[0]["totals"] if records else {}
        if len(totals) > MAX_COLUMNS:
            rows = [[each["path"], f"{len(each['regions']):,}", _shares(each["totals"])] for each in records]
            return Table(["path", "regions", "share of the photo"], rows, 1)
        rows = [[each["path"], *map(area_phrase, each["totals"].values())] for each in records]
        return Table(["path", *totals], rows, len(totals))

    def findings(self, answers: Answers, rows: Tensor, is_answered: Tensor) -> list[Finding]:
        assert answers.finder is not None
        numbers = [{region.number for region in answers.found[row].regions} for row in rows.tolist()]
        has_finds = torch.tensor([bool(own) for own in numbers], dtype=torch.bool)
        findings = class_findings([NOTHING, FOUND], has_finds.long().masked_fill(~is_answered, -1))
        marks = []
        for number, name in answers.finder.names.items():
            has_class = torch.tensor([number in own for own in numbers], dtype=torch.bool) & is_answered
            marks.append(Finding.where(has_class, f"with {name}", "mark", ""))
        return marks + findings

    def card(self, card: Query, record: Mapping[str, Any], classes: Sequence[Label]) -> Query:
        found = [f"{name}: {area_phrase(totals)}" for name, totals in record["totals"].items() if totals["count"]]
        figure = counted(len(record["regions"]), "region")
        status = "" if record["status"] == "ok" else record["status"]
        image = replace(card.image, label=None)  # a test photo has marks, and no class of its own
        return replace(
            card, image=image, answer=record["label"], score=figure, note=listed(found, separator="; "), status=status
        )

    def graph_outputs(self, probabilities: Tensor, similarity: Tensor, fit: Fit) -> dict[str, Tensor]:
        return {"score": similarity}

    def read_test(self, given: Any, labels: Any, options: LoadOptions, classes: Sequence[Label]) -> Examples:
        return self.read_examples(given, labels, options)

    def targets(self, test: FeatureSet, support: FeatureSet) -> Tensor:
        raise InputError(NO_LABELS)

    def evaluate(self, answers: Answers, support: FeatureSet, share: float | None) -> Measurement:
        sources = [answers.queries.file(row).marks for row in range(len(answers.queries))]
        pairs = [(found, source) for found, source in zip(answers.found, sources, strict=True) if source]
        legend = pairs[0][1].legend
        tallies = [tallies_of(found, source.read(), legend) for found, source in pairs]
        if not any(tally.marked for photo in tallies for tally in photo.values()):
            raise InputError("Every pixel of the test's masks is unmarked.")
        marked = {legend.names[number] for photo in tallies for number in legend.finds if photo[number].marked}
        _check_test_classes(marked, self.classes(support))
        is_wrong = torch.tensor([mean_iou(photo) < MIN_RIGHT for photo in tallies])
        return Measurement(region_metrics(tallies, legend), is_wrong=is_wrong)

    def headline(self, result: Mapping[str, Any], right: int, total: int) -> str:
        return f"Mean IoU: {result['mean_iou']:.1%}. A photo counts as wrong where its own is under {MIN_RIGHT:.0%}."

    def test_table(self, result: Mapping[str, Any]) -> Table:
        rows = []
        for name, iou in result["iou"].items():
            cells = ["", "", "", ""]
            if name in result["count_error"]:
                area_error, false = result["area_error"][name], result["false_finds"][name]
                cells = [
                    "" if area_error is None else f"{area_error:.1%}",
                    f"{result['count_error'][name]:.2f}",
                    f"{result['exact_counts'][name]:.0%}",
                    f"{false['photos']:,} of {false['of']:,}" if false["of"] else "",
                ]
            rows.append([name, f"{iou:.1%}", *cells])
        return Table(["class", "IoU", "area error", "count error", "exact counts", "found where absent"], rows, 1)

    def describe_test(self, result: Mapping[str, Any]) -> list[str]:
        each = listed([f"{name} {iou:.1%}" for name, iou in result["iou"].items()], MAX_SAID)
        sentence = f"Mean IoU: {result['mean_iou']:.1%}, on {result['tested']:,} photos ({each})"
        return [sentence, *describe_overlap(result)]

    def describe_support(self, support: FeatureSet) -> str:
        return f"{counted(len(support), 'marked photo')} of {listed([*map(str, self.classes(support))], MAX_SAID)}"

    def describe_classifier(self, classes: Sequence[Label]) -> str:
        return f"a segmenter of {len(classes):,} classes"

    def describe_counts(self, statuses: Mapping[str, int]) -> str:
        return f"{statuses['review']:,} for review"


def _check_test_classes(marked: set[str], learnt: Sequence[Label]) -> None:
    """Say which of the classes that a test marks can never be found, and refuse it if none can."""
    others = sorted(marked.difference(learnt))
    if not others:
        return
    own = listed([*map(str, learnt)], MAX_SAID)
    fault = f"The test marks {listed(others, MAX_SAID)}, and the segmenter has only {own}."
    if len(others) == len(marked):
        raise InputError(f"{fault} Give the classes the same names, colours or numbers in both.")
    warnings.warn(f"{fault} Each class that it lacks counts with an IoU of 0.", stacklevel=2)


def _shares(totals: Mapping[str, Mapping[str, Any]]) -> str:
    found = sorted((name for name in totals if totals[name]["count"]), key=lambda name: -totals[name]["share"])
    return listed([f"{name} {totals[name]['share']:.1%}" for name in found], MAX_SAID)
