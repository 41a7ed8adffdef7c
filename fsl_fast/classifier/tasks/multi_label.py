"""The task of giving each photo any number of labels, each by its own probability and threshold."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, listed
from fsl_fast._utils.transfers import to_device
from fsl_fast.classifier.answers import Answers, HeatMap
from fsl_fast.classifier.examples import Examples
from fsl_fast.classifier.overlap import describe_overlap, in_groups
from fsl_fast.classifier.tasks.base import Fit, Guesses, Measurement, Table, Task, Use
from fsl_fast.classifier.tasks.labelled_photos import memberships_of, read_with_label_sets, relabelled
from fsl_fast.evaluation.labels import describe_label, label_figures, mean_average_precision, percent
from fsl_fast.evaluation.metrics import Reliability
from fsl_fast.evaluation.report.findings import Finding, class_findings
from fsl_fast.evaluation.report.page import Query
from fsl_fast.inference.calibration import Calibration, Prior
from fsl_fast.inference.each_label import EachLabel
from fsl_fast.inference.groups import group_numbers
from fsl_fast.inference.label_calibration import LabelCalibration
from fsl_fast.inference.suggestions import Doubt
from fsl_fast.io.label_sets import HAS, LACKS, NOT_KNOWN, LabelSet, cell_of, in_words, names_in
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.io.splits import FOR_CALIBRATION, FOR_SUPPORT, FOR_TEST
from fsl_fast.methods.base import Method
from fsl_fast.methods.scores import HeldOut, Scores
from fsl_fast.store.feature_set import FeatureSet, Label

NO_LABEL, ONE_LABEL, SEVERAL_LABELS = "no label", "one label", "several labels"  # the findings of a report
MAX_SAID = 12  # labels in a sentence
MAX_COLUMNS = 6  # labels that have columns of their own in a terminal
MAX_SUSPECTS = 20
SUSPECT_BELOW = 0.15  # the held-out probability of what an example's label says
HEAT = (0.2, 1.0)  # cold and hot, where 1 is the usual hottest patch of the examples that have a label


class MultiLabel(Task):
    """Its examples' classes are the texts of their `LabelSet`s, and it tells apart the labels in those."""

    name: ClassVar[str] = "multi-label classification"
    default_method: ClassVar[str | None] = "patches"
    takes_embeddings: ClassVar[bool] = True
    needs_fine_patches: ClassVar[bool] = True
    keeps_calibration: ClassVar[bool] = False  # a label's suits only the head that it was fitted for
    # Another fit would choose other exemplars and weights, which moves a probability far more than float32 does.
    refits_for_graph: ClassVar[bool] = False
    parameters: ClassVar[Mapping[str, Any]] = {"multi_label": True}
    refusals: ClassVar[Mapping[Use, str]] = {
        **Task.refusals,
        "unknown": "With several labels a photo, one that shows none of them gets none. Leave out --unknown.",
        "names": "Several labels a photo are learnt from the examples as they are. Leave out --classes.",
        "fine-tuning": "Several labels a photo are learnt from the examples as they are. Leave out --finetune.",
        "scale": "With several labels a photo, each has a scale of its own. Leave out scale.",
        "parent": "--parent is for nested class folders, and not for several labels a photo.",
    }

    def read_examples(self, given: Any, labels: Any, options: LoadOptions, classes: Sequence[Label] = ()) -> Examples:
        return read_with_label_sets(given, labels, options, classes, FOR_SUPPORT)

    def read_calibration(self, given: Any, labels: Any, options: LoadOptions, classes: Sequence[Label]) -> Examples:
        return read_with_label_sets(given, labels, options, classes, FOR_CALIBRATION)

    def check_method(self, method: type[Method]) -> None:
        if method.takes_pixels or method.transductive:
            raise InputError("That method cannot give several labels a photo. Leave out --method.")

    def check_support(self, support: FeatureSet) -> None:
        memberships = _memberships(support, support)
        if not ((memberships == HAS).any(0) & (memberships == LACKS).any(0)).any():
            raise InputError(
                "No label has both an example that has it and one that lacks it. In a label's column, write 0 for a "
                "photo that lacks it: an empty cell means that it is not known."
            )

    def classes(self, support: FeatureSet) -> Sequence[Label]:
        return names_in(support.classes)

    def scored_classes(self, support: FeatureSet) -> Sequence[Label]:
        return self.classes(support)

    def way(self, support: FeatureSet) -> int:
        return 2  # with the label, and without

    def head_method(self, method: Method, support: FeatureSet) -> Method:
        return EachLabel(method, _memberships(support, support), group_numbers(support))

    def stratified(self, support: FeatureSet) -> FeatureSet:
        return support.as_one_class()  # most sets of labels are rare, and their examples must be held out too

    def without_classes(self, support: FeatureSet, unwanted: Sequence[Label]) -> tuple[FeatureSet, Tensor]:
        def change(text: Label) -> LabelSet:
            own = LabelSet.of_text(text)
            return own._replace(values={name: value for name, value in own.values.items() if name not in unwanted})

        return relabelled(support, change), torch.ones(len(support), dtype=torch.bool)

    def counts_for_calibration(self, examples: FeatureSet, support: FeatureSet) -> Tensor:
        return (_memberships(examples, support) != NOT_KNOWN).any(1)

    def score_calibration_set(self, fit: Fit, examples: FeatureSet, score: Callable[[Tensor], Scores]) -> HeldOut:
        scores = score(torch.arange(len(examples)))
        return HeldOut.empty(len(self.classes(fit.support)), fit.device)._replace(of_labels=scores.log_probs.cpu())

    def calibrate(self, fit: Fit, prior: Prior) -> Calibration:
        """Calibrate each label on the calibration set or, if that cannot tell, on the held-out examples."""
        support, examples = fit.support, fit.calibration_set
        assert fit.held_out.of_labels is not None
        labels, source = LabelCalibration.of(fit.held_out.of_labels, _memberships(support, support)), "support"
        if examples is not None and fit.on_calibration_set is not None:
            scores = fit.on_calibration_set.of_labels
            assert scores is not None
            labels, source = LabelCalibration.of(scores, _memberships(examples, support), fallback=labels), "real"
        return Calibration(torch.ones(1), torch.empty(0), source, labels)

    def thresholds(self, fit: Fit) -> dict[str, float]:
        names = map(str, self.classes(fit.support))
        return dict(zip(names, _thresholds(fit.calibration).tolist(), strict=True))

    def held_out_figures(self, held_out: HeldOut, support: FeatureSet) -> dict[str, Any]:
        names, memberships = self.classes(support), _memberships(support, support)
        probabilities, thresholds = _held_out_probabilities(held_out, memberships)
        figures = label_figures(names, probabilities, thresholds, memberships)
        for own, column in zip(figures.values(), memberships.T, strict=True):
            own |= {"with": int((column == HAS).sum()), "without": int((column == LACKS).sum())}

        suspects = []
        answers = [answer for answer in self.held_out_answers(held_out, support) if answer["margin"] < 0]
        for answer in sorted(answers, key=lambda answer: answer["own_probability"])[:MAX_SUSPECTS]:
            row, own = answer["index"], answer["own_probability"]
            if own < SUSPECT_BELOW:
                suspect = {"path": support.path(row), "label": in_words(support.label(row)), "id": support.id(row)}
                suspects.append(
                    suspect | {"looks_like": answer["label"], "probability": 1 - own, "own_probability": own}
                )
        count = int(probabilities.isfinite().any(1).sum())
        return {"labels": figures, "held_out": count, "uneven": {}, "suspects": suspects}

    def held_out_answers(self, held_out: HeldOut, support: FeatureSet) -> list[dict[str, Any]]:
        """Return them. Both probabilities are those of the least sure label: as it is answered, and as it is given."""
        names, memberships = self.classes(support), _memberships(support, support)
        probabilities, thresholds = _held_out_probabilities(held_out, memberships)
        is_scored = probabilities.isfinite()
        is_given = (probabilities >= thresholds).where(is_scored, memberships == HAS)
        is_judged = is_scored & (memberships != NOT_KNOWN)
        sureness = probabilities.where(is_given, 1 - probabilities).where(is_scored, 1).amin(1)
        own = probabilities.where(memberships == HAS, 1 - probabilities).where(is_judged, 1).amin(1)
        is_wrong = (is_judged & (is_given != (memberships == HAS))).any(1)
        return [
            {
                "index": row,
                "label": cell_of(_chosen(names, is_given[row].tolist())),
                "probability": float(sureness[row]),
                "own_probability": float(own[row]),
                "margin": math.log(max(float(own[row]), 1e-12)) if is_wrong[row] else 0.0,
            }
            for row in is_judged.any(1).nonzero()[:, 0].tolist()
        ]

    def describe_held_out(self, advice: Mapping[str, Any]) -> list[str]:
        figures = advice["labels"]
        judged = {name: own for name, own in figures.items() if own["average_precision"] is not None}
        sentences = []
        if judged:
            sentences.append(
                f"Held-out mean average precision: {mean_average_precision(judged):.1%}, on {advice['held_out']:,} of "
                f"the {advice['examples']:,} examples{in_groups(advice['groups'])}. New photos usually score lower."
            )
            sentences += [describe_label(name, own) for name, own in judged.items()]
        never = [name for name, own in figures.items() if not own["with"]]
        always = [name for name, own in figures.items() if own["with"] and not own["without"]]
        rare = [name for name in figures if name not in (*judged, *never, *always)]
        if rare:
            sentences.append(f"Too few examples have or lack these to hold any out: {listed(rare, MAX_SAID)}.")
        if never:
            sentences.append(f"No example has these, so no photo gets them: {listed(never, MAX_SAID)}.")
        if always:
            sentences.append(
                f"No example is known to lack these, so every photo gets them: {listed(always, MAX_SAID)}."
            )
        return sentences

    def decision_rule(self, fit: Fit) -> Callable[[Scores], Tensor]:
        """Return the function from scores to `[queries, labels]`: whether each is given."""
        calibration = fit.calibration
        return lambda scores: _are_given(calibration.probabilities(scores.log_probs), calibration)

    def classes_to_keep(self, top: int, num_classes: int) -> int:
        return num_classes

    def sureness(self, answers: Answers) -> Tensor:
        return _least_sure(answers.by_class, _has_labels(answers))

    def guesses(self, fit: Fit, probabilities: Tensor) -> Guesses:
        names, is_given = self.classes(fit.support), _are_given(probabilities, fit.calibration)
        return Guesses(
            Doubt.of_labels(probabilities),
            lambda row: cell_of(_chosen(names, is_given[row].tolist())),
            _least_sure(probabilities, is_given),
        )

    def exact_probabilities(self, probabilities: Tensor) -> Tensor:
        return probabilities.double()

    def labels(self, best: Tensor, classes: Sequence[Label], threshold: float, *, may_reject: bool) -> np.ndarray:
        return best.long().numpy()

    def records(self, answers: Answers) -> Iterator[dict[str, Any]]:
        names = [str(label) for label in answers.classes]
        rows = zip(
            answers.by_class.tolist(),
            _has_labels(answers).tolist(),
            self.sureness(answers).tolist(),
            self.is_unsure(answers).tolist(),
            answers.similarity.tolist(),
            strict=True,
        )
        for row, (probabilities, is_given, sureness, is_unsure, similarity) in enumerate(rows):
            labels = _chosen(names, is_given)
            yield {
                "path": answers.queries.path(row),
                "label": cell_of(labels),
                "labels": labels,
                "probability": sureness,
                "status": "review" if is_unsure else "ok",
                "probabilities": dict(zip(names, probabilities, strict=True)),
                "top": [],
                "score": similarity,
            }

    def labels_of(self, record: Mapping[str, Any]) -> list[Any]:
        return [record["label"]] if not record["labels"] else record["labels"]

    def columns(self, record: Mapping[str, Any]) -> dict[str, Any]:
        cells = {key: record[key] for key in ("path", "label", "probability", "status")}
        cells |= {f"probability_of_{name}": value for name, value in record["probabilities"].items()}
        return cells | {"score": record["score"]}

    def table(self, records: Sequence[Mapping[str, Any]], classes: Sequence[Label]) -> Table:
        names = [str(name) for name in names_in(classes)]
        rows = []
        for record in records:
            label = record["label"] + (" (review)" if record["status"] == "review" else "")
            if len(names) > MAX_COLUMNS:
                rows.append([record["path"], label, f"{record['probability']:.1%}", _likeliest(record)])
            else:
                rows.append([record["path"], label, *(f"{value:6.1%}" for value in record["probabilities"].values())])
        if len(names) > MAX_COLUMNS:
            return Table(["path", "labels", "least sure", "likeliest"], rows, 2)
        return Table(["path", "labels", *names], rows, 2)

    def findings(self, answers: Answers, rows: Tensor, is_answered: Tensor) -> list[Finding]:
        has_labels = _has_labels(answers)[rows] & is_answered[:, None]
        marks = [
            Finding.where(is_given, str(name), "mark", "")
            for name, is_given in zip(answers.classes, has_labels.T, strict=True)
        ]
        if answers.min_confidence:
            meaning = f"less than {100 * answers.min_confidence:g}% sure of a label, or of its absence"
            marks.insert(0, Finding.where(self.is_unsure(answers)[rows] & is_answered, "for review", "mark", meaning))
        counts = has_labels.sum(1).clamp(max=2).masked_fill(~is_answered, -1)
        return marks + class_findings([NO_LABEL, ONE_LABEL, SEVERAL_LABELS], counts)

    def card(self, card: Query, record: Mapping[str, Any], classes: Sequence[Label]) -> Query:
        status = "" if record["status"] == "ok" else record["status"]
        figure = f"{record['probability']:.0%} sure"
        return replace(card, answer=record["label"], score=figure, note=_likeliest(record), status=status)

    def colour_scale(self, calibration: Calibration, heat: HeatMap) -> tuple[float, float]:
        return HEAT

    def graph_outputs(self, probabilities: Tensor, similarity: Tensor, fit: Fit) -> dict[str, Tensor]:
        is_given = _are_given(probabilities, fit.calibration)
        return {"probabilities": probabilities, "labels": is_given, "score": similarity}

    def read_test(self, given: Any, labels: Any, options: LoadOptions, classes: Sequence[Label]) -> Examples:
        return read_with_label_sets(given, labels, options, classes, FOR_TEST)

    def targets(self, test: FeatureSet, support: FeatureSet) -> Tensor:
        return _memberships(test, support)

    def are_right(self, best: Tensor, targets: Tensor) -> Tensor:
        return ((best == (targets == HAS)) | (targets == NOT_KNOWN)).all(1)

    def evaluate(self, answers: Answers, support: FeatureSet, share: float | None) -> Measurement:
        test, targets = answers.queries, self.targets(answers.queries, support)
        others = [str(name) for name in self.classes(test) if name not in answers.classes]
        is_known = targets != NOT_KNOWN
        if not is_known.any() or (others and len(others) == len(self.classes(test))):
            raise InputError(f"No label of the test is one of the support set's: {listed(others)}.")
        if others:
            warnings.warn(f"The support set lacks these labels, which are not tested: {listed(others)}.", stacklevel=3)
        figures = label_figures(answers.classes, answers.by_class, _thresholds(answers.calibration), targets)
        is_right, is_tested = self.are_right(_has_labels(answers), targets), is_known.any(1)
        metrics = {
            "mean_average_precision": mean_average_precision(figures),
            "accuracy": float(is_right[is_tested].double().mean()),
            "tested": int(is_tested.sum()),
            "groups": test.num_groups,
            "calibration_error": Reliability.of(answers.by_class[is_known], targets[is_known] == HAS).error,
            "labels": figures,
        }
        return Measurement(metrics, is_wrong=~is_right, by_class=[describe_label(*own) for own in figures.items()])

    def headline(self, result: Mapping[str, Any], right: int, total: int) -> str:
        mean = percent(result["mean_average_precision"])
        return f"Mean average precision: {mean}. A photo counts as wrong where any of its labels is."

    def test_table(self, result: Mapping[str, Any]) -> Table:
        rows = []
        for name, own in result["labels"].items():
            figures = [percent(own[key]) for key in ("precision", "recall", "average_precision")]
            rows.append([name, *figures, f"{own['with']:,} of {own['with'] + own['without']:,}"])
        return Table(["label", "precision", "recall", "average precision", "photos with it"], rows, 1)

    def describe_test(self, result: Mapping[str, Any]) -> list[str]:
        sentence = (
            f"Mean average precision: {percent(result['mean_average_precision'])}, on {result['tested']:,} examples"
            f"{in_groups(result['groups'])}; all labels right for {result['accuracy']:.1%}, "
            f"calibration error {result['calibration_error']:.1%}"
        )
        return [sentence, *describe_overlap(result)]

    def describe(self, summary: Mapping[str, Any]) -> list[str]:
        each = [f"{name} {threshold:.0%}" for name, threshold in summary["thresholds"].items()]
        return [f"A photo gets each label from this probability on: {listed(each, MAX_SAID)}."]

    def describe_support(self, support: FeatureSet) -> str:
        return f"{len(support):,} examples of the labels {listed([*map(str, self.classes(support))], MAX_SAID)}"

    def describe_classifier(self, classes: Sequence[Label]) -> str:
        return "a classifier of 1 label" if len(classes) == 1 else f"a classifier of {len(classes):,} labels"

    def describe_counts(self, statuses: Mapping[str, int]) -> str:
        return f"{statuses['review']:,} for review"


