"""A comparison as a plot of accuracy against shots."""

import io
import re
from collections.abc import Sequence
from typing import Any

from fsl_fast.evaluation.report.table import Row, contender_names, short_dataset_names

MARKERS = "os^Dv"  # of the lines; the next is taken each time that the ten colours run out


def as_plot(rows: Sequence[Row], suffix: str) -> bytes:
    """Return a plot of accuracy against shots, with a line for each contender."""
    from matplotlib.figure import Figure  # slow to import

    names = contender_names(rows)
    contenders = list(dict.fromkeys(names.values()))
    dataset_names = short_dataset_names(rows)
    titles = list(dict.fromkeys(_panel_title(row, dataset_names) for row in rows))
    figure = Figure(figsize=(4.2 * len(titles) + 2.8, max(4, 0.25 * len(contenders))), layout="constrained")
    panels = figure.subplots(1, len(titles), squeeze=False)[0]
    handles = {}
    for panel, title in zip(panels, titles, strict=True):
        panel_rows = [row for row in rows if _panel_title(row, dataset_names) == title]
        for index, name in enumerate(contenders):
            line_rows = [row for row in panel_rows if names[id(row)] == name]
            if line_rows:
                handles[name] = _draw_line(panel, line_rows, index)
        panel.set_title(_drawable(title), parse_math=False)
        panel.set(xlabel="shots", ylabel="accuracy, %", xticks=sorted(set(map(_mean_shot, rows))))
        panel.grid(alpha=0.3)

    # The space keeps matplotlib from leaving out a name that starts with an underscore.
    labels = [_drawable(f" {name}").replace("$", r"\$") for name in handles]
    heading = "* transductive" if any(row["transductive"] for row in rows) else None
    figure.legend(handles.values(), labels, loc="outside right center", frameon=False, title=heading)
    file = io.BytesIO()
    figure.savefig(file, format=suffix[1:], dpi=110)
    return file.getvalue()


def _draw_line(panel: Any, rows: Sequence[Row], index: int) -> Any:
    """Draw the rows of the contender with that index on matplotlib's axes, and return the handle for the legend."""
    points = sorted((_mean_shot(row), 100 * row["accuracy"], 100 * row["ci95"]) for row in rows)
    shots, accuracies, intervals = zip(*points, strict=True)
    return panel.errorbar(
        shots,
        accuracies,
        intervals,
        ls="--" if rows[0]["transductive"] else "-",
        color=f"C{index % 10}",
        marker=MARKERS[index // 10 % len(MARKERS)],
        markersize=4,
        capsize=2,
    )


def _panel_title(row: Row, dataset_names: dict[str, str]) -> str:
    """Return the data set and the setting without its shots. A range of shots stays, and so gets a panel of its own."""
    setting = re.sub(r" \d+-shot", "", row["setting"])
    return f"{dataset_names[row['dataset']]}, {setting}"


def _mean_shot(row: Row) -> float:
    return (row["min_shot"] + row["shot"]) / 2


def _drawable(text: str) -> str:
    """Replace the lone surrogates that a path may hold."""
    return text.encode(errors="replace").decode()
