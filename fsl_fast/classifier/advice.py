"""What a support set says about itself."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from fsl_fast._utils.errors import listed
from fsl_fast.classifier.fitted import Fitted
from fsl_fast.classifier.left_out import LeftOut, describe_left_out
from fsl_fast.classifier.tasks.base import Task
from fsl_fast.evaluation.metrics import Confusion
from fsl_fast.io.label_sets import in_words
from fsl_fast.store.feature_set import FeatureSet

UNEVEN = 5  # a class is far smaller than the largest if it has at most a fifth as many examples
MAX_LISTED = 20  # of each kind, in the record
MAX_SAID = 5  # and in a sentence
MIN_MISTAKES_FOR_HINT = 2
HINT = (
    "Another method may do better, such as patches for small marks. To see: "
    "fslfast compare --data SUPPORT --split all --method lda,patches"
)
UNUSUAL = "These good photos are kept, but score well above most others. Check that they are good: {}"
SUSPECT = "  {path} is {label}, but looks like {looks_like} ({probability:.0%} against {own_probability:.0%})"


@dataclass(frozen=True)
class Advice:
    examples: int
    classes: int
    groups: int | None  # None if none were given
    held_out: int
    is_sample: bool
    is_tuned: bool
    accuracy: float | None
    confusions: list[dict[str, Any]]
    duplicates: list[list[dict[str, Any]]]
    uneven: dict[str, int]  # the largest class, then those that are far smaller
    suspects: list[dict[str, Any]]  # the examples that are most likely to be mislabelled
    unusual: list[dict[str, Any]]  # an inspector's examples that score well above most others
    left_out: list[LeftOut]  # the photos that would have misled an inspector
    hint: str | None  # what else to try


def advise(fitted: Fitted) -> dict[str, Any]:
    """Return the fields of `Advice`, and those that the task adds."""
    support, held_out = fitted.support, fitted.held_out
    confusion = Confusion.of(support.classes, held_out.targets.cpu(), held_out.log_probs[0].cpu().argmax(1))
    unusual = fitted.task.unusual(held_out)[:MAX_LISTED]
    advice = Advice(
        examples=len(support),
        classes=len(fitted.classes),
        groups=support.num_groups,
        held_out=len(held_out.indices),
        is_sample=fitted.folds.is_sample,
        is_tuned=fitted.is_tuned,
        accuracy=None if fitted.is_tuned or len(support.classes) == 1 else confusion.accuracy,
        confusions=confusion.mistakes[:MAX_LISTED],
        duplicates=[[_example(support, row) for row in group] for group in fitted.folds.duplicates],
        uneven=_uneven(support),
        suspects=_suspects(fitted),
        unusual=[_example(support, row) | {"anomaly_score": score} for row, score in unusual],
        left_out=list(fitted.left_out),
        hint=_hint(fitted, confusion),
    )
    return asdict(advice) | fitted.task.held_out_figures(held_out, support)


def held_out_answers(fitted: Fitted) -> list[dict[str, Any]]:
    """Return the answer to each support example that has been held out."""
    held_out, classes = fitted.held_out, fitted.support.classes
    of_task = fitted.task.held_out_answers(held_out, fitted.support)
    if of_task is not None:
        return of_task
    log_probs, targets = held_out.log_probs[0].cpu(), held_out.targets.cpu()[:, None]
    probabilities = fitted.calibration.probabilities(log_probs)
    best = log_probs.max(1)
    columns = {
        "index": held_out.indices.tolist(),
        "label": [str(classes[index]) for index in best.indices.tolist()],
        "probability": probabilities.amax(1).tolist(),
        "own_probability": probabilities.gather(1, targets)[:, 0].tolist(),
        "margin": (log_probs.gather(1, targets)[:, 0] - best.values).tolist(),
    }
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def describe_advice(task: Task, advice: Mapping[str, Any]) -> list[str]:
    """Return the advice in sentences, for the terminal and the report alike."""
    sentences = task.describe_held_out(advice)
    sentences += describe_left_out(advice["left_out"])
    if advice["unusual"]:
        sentences.append(UNUSUAL.format(listed([example["path"] for example in advice["unusual"]], MAX_SAID)))
    if advice["confusions"]:
        pairs = ["{label} taken for {taken_for} ({count})".format(**pair) for pair in advice["confusions"]]
        sentences.append(f"Confused: {listed(pairs, MAX_SAID)}.")
    if advice["uneven"]:
        largest, *small = [f"{label} ({count:,})" for label, count in advice["uneven"].items()]
        sentences.append(f"Very uneven: beside {largest}, these will be missed more often: {listed(small, MAX_SAID)}.")
    for group in advice["duplicates"][:MAX_SAID]:
        labels = {example["label"] for example in group}
        heading = "Duplicates with different labels" if len(labels) > 1 else "Duplicates"
        sentences.append(f"{heading}: {listed([example['path'] for example in group], MAX_SAID)}")
    if len(advice["duplicates"]) > MAX_SAID:
        sentences.append(f"There are {len(advice['duplicates']) - MAX_SAID:,} more groups of duplicates.")
    if advice["suspects"]:
        sentences.append("Most likely to be mislabelled, worst first:")
        sentences += [SUSPECT.format(**suspect) for suspect in advice["suspects"][:MAX_SAID]]
    if advice["hint"]:
        sentences.append(advice["hint"])
    return sentences


def _hint(fitted: Fitted, confusion: Confusion) -> str | None:
    """Return the hint to compare methods, where a quick one makes mistakes on photos."""
    are_photos = all(part.files for part in fitted.support.parts)
    mistakes = sum(pair["count"] for pair in confusion.mistakes)
    if not are_photos or fitted.method.is_slow or mistakes < MIN_MISTAKES_FOR_HINT:
        return None
    return HINT if fitted.support.groups is None else f"{HINT} --groups GROUPS"


def _example(support: FeatureSet, row: int) -> dict[str, Any]:
    return {"path": support.path(row), "label": in_words(support.label(row)), "id": support.id(row)}


def _uneven(support: FeatureSet) -> dict[str, int]:
    counts = {str(label): count for label, count in zip(support.classes, support.counts.tolist(), strict=True)}
    largest = max(counts, key=counts.__getitem__)
    smallest_first = sorted(counts, key=counts.__getitem__)
    small = [name for name in smallest_first if 0 < UNEVEN * counts[name] <= counts[largest]]
    return {name: counts[name] for name in (largest, *small)} if small else {}


def _suspects(fitted: Fitted) -> list[dict[str, Any]]:
    """Return the held-out examples that another class wins, by the widest margin first."""
    wrong = [answer for answer in held_out_answers(fitted) if answer["margin"] < 0]
    suspects = []
    for answer in sorted(wrong, key=lambda answer: answer["margin"])[:MAX_LISTED]:
        suspect = _example(fitted.support, answer["index"])
        suspect["looks_like"] = answer["label"]
        suspect["probability"] = answer["probability"]
        suspect["own_probability"] = answer["own_probability"]
        suspects.append(suspect)
    return suspects