def _memberships(examples: FeatureSet, support: FeatureSet) -> Tensor:
    """Return `[examples, labels]` for the labels of the support set: `HAS`, `LACKS` or `NOT_KNOWN`."""
    return memberships_of(examples, names_in(support.classes))


def _thresholds(calibration: Calibration) -> Tensor:
    assert calibration.labels is not None
    return calibration.labels.thresholds


def _are_given(probabilities: Tensor, calibration: Calibration) -> Tensor:
    return probabilities >= to_device(_thresholds(calibration), probabilities.device)


def _has_labels(answers: Answers) -> Tensor:
    """Return `[queries, labels]`: which labels each query gets."""
    return _are_given(answers.by_class, answers.calibration)


def _least_sure(probabilities: Tensor, is_given: Tensor) -> Tensor:
    """Return the probability of each query's least sure label, among those that are given and withheld."""
    return probabilities.where(is_given, 1 - probabilities).amin(1)


def _held_out_probabilities(held_out: HeldOut, memberships: Tensor) -> tuple[Tensor, Tensor]:
    """Return the examples' `[S, labels]` probabilities, with NaN for those not held out, and the thresholds."""
    assert held_out.of_labels is not None
    calibration = LabelCalibration.of(held_out.of_labels, memberships)
    return calibration.probabilities(held_out.of_labels), calibration.thresholds


def _chosen(names: Sequence[Any], is_given: Sequence[bool]) -> list[Any]:
    return [name for name, given in zip(names, is_given, strict=True) if given]


def _likeliest(record: Mapping[str, Any]) -> str:
    """Return the probabilities of a photo's labels, and of the next likeliest."""
    pairs = sorted(record["probabilities"].items(), key=lambda pair: -pair[1])
    return ", ".join(f"{name} {value:.0%}" for name, value in pairs[: len(record["labels"]) + 2])
