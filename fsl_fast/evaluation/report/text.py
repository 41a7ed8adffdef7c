"""Results as sentences, for the terminal and the page alike."""

from collections.abc import Mapping
from typing import Any

from fsl_fast._utils.errors import listed
from fsl_fast.inference.patches import UNUSUAL

MAX_SAID = 5
TRANSDUCTIVE = "The head is transductive: each answer depends on the other queries."
SUSPECT = "  {path} is {label}, but looks like {looks_like} ({probability:.0%} against {own_probability:.0%})"


def describe_advice(advice: Mapping[str, Any]) -> list[str]:
    said = [_held_out_accuracy(advice)] * (advice["classes"] > 1)
    if trial := advice["patches"]:
        said.append(
            "Matching patches does better on {held_out} held-out examples: {accuracy:.1%} against {own_accuracy:.1%}. "
            "Try --method patches.".format(**trial)
        )
    if unusual := [x["path"] for x in advice["unusual"]]:
        said.append(UNUSUAL.format(listed(unusual, MAX_SAID)))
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
    ] * (len(result["classes"]) > 1)  # one class is always the best
    if result["auroc"] is not None:
        said.append("Open-set AUROC: {auroc:.3f}, against {strangers:,} examples of other classes".format(**result))
    if result["known_turned_away"] is not None:
        others = result["strangers_turned_away"]
        rest = "" if others is None else f", and {others:.1%} of those of other classes"
        said.append(f"Answered unknown: {result['known_turned_away']:.1%} of the known examples{rest}")
    return said + [TRANSDUCTIVE] * result["transductive"]


def describe_threshold(summary: Mapping[str, Any]) -> list[str]:
    """An inspector's."""
    if summary.get("anomaly_threshold") is None:
        return []
    return [
        "Photos that score over {anomaly_threshold:.3f} are anomalous. That turns away {0:g}% of good photos on "
        "average; --unknown sets the share.".format(100 * summary["unknown"], **summary)
    ]


def describe_inspection(result: Mapping[str, Any]) -> list[str]:
    said = ["AUROC: {auroc:.3f}, on {good:,} good and {bad:,} bad parts".format(**result)]
    if result["pixel_auroc"] is not None:
        said.append("Pixel AUROC, against the masks: {pixel_auroc:.3f}".format(**result))
    if result["bad_passed"] is not None:
        said.append(
            "Bad parts that pass: {bad_passed:.1%}. Good ones turned away: {good_turned_away:.1%}".format(**result)
        )
    return said + describe_threshold(result)


def _held_out_accuracy(advice: Mapping[str, Any]) -> str:
    if advice["is_tuned"]:
        return "No held-out accuracy: fine-tuning has seen the support set. Measure it with: fslfast eval --test"
    if advice["accuracy"] is None and advice["examples"] > advice["classes"] and not advice["duplicates"]:
        return "No held-out accuracy: a saved coreset cannot be held out. Measure it with: fslfast eval --test"
    if advice["accuracy"] is None:
        return "No held-out accuracy: that takes two different examples of a class."
    return (
        "Held-out accuracy of the support set: {accuracy:.1%}, on {0}{held_out:,} of its {examples:,} examples. "
        "New photos usually score lower.".format("a sample of " * advice["is_sample"], **advice)
    )
