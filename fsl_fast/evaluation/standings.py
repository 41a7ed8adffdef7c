"""From each test's episodes to the rows of a comparison: means, intervals, paired differences and names."""

import statistics
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.evaluation.metrics import ci95
from fsl_fast.evaluation.report.table import FEW_EPISODES, Row, contender_names
from fsl_fast.inference.quantiles import student_quantile


def standings(tests: Sequence[Row], baseline: str | None, rename: Mapping[str, str]) -> list[Row]:
    """Return the rows of the table, setting by setting. Each test has the accuracies of its episodes."""
    by_setting: dict[tuple, list[Row]] = defaultdict(list)
    for row in tests:
        by_setting[row["dataset"], row["setting"], row["query"]].append(row)
    settings = [_number_repeats(_merge_seeds(rows)) for rows in by_setting.values()]
    settings += _means_over_datasets([row for rows in settings for row in rows])

    old_names = {new: old for old, new in rename.items()}
    baseline = old_names.get(baseline, baseline) if baseline else None
    rows = [row for setting_rows in settings for row in _with_differences(setting_rows, baseline)]
    if baseline and not any(row["is_baseline"] for row in rows):
        warnings.warn(f"No row is {baseline!r}, so the differences are from the best.", stacklevel=3)
    return _renamed(rows, rename)


def check_row_names(
    baseline: str | None, rename: Mapping[str, str], heads: list[str], encoders: list[str], datasets: list[str]
) -> None:
    """Refuse a baseline or a renaming that no row can match, before the tests and not after them."""
    if not isinstance(rename, Mapping) or not all(isinstance(name, str) for pair in rename.items() for name in pair):
        raise InputError("rename must be a dict from a name in the table to its new one.")
    rows = [*heads, *encoders, *(f"{head} on {encoder}" for head in heads for encoder in encoders)]
    choices = f"Give a method, an encoder, or both as in 'proto on pixels': {listed([*encoders, *heads], 20)}."
    if baseline is not None and baseline not in [*rows, *rename.values()]:
        raise InputError(f"The baseline {baseline!r} is not in the comparison. {choices}")
    for name in rename:
        if name not in [*rows, *datasets]:
            raise InputError(f"{name!r} is not in the comparison, and so cannot be renamed. {choices}")


def interval(values: Tensor) -> float:
    """Return half the width of the 95% interval of a mean over episodes.

    The papers' formula holds for many episodes. For three, its interval is less than half of Student's.
    """
    if len(values) == 1 or len(values) >= FEW_EPISODES:
        return ci95(values)
    return student_quantile(len(values)) * values.std().item() / len(values) ** 0.5


def _mean_row(rows: list[Row]) -> Row:
    """Return the first row with the mean figures of all, episode by episode."""
    episode_means = torch.tensor([row["accuracies"] for row in rows], dtype=torch.float64).mean(0)
    return rows[0] | {
        "accuracy": statistics.mean(row["accuracy"] for row in rows),
        "calibration_error": statistics.mean(row["calibration_error"] for row in rows),
        "accuracies": episode_means.tolist(),
        "ci95": interval(episode_means),
    }


def _merge_seeds(rows: list[Row]) -> list[Row]:
    """Merge the rows of a folder of seeds into one, with each episode's mean and the deviation of the accuracies."""
    groups: dict[int | tuple[str, str], list[Row]] = defaultdict(list)
    for index, row in enumerate(rows):
        key = index if row["run_seed"] is None else (row["encoder"], row["head"])
        groups[key].append(row)

    merged_rows = []
    for group in groups.values():
        merged = _mean_row(group)
        merged["seeds"] = [row["run_seed"] for row in group if row["run_seed"] is not None] or None
        merged["seed_std"] = statistics.stdev(row["accuracy"] for row in group) if len(group) > 1 else None
        if any(row["chosen"] != merged["chosen"] for row in group):  # each run has chosen for itself
            merged["chosen"] = {key: [row["chosen"][key] for row in group] for key in merged["chosen"]}
        del merged["run_seed"]
        merged_rows.append(merged)
    return merged_rows


