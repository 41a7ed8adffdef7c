"""Results as sentences, for the terminal and the page alike."""

from collections.abc import Mapping
from typing import Any

from fsl_fast._utils.errors import listed

MAX_SAID = 5
TRANSDUCTIVE = "The head is transductive: each answer depends on the other queries."
SUSPECT = "  {path} is {label}, but looks like {looks_like} ({probability:.0%} against {own_probability:.0%})"


def describe_advice(advice: Mapping[str, Any]) -> list[str]:
    said = [_held_out_accuracy(advice)]
    if pairs := ["{label} taken for {taken_for} ({count})".format(**pair) for pair in advice["confusions"]]:
        said.append(f"Confused: {listed(pairs, MAX_SAID)}.")
    if advice["uneven"]:
        largest, *small = (f"{label} ({count:,})" for label, count in advice["uneven"].items())
        said.append(f"Very uneven: beside {largest}, these will be missed more often: {listed(small, MAX_SAID)}.")
    for group in advice["duplicates"][:MAX_SAID]:
        kind = "Duplicates with different labels" if len({x["label"] for x in group}) > 1 else "Duplicates"
        said.append(f"{kind}: {listed([x['path'] for x in group], MAX_SAID)}")
    if more := len(advice["duplicates"][MAX_SAID:]):
        said.append(f"There are {more:,} more groups of duplicates.")
    if suspects := [SUSPECT.format(**suspect) for suspect in advice["suspects"][:MAX_SAID]]:
        said += ["Most likely to be mislabelled, worst first:", *suspects]
    return said


def describe_test(result: Mapping[str, Any]) -> list[str]:
    said = [
        "Accuracy: {accuracy:.2%} ± {ci95:.2%}, on {tested:,} examples; mean recall {mean_recall:.2%}, "
        "calibration error {calibration_error:.2%}".format(**result)
    ]
    if result["auroc"] is not None:
        said.append("Open-set AUROC: {auroc:.3f}, against {strangers:,} examples of other classes".format(**result))
    if result["known_turned_away"] is not None:
        others = result["strangers_turned_away"]
        rest = "" if others is None else f", and {others:.1%} of those of other classes"
        said.append(f"Answered unknown: {result['known_turned_away']:.1%} of the known examples{rest}")
    return said + [TRANSDUCTIVE] * result["transductive"]


def _held_out_accuracy(advice: Mapping[str, Any]) -> str:
    if advice["is_tuned"]:
        return "No held-out accuracy: fine-tuning has seen the support set. Measure it with: fslfast eval --test"
    if advice["accuracy"] is None:
        return "No held-out accuracy: that takes two different examples of a class."
    return (
        "Held-out accuracy of the support set: {accuracy:.1%}, on {0}{held_out:,} of its {examples:,} examples. "
        "New photos usually score lower.".format("a sample of " * advice["is_sample"], **advice)
    )
