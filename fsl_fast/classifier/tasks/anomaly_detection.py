"""The task of an inspector: from good parts, and any bad ones, each photo gets a score, a verdict and regions."""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.classifier.answers import Answers, HeatMap
from fsl_fast.classifier.examples import Examples, read_examples
from fsl_fast.classifier.inspector import Inspector, error_rates
from fsl_fast.classifier.overlap import describe_overlap
from fsl_fast.classifier.region_tables import area_phrase
from fsl_fast.classifier.sorting import folder_name
from fsl_fast.classifier.tasks.base import NOT_A_SEGMENTER, Fit, Measurement, Table, Task, Use
from fsl_fast.classifier.tasks.good_parts import read_good, read_test
from fsl_fast.evaluation.metrics import auroc
from fsl_fast.evaluation.report.findings import Finding, class_findings
from fsl_fast.evaluation.report.heat_maps import upsampled
from fsl_fast.evaluation.report.page import Query
from fsl_fast.inference.bursts import same_part
from fsl_fast.inference.calibration import Calibration, held_out_needed
from fsl_fast.inference.defects import KnownDefects
from fsl_fast.inference.groups import firsts_of, joined_with_groups
from fsl_fast.inference.outliers import find_outliers
from fsl_fast.inference.regions import RegionFinder
from fsl_fast.io.inspection import ANOMALOUS, GOOD, NEW_KIND, good_among, mask_of
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.methods.base import Method
from fsl_fast.methods.scores import HeldOut
from fsl_fast.store.feature_set import FeatureSet, Label

# Why a photo is left out.
OUTLIER = "unlike the other good photos"
SHOT_OF_EXAMPLE = "of a part that is among the examples"
FURTHER_SHOT = "of a part that another photo shows"
# A good photo that stays is unusual if it passes the median score by so many absolute deviations, and by this share.
UNUSUAL_DEVIATIONS = 4
UNUSUAL_EXCESS = 0.2
# The ends of the colour scale, in units of a good photo's usual score.
COLD = 0.8
HOT = 1.4
MASK_SIDE = 256

logger = logging.getLogger(__name__)


