"""The task of giving each photo one class, or "unknown"."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fsl_fast._utils.errors import InputError, SeveralLabelsError, listed
from fsl_fast.classifier.answers import Answers
from fsl_fast.classifier.examples import Examples, read_examples
from fsl_fast.classifier.overlap import describe_overlap, in_groups
from fsl_fast.classifier.tasks.base import TRANSDUCTIVE, Fit, Measurement, Table, Task
from fsl_fast.evaluation.metrics import Confusion, Reliability, auroc, share_ci95
from fsl_fast.evaluation.report.page import Measured, Query
from fsl_fast.inference.calibration import Calibration, held_out_needed
from fsl_fast.inference.groups import effective_count
from fsl_fast.io.label_sets import is_label_set
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.io.splits import FOR_CALIBRATION, FOR_SUPPORT, FOR_TEST
from fsl_fast.methods.base import Method
from fsl_fast.store.feature_set import FeatureSet, Label

MAX_MISTAKES = 10  # that are listed for a class


class Classification(Task):
    name: ClassVar[str] = "classification"

    def read_examples(self, given: Any, labels: Any, options: LoadOptions, classes: Sequence[Label] = ()) -> Examples:
        examples = read_examples(given, labels, labelled=True, known=classes, load_options=options, splits=FOR_SUPPORT)
        if any(map(is_label_set, examples.classes)):  # they were read or encoded before
            raise SeveralLabelsError("These examples have several labels each, and not one class.", is_meant=True)
        return examples

    def read_calibration(self, given: Any, labels: Any, options: LoadOptions, classes: Sequence[Label]) -> Examples:
        return read_examples(given, labels, labelled=True, known=classes, load_options=options, splits=FOR_CALIBRATION)

    def check_method(self, method: type[Method]) -> None:
        if method.takes_pixels:
            raise InputError("That method learns from marked photos. Give their masks with --masks.")

    def check_classes(self, classes: Sequence[Label], unknown: float | None) -> None:
        if len(classes) < 2 and not unknown:
            raise InputError(
                f"A classifier needs two classes, and there is one class: {classes[0]}. "
                "Add another; or tell it from all else with --unknown, or if it is of good parts with --good."
            )

    def threshold(self, calibration: Calibration, share: float) -> float:
        if share and not calibration.rank(share):
            if calibration.source == "untuned":
                cause = "A fine-tuned encoder has seen the support set, which cannot tell what is unknown"
            else:
                which = "calibration" if calibration.source == "real" else "support"
                cause = (
                    f"The {which} set is too small to tell what is unknown: a share of {share:g} needs "
                    f"{held_out_needed(share)} held-out examples, and there are {len(calibration.known):,}"
                    ", where copies or a group count once"
                )
            warnings.warn(f"{cause}. Nothing is turned away. Add photos, to it or with --calibrate.", stacklevel=2)
        return calibration.threshold(share)

    def describe_held_out(self, advice: Mapping[str, Any]) -> list[str]:
        return [_held_out_accuracy(advice)] if advice["classes"] > 1 else []

    def labels(self, best: Tensor, classes: Sequence[Label], threshold: float, *, may_reject: bool) -> np.ndarray:
        return np.array([*classes, None] if may_reject else classes)[best.numpy()]

    def records(self, answers: Answers) -> Iterator[dict[str, Any]]:
        names = [str(label) for label in answers.classes]
        rows = zip(
            answers.indices.tolist(),
            answers.probabilities.tolist(),
            answers.similarity.tolist(),
            answers.is_unknown.tolist(),
            self.is_unsure(answers).tolist(),
            strict=True,
        )
        for row, (indices, probabilities, similarity, is_unknown, is_unsure) in enumerate(rows):
            status = "review" if is_unsure else "ok"
            top = [{"label": names[index], "probability": p} for index, p in zip(indices, probabilities, strict=True)]
            yield {
                "path": answers.queries.path(row),
                "label": None if is_unknown else names[indices[0]],
                "probability": probabilities[0],
                "status": "unknown" if is_unknown else status,
                "top": top,
                "score": similarity,
            }

    def columns(self, record: Mapping[str, Any]) -> dict[str, Any]:
        cells = {key: record[key] for key in ("path", "label", "probability", "status")}
        for rank, entry in enumerate(record["top"], 1):
            cells[f"top_{rank}"] = entry["label"]
            cells[f"top_{rank}_probability"] = entry["probability"]
        return cells | {"score": record["score"]}

    def table(self, records: Sequence[Mapping[str, Any]], classes: Sequence[Label]) -> Table:
        if len(classes) == 1:  # the only class has a probability of 1, whatever the photo
            rows = [[record["path"], record["label"] or "(unknown)", f"{record['score']:.3f}"] for record in records]
            return Table(["path", "label", "score"], rows, 2)
        rows = []
        for record in records:
            if record["label"] is None:
                label, probability, others = "(unknown)", "", record["top"]
            else:
                label, probability, others = record["label"], f"{record['probability']:.1%}", record["top"][1:]
            if record["status"] == "review":
                label += " (review)"
            runners_up = ", ".join(f"{entry['label']} {entry['probability']:.1%}" for entry in others)
            rows.append([record["path"], label, probability, runners_up])
        return Table(["path", "label", "probability", "runners-up"], rows, 2)

    def card(self, card: Query, record: Mapping[str, Any], classes: Sequence[Label]) -> Query:
        status = "" if record["status"] == "ok" else record["status"]
        score = f"score {abs(record['score']):.3f}" if len(classes) == 1 else ""
        return replace(card, answer=record["top"][0]["label"], status=status, score=score)

    def graph_outputs(self, probabilities: Tensor, similarity: Tensor, fit: Fit) -> dict[str, Tensor]:
        is_unknown = similarity < max(fit.threshold, -1e30)
        return {"probabilities": probabilities, "unknown": is_unknown, "score": similarity}

    def read_test(self, given: Any, labels: Any, options: LoadOptions, classes: Sequence[Label]) -> Examples:
        return read_examples(given, labels, labelled=True, known=classes, load_options=options, splits=FOR_TEST)

    def targets(self, test: FeatureSet, support: FeatureSet) -> Tensor:
        return test.labels_among(support.classes)

    def evaluate(self, answers: Answers, support: FeatureSet, share: float | None) -> Measurement:
        """Measure the answers. Accuracy is that of the best class, whether or not the example was turned away."""
        test = answers.queries
        targets = self.targets(test, support)
        is_known = targets >= 0
        unknown_classes = test.classes_outside(support.classes)
        if not is_known.any():
            raise InputError(f"No test class is one of the support set's: {listed(unknown_classes)}.")
        if unknown_classes:
            message = f"The support set lacks these test classes, so they count as unknown: {listed(unknown_classes)}."
            warnings.warn(message, stacklevel=3)

        best, targets = answers.indices[is_known, 0], targets[is_known]
        confusion = Confusion.of(answers.classes, targets, best)
        reliability = Reliability.of(answers.probabilities[is_known, 0], best == targets)
        accuracy, recall, count = confusion.accuracy or 0.0, confusion.recall, len(targets)
        if len(answers.classes) == 1:  # that one is always the best, so only "unknown" can be right or wrong
            accuracy = float((answers.is_unknown != is_known).double().mean())
            recall = dict.fromkeys(recall, float((~answers.is_unknown[is_known]).double().mean()))
            count = len(test)
        groups = test.group_firsts
        if groups is not None and len(answers.classes) == 1:
            count = effective_count(answers.is_unknown != is_known, groups)
        elif groups is not None:
            groups = groups[is_known]
            count = effective_count(best == targets, groups)

        def turned_away(among: Tensor) -> float | None:
            return float(answers.is_unknown[among].double().mean()) if share and among.any() else None

        similarity = answers.similarity
        metrics = {
            "accuracy": accuracy,
            "ci95": share_ci95(accuracy, count),
            "tested": len(targets),
            "groups": None if groups is None else len(groups.unique()),
            "mean_recall": sum(recall.values()) / len(recall),
            "calibration_error": reliability.error,
            "strangers": len(test) - len(targets),
            "auroc": float(auroc(similarity[is_known], similarity[~is_known])) if unknown_classes else None,
            "known_turned_away": turned_away(is_known),
            "strangers_turned_away": turned_away(~is_known),
            "recall": recall,
            "counts": dict(sorted(confusion.totals.items())),
            "confusions": confusion.mistakes,
        }
        if len(answers.classes) == 1:
            return Measurement(metrics)
        return Measurement(metrics, Measured(confusion, reliability, "the test examples"))

    def test_table(self, result: Mapping[str, Any]) -> Table:
        taken_for: dict[str, list[str]] = {label: [] for label in result["recall"]}
        for mistake in result["confusions"]:
            taken_for[mistake["label"]].append(f"{mistake['taken_for']} ({mistake['count']})")
        rows = []
        for label, recall in sorted(result["recall"].items(), key=lambda item: item[1]):
            mistakes = ", ".join(taken_for[label][:MAX_MISTAKES])
            rows.append([label, f"{recall:.1%} of {result['counts'][label]:,}", mistakes])
        return Table(["class", "recall", "taken for"], rows, 1)

    def describe_test(self, result: Mapping[str, Any]) -> list[str]:
        sentences = []
        if len(result["classes"]) > 1:  # one class is always the best
            sentences.append(
                "Accuracy: {accuracy:.2%} ± {ci95:.2%}, on {tested:,} examples{of}; mean recall {mean_recall:.2%}, "
                "calibration error {calibration_error:.2%}".format(**result, of=in_groups(result["groups"]))
            )
        if result["auroc"] is not None:
            template = "Open-set AUROC: {auroc:.3f}, against {strangers:,} examples of other classes"
            sentences.append(template.format(**result))
        if result["known_turned_away"] is not None:
            sentence = f"Answered unknown: {result['known_turned_away']:.1%} of the known examples"
            if result["strangers_turned_away"] is not None:
                sentence += f", and {result['strangers_turned_away']:.1%} of those of other classes"
            sentences.append(sentence)
        sentences += describe_overlap(result)
        if result["transductive"]:
            sentences.append(TRANSDUCTIVE)
        return sentences

    def describe_support(self, support: FeatureSet) -> str:
        return f"{len(support):,} examples of {len(support.classes):,} classes"

    def describe_classifier(self, classes: Sequence[Label]) -> str:
        return f"{len(classes):,} classes"

    def describe_counts(self, statuses: Mapping[str, int]) -> str:
        return f"{statuses['unknown']:,} unknown, {statuses['review']:,} for review"


def _held_out_accuracy(advice: Mapping[str, Any]) -> str:
    if advice["is_tuned"]:
        return "No held-out accuracy: fine-tuning has seen the support set. Measure it with: fslfast eval --test"
    if advice["accuracy"] is None and advice["groups"]:
        return "No held-out accuracy: no group can be held out. That takes two groups of each of its classes."
    if advice["accuracy"] is None and advice["examples"] > advice["classes"] and not advice["duplicates"]:
        return "No held-out accuracy: a saved coreset cannot be held out. Measure it with: fslfast eval --test"
    if advice["accuracy"] is None:
        return "No held-out accuracy: that takes two different examples of a class."
    which = "a sample of " if advice["is_sample"] else ""
    return (
        f"Held-out accuracy of the support set: {advice['accuracy']:.1%}, on {which}{advice['held_out']:,} of its "
        f"{advice['examples']:,} examples{in_groups(advice['groups'])}. New photos usually score lower."
    )