def _number_repeats(rows: list[Row]) -> list[Row]:
    """Add "#2" and so on to the encoder's name where rows would be alike, as those of two unnamed models are."""
    times_seen: Counter[tuple[str, str]] = Counter()
    for row in rows:
        contender = (row["encoder"], row["head"])
        times_seen[contender] += 1
        if times_seen[contender] > 1:
            row["encoder"] += f" #{times_seen[contender]}"
    return rows


def _means_over_datasets(rows: list[Row]) -> list[list[Row]]:
    """Return, for each setting of all classes, the mean of each contender that was tested on every data set."""
    count = len({row["dataset"] for row in rows})
    groups: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for row in rows:
        if row["is_all_way"]:
            groups[row["setting"], row["encoder"], row["head"]].append(row)

    by_setting: dict[str, list[Row]] = defaultdict(list)
    for (setting, _, _), group in groups.items():
        if len(group) == count > 1:
            of_all = {"dataset": f"mean of {count} data sets", "seconds": sum(row["seconds"] for row in group)}
            by_setting[setting].append(_mean_row(group) | of_all | {"chosen": {}, "seed_std": None})
    return list(by_setting.values())


def _with_differences(rows: list[Row], baseline: str | None) -> list[Row]:
    """Replace the episodes' accuracies in each row by their mean difference from those of the baseline.

    Taking it episode by episode cancels how hard each is, and so gives a far narrower interval. With no baseline it is
    from the best row of the same kind, since a transductive method has seen more than the others.
    """
    baseline_row = next(iter(_rows_named(rows, baseline)), None) if baseline else None
    compared = []
    for row in rows:
        same_kind = [other for other in rows if other["transductive"] == row["transductive"]]
        reference = baseline_row or max(same_kind, key=lambda other: other["accuracy"])
        own, others = torch.tensor([row["accuracies"], reference["accuracies"]], dtype=torch.float64)
        figures = {"difference": (own - others).mean().item(), "difference_ci95": interval(own - others)}
        figures |= {"is_baseline": row is baseline_row, "has_baseline": baseline_row is not None}
        compared.append({key: value for key, value in row.items() if key != "accuracies"} | figures)
    return compared


def _rows_named(rows: list[Row], name: str) -> list[Row]:
    """Return the rows of that method, that encoder or both. A method's options need be given only to tell two apart."""
    for key in ("head", "method"):
        named = [row for row in rows if name in (row[key], row["encoder"], f"{row[key]} on {row['encoder']}")]
        if named:
            return named
    return []


def _renamed(rows: list[Row], rename: Mapping[str, str]) -> list[Row]:
    """Give a row the new `name` if the old one fits it alone. Otherwise only that part of its name is replaced."""
    renamed = {id(row): row | {"name": None} for row in rows}
    for old, new in rename.items():
        named = _rows_named(rows, old)
        is_one_contender = len({(row["encoder"], row["head"]) for row in named}) == 1
        for row in named:
            if is_one_contender:
                renamed[id(row)]["name"] = new
            elif old == row["encoder"]:
                renamed[id(row)]["encoder"] = new
            else:
                renamed[id(row)]["head"] = new + row["head"].removeprefix(old.partition(" on ")[0])
        of_dataset = [row for row in rows if row["dataset"] == old]
        for row in of_dataset:
            renamed[id(row)]["dataset"] = new
        if not named and not of_dataset:
            warnings.warn(f"Nothing in the table is called {old!r}, so it is not renamed.", stacklevel=4)

    # A table has one cell for a name in a setting, so two rows that share both would hide each other.
    result = list(renamed.values())
    names = contender_names(result, stars=False)
    cells = {(row["dataset"], row["setting"], row["query"], names[id(row)]) for row in result}
    if len(cells) < len(result):
        warnings.warn("The new names would make two rows alike, so the old ones are kept.", stacklevel=4)
        return [row | {"name": None} for row in rows]
    return result