class AnomalyDetection(Task):
    name: ClassVar[str] = "anomaly detection"
    default_method: ClassVar[str | None] = "patches"
    default_shares: ClassVar[Sequence[float]] = (0.05, 0.1)
    needs_fine_patches: ClassVar[bool] = True  # they help even where a photo must be enlarged for them
    takes_turned_copies: ClassVar[bool] = True
    support_keyword: ClassVar[str] = "bad"
    table_suffixes: ClassVar[Mapping[str, str]] = {"photos": "", "regions": "_regions"}
    refusals: ClassVar[Mapping[Use, str]] = {
        **NOT_A_SEGMENTER,
        "masks": "An inspector's masks are the marks of bad parts, and none are given.",
        "test masks": (
            "An inspector's --masks are the marks of bad parts in a support set. It finds a test's masks in MVTec AD's "
            "layout, and takes no --test-masks."
        ),
        "probabilities": "Good examples alone give no probabilities. Use score_samples, or predict.",
    }

    def read_examples(self, given: Any, labels: Any, options: LoadOptions, classes: Sequence[Label] = ()) -> Examples:
        if labels is not None:
            return read_examples(given, labels, labelled=True, known=classes, load_options=options)
        return read_good(given, options, classes[0] if classes else GOOD)

    def check_method(self, method: type[Method]) -> None:
        if not method.takes_patches or method.takes_pixels:
            raise InputError("Good photos are matched by patches. Leave out --method.")

    def check_classes(self, classes: Sequence[Label], unknown: float | None) -> None:
        if len(classes) > 1:
            raise InputError(
                f"An inspector takes only good parts, and here are several classes: {listed([*map(str, classes)])}. "
                "Give the bad parts apart from them, as a support set or with add(bad=...)."
            )

    def are_bad_parts(self, labels: Any, support: FeatureSet) -> bool:
        return labels is not None and not good_among({str(label) for label in np.ravel(labels)}, support.classes[:1])

    def inspector(self, fit: Fit) -> Inspector:
        assert fit.share is not None
        defects = fit.defects and KnownDefects(*(tensor.to(fit.device) for tensor in fit.defects))
        ignored = fit.inspection.ignored_on(fit.device)
        return Inspector(fit.inspection, defects, ignored, fit.calibration, fit.share, fit.unknown is not None)

    def threshold(self, calibration: Calibration, share: float) -> float:
        if not calibration.rank(share):
            warnings.warn(
                "There are too few good photos for a threshold, so each photo gets a score and no verdict. Turning "
                f"away a share of {share:g} needs {held_out_needed(share)} different parts, and these show "
                f"{max(len(calibration.known), 1):,}. Several shots of one part count once. Add photos of other parts "
                "or, if each photo is of a different good part, give --trust-good.",
                stacklevel=2,
            )
        return calibration.threshold(share)

    def misleading_examples(self, support: FeatureSet, device: torch.device, backend: str) -> dict[int, str]:
        self.check_classes(support.classes, None)  # a photo of another class is refused, and not left out
        parts = joined_with_groups(same_part(support, device, backend), support)
        is_outlier = find_outliers(support.patches, parts, device, backend)
        return dict.fromkeys(is_outlier.nonzero()[:, 0].tolist(), OUTLIER)

    def misleading_calibration(
        self, photos: FeatureSet, support: FeatureSet, device: torch.device, backend: str
    ) -> dict[int, str]:
        """Keep one photo of each good part that the examples do not show. Only those are like the next new part."""
        parts = same_part(FeatureSet.joined([support, photos]), device, backend)[len(support) :] - len(support)
        reasons = {}
        for row, first in enumerate(parts.tolist()):
            if first != row:
                reasons[row] = SHOT_OF_EXAMPLE if first < 0 else FURTHER_SHOT
        rest = (parts == torch.arange(len(photos))).nonzero()[:, 0]
        patches = [photo for row, photo in enumerate(photos.patches) if row not in reasons]
        # The photos of a group stay or go together.
        groups = joined_with_groups(torch.arange(len(photos)), photos)[rest]
        is_outlier = find_outliers(patches, firsts_of(groups), device, backend, support.patches)
        return reasons | dict.fromkeys(rest[is_outlier].tolist(), OUTLIER)

    def unusual(self, held_out: HeldOut) -> list[tuple[int, float]]:
        if not len(held_out.indices):
            return []
        scores, order = (-held_out.similarity[0].cpu()).sort(descending=True)
        usual = float(scores.median())
        limit = usual + max(UNUSUAL_DEVIATIONS * float((scores - usual).abs().median()), UNUSUAL_EXCESS * usual)
        pairs = zip(held_out.indices[order].tolist(), scores.tolist(), strict=True)
        return [(index, score) for index, score in pairs if score > limit]

    def describe_held_out(self, advice: Mapping[str, Any]) -> list[str]:
        return []  # `describe` gives both kinds of error

    def region_finder(self, fit: Fit) -> RegionFinder:
        return fit.inspection.finder

    def labels(self, best: Tensor, classes: Sequence[Label], threshold: float, *, may_reject: bool) -> np.ndarray:
        verdicts = [str(classes[0]), ANOMALOUS] if math.isfinite(threshold) else [None, None]
        return np.array(verdicts, dtype=object)[best.numpy()]

    def records(self, answers: Answers) -> Iterator[dict[str, Any]]:
        rows = zip(answers.similarity.tolist(), answers.is_unknown.tolist(), strict=True)
        for row, (similarity, is_anomalous) in enumerate(rows):
            if not math.isfinite(answers.threshold):
                label, status = None, "review"
            elif is_anomalous:
                label, status = ANOMALOUS, ANOMALOUS
            else:
                label, status = str(answers.classes[0]), "ok"
            yield {
                "path": answers.queries.path(row),
                "label": label,
                "probability": None,
                "status": status,
                "top": [],
                "score": similarity,
                "anomaly_score": -similarity,
                **({"kind": _kind(answers, row)} if _has_kinds(answers) else {}),
                **(answers.regions_record(row) if answers.found else {}),
            }

    def columns(self, record: Mapping[str, Any]) -> dict[str, Any]:
        keys = ("path", "label", "probability", "status", "anomaly_score", "score", "kind")
        cells = {key: record[key] for key in keys if key in record}
        if "totals" not in record:
            return cells
        totals = _totals(record)
        return cells | {"regions": totals.pop("count")} | totals

    def table(self, records: Sequence[Mapping[str, Any]], classes: Sequence[Label]) -> Table:
        rows = [[each["path"], each["label"] or "(no verdict)", f"{each['anomaly_score']:.3f}"] for each in records]
        header = ["path", "label", "anomaly_score"]
        if any(record.get("regions") for record in records):
            header.append("found")
            rows = [[*cells, _found(record)] for cells, record in zip(rows, records, strict=True)]
        return Table(header, rows, 2)

    def folders_for(self, record: Mapping[str, Any]) -> list[Any]:
        return [f"{ANOMALOUS}/{folder_name(record['kind'])}"] if record.get("kind") else self.labels_of(record)

    def findings(self, answers: Answers, rows: Tensor, is_answered: Tensor) -> list[Finding] | None:
        if answers.finder is None or not _has_kinds(answers):
            return None
        fails = answers.is_unknown[rows] & is_answered
        kinds = [_kind(answers, row) for row in rows.tolist()]
        findings = [Finding.where(fails, ANOMALOUS, "exception", "a known defect, or too unlike the good parts")]
        for name in answers.finder.names.values():
            is_of_kind = torch.tensor([kind == name for kind in kinds], dtype=torch.bool) & fails
            findings.append(Finding.where(is_of_kind, name, "mark", f"counted as {ANOMALOUS} too"))
        return findings + class_findings([str(answers.classes[0])], (is_answered & ~fails).long() - 1)

    def card(self, card: Query, record: Mapping[str, Any], classes: Sequence[Label]) -> Query:
        return replace(
            card,
            answer=record["label"] or "no verdict",
            score=f"score {record['anomaly_score']:.3f}",
            note=_found(record) or card.note,
            is_wrong=bool(card.is_wrong),
        )

    def colour_scale(self, calibration: Calibration, heat: HeatMap) -> tuple[float, float] | None:
        """Return a scale that goes by the good photos, so that those stay cold."""
        usual = -float(calibration.known.median()) if len(calibration.known) else 0
        if usual <= 0:
            return None
        return COLD * usual, max(HOT * usual, float(heat.values.max()))

    def graph_outputs(self, probabilities: Tensor, similarity: Tensor, fit: Fit) -> dict[str, Tensor]:
        outputs = {"probabilities": probabilities}
        if math.isfinite(fit.threshold):  # with none, every part would seem to pass
            outputs["unknown"] = similarity < fit.threshold
        return outputs | {"score": similarity, "anomaly_score": -similarity}

    def read_test(self, given: Any, labels: Any, options: LoadOptions, classes: Sequence[Label]) -> Examples:
        return read_test(given, labels, options)

    def targets(self, test: FeatureSet, support: FeatureSet) -> Tensor:
        return _is_good(test, support).long() - 1

    def evaluate(self, answers: Answers, support: FeatureSet, share: float | None) -> Measurement:
        test = answers.queries
        is_good = test.labels_among(answers.good_classes) >= 0 if answers.good_classes else _is_good(test, support)
        if is_good.all() or not is_good.any():
            fix = "Add a folder of bad ones" if is_good.any() else "Name the good class with --good-class"
            raise InputError(f"The test needs good and bad parts, and has {listed([*map(str, test.classes)])}. {fix}.")
        members = {str(label): test.labels == index for index, label in enumerate(test.classes)}
        good_classes = [name for name, rows in members.items() if is_good[rows].all()]
        logger.info("Test classes that count as good: %s", listed(good_classes))
        has_verdict, is_turned_away = math.isfinite(answers.threshold), answers.is_unknown

        def share_of(is_set: Tensor) -> float | None:
            return float(is_set.double().mean()) if has_verdict else None

        errors = error_rates(is_turned_away[is_good], is_turned_away[~is_good])
        metrics = {
            "auroc": float(auroc(answers.similarity[is_good], answers.similarity[~is_good])),
            "pixel_auroc": _pixel_auroc(answers, is_good),
            **{key: value if has_verdict or key in ("good", "bad") else None for key, value in errors.items()},
            "good_classes": good_classes,
            "counts": {name: int(rows.sum()) for name, rows in members.items()},
            "turned_away": {name: share_of(is_turned_away[rows]) for name, rows in members.items()},
        }
        if _has_kinds(answers):
            failed = {name: (rows & is_turned_away).nonzero()[:, 0].tolist() for name, rows in members.items()}
            metrics["named"] = {name: dict(Counter(_kind(answers, row) for row in failed[name])) for name in failed}
        return Measurement(metrics, is_wrong=(is_turned_away == is_good) & has_verdict)

    def test_table(self, result: Mapping[str, Any]) -> Table:
        rows = []
        for label, count in result["counts"].items():
            share = result["turned_away"][label]
            rows.append([label, f"no verdict, of {count:,}" if share is None else f"{share:.1%} of {count:,}"])
        if "named" not in result:
            return Table(["class", "turned away"], rows, 1)
        for cells, named in zip(rows, result["named"].values(), strict=True):
            cells.append(listed([f"{kind} {count:,}" for kind, count in Counter(named).most_common()]))
        return Table(["class", "turned away", "as"], rows, 1)

    def describe_test(self, result: Mapping[str, Any]) -> list[str]:
        templates = ["AUROC: {auroc:.3f}, on {good:,} good and {bad:,} bad parts"]
        if result["pixel_auroc"] is not None:
            templates.append("Pixel AUROC, against the masks: {pixel_auroc:.3f}")
        sentences = [template.format(**result) for template in templates]
        if result["bad_passed"] is not None:
            bad, good = (_rate(result, key) for key in ("bad_passed", "good_turned_away"))
            sentences.append(f"Bad parts that pass: {bad}. Good ones turned away: {good}")
        return sentences + describe_overlap(result) + self.describe(result)

    def summary(self, threshold: float) -> dict[str, Any]:
        return {"anomaly_threshold": -threshold if math.isfinite(threshold) else None}

    def describe(self, summary: Mapping[str, Any]) -> list[str]:
        if summary["anomaly_threshold"] is None:
            return []
        set_by, errors = summary["threshold_set_by"], summary["held_out_errors"]
        first = f"Photos that score over {summary['anomaly_threshold']:.3f} are anomalous."
        if set_by == "unknown":
            share = f"{100 * summary['unknown']:g}% of good photos on average"
            if not summary["kinds"]:
                return [f"{first} That turns away {share}; --unknown sets the share."]
            first += f" That turns away {share}, and any that look like a known defect."
        elif set_by == "pass_bad":
            first += (
                f" That passes at most {100 * summary['pass_bad']:g}% of bad parts like the known ones, on average."
            )
        elif set_by == "bad parts":
            first += " It was chosen on the held-out parts, so new ones usually fare worse."
        sentences = [first]
        if errors["bad"]:
            kinds = listed(summary["kinds"])
            sentences.append(
                f"Held-out bad parts that pass: {_rate(errors, 'bad_passed', 'bad')}. Their kinds: {kinds}"
            )
        if errors["good"]:
            sentences.append(f"Held-out good parts turned away: {_rate(errors, 'good_turned_away', 'good')}")
        return sentences

    def describe_support(self, support: FeatureSet) -> str:
        return "1 good photo" if len(support) == 1 else f"{len(support):,} good photos"

    def describe_classifier(self, classes: Sequence[Label]) -> str:
        return "the inspector"

    def describe_counts(self, statuses: Mapping[str, int]) -> str:
        return f"{statuses[ANOMALOUS]:,} anomalous, {statuses['review']:,} for review"


def _has_kinds(answers: Answers) -> bool:
    return answers.finder is not None and NEW_KIND in answers.finder.names.values()


def _kind(answers: Answers, row: int) -> str | None:
    """Return the kind of a photo's defect, which all its regions have, or None if it passes."""
    assert answers.finder is not None
    if answers.similarity[row] >= answers.threshold:
        return None
    regions = answers.found[row].regions
    return answers.finder.names[regions[0].number] if regions else NEW_KIND


def _totals(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the count, the areas and the share of all a photo's regions."""
    by_class = list(record["totals"].values())
    return {key: sum(totals[key] for totals in by_class) for key in by_class[0]}


def _found(record: Mapping[str, Any]) -> str:
    """Return a phrase such as "crack: 1 region, 420 px (0.2%)". It is empty for a photo that passes."""
    if not record.get("regions"):
        return ""
    phrase = area_phrase(_totals(record))
    return f"{record['kind']}: {phrase}" if record.get("kind") else phrase


def _rate(errors: Mapping[str, Any], key: str, count_key: str | None = None) -> str:
    low, high = errors[f"{key}_interval"]
    of_count = f" of {errors[count_key]:,}" if count_key else ""
    return f"{errors[key]:.1%}{of_count} (95% interval: {low:.0%} to {high:.0%})"


def _is_good(test: FeatureSet, support: FeatureSet) -> Tensor:
    """Return which test photos are of good parts.

    A class is good by its name, or because the good examples came from a folder of that name.
    """
    folders = {Path(support.path(row)).parent.name for row in range(len(support))}
    good = good_among(test.classes, {*support.classes, *folders})
    return torch.tensor([label in good for label in test.classes])[test.labels]


def _pixel_auroc(answers: Answers, is_good: Tensor) -> float | None:
    """Return the AUROC over the pixels of all photos, as MVTec AD's results are given.

    A bad photo without a mask is left out.
    """
    test = answers.queries
    masks = {row: mask_of(test.path(row), MASK_SIDE) for row in (~is_good).nonzero()[:, 0].tolist()}
    if not answers.maps or not any(mask is not None and mask.any() for mask in masks.values()):
        return None
    missing = [test.path(row) for row, mask in masks.items() if mask is None]
    if missing:
        warnings.warn(f"These have no mask, and are left out of the pixel AUROC: {listed(missing, 3)}.", stacklevel=2)
    of_defects, of_rest = [], []
    for row, heat in enumerate(answers.maps):
        mask = masks.get(row, np.zeros((MASK_SIDE, MASK_SIDE), dtype=bool))
        if mask is not None:
            values = torch.from_numpy(upsampled(heat.values, (MASK_SIDE, MASK_SIDE)))
            of_defects.append(values[torch.tensor(mask)])
            of_rest.append(values[~torch.tensor(mask)])
    return float(auroc(torch.cat(of_defects), torch.cat(of_rest)))
