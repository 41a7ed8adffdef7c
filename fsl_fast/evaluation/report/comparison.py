"""A comparison as a table for the terminal, a notebook, a paper or a spreadsheet, and as a plot."""

import io
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from rich.cells import cell_len

from fsl_fast.evaluation.metrics import with_interval
from fsl_fast.evaluation.report.notebook import html_table, text_cell
from fsl_fast.evaluation.report.text import counted, shortened
from fsl_fast.io.tables import table_bytes

Row: TypeAlias = dict[str, Any]

SUFFIXES = (".md", ".tex", ".csv", ".png", ".pdf", ".svg")
LEGEND = "Accuracy in % ± its 95% interval, and the paired difference from the best with its interval."
TRANSDUCTIVE = "* is transductive: each answer depends on the episode's other queries."
CAPPED = "Where capped, classes had too few images, and episodes were more even than asked."
CSV_COLUMNS = (
    "dataset",
    "setting",
    "encoder",
    "head",
    "transductive",
    "accuracy",
    "ci95",
    "difference",
    "difference_ci95",
    "seconds",
    "episodes",
    "seed",
)
SEEDS = "With sd, it is the mean of several trainings, and sd is the standard deviation between their seeds."
LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "±": r"$\pm$",
    "−": "$-$",
    "–": "--",
    "[": "{[}",
    "*": "{*}",
    **{character: f"\\{character}" for character in "#$%&_{}"},
}
# The most that a notebook shows.
MAX_CONTENDERS = 40
MAX_SETTINGS = 8
MARKERS = "os^Dv"  # of a plot's lines; the next is taken each time that the ten colours run out


def as_text(rows: Sequence[Row]) -> str:
    """Return the table for a terminal: a block for each setting, with the best contender first."""
    names = _contender_names(rows)
    table = []
    for (dataset, setting), group in groupby(rows, _dataset_and_setting):
        table.append(["", "", "", ""])
        table.append([f"{dataset}, {setting}", "accuracy", "from the best", "seconds"])
        for row in sorted(group, key=lambda row: -row["accuracy"]):
            table.append([f"  {names[id(row)]}", _accuracy(row), _difference(row), f"{row['seconds']:.2f}"])

    name_width, *number_widths = (max(map(cell_len, column)) for column in zip(*table, strict=True))
    lines = []
    for name, *numbers in table[1:]:  # no blank line above the first block
        padded_name = name + " " * (name_width - cell_len(name))
        lines.append("  ".join([padded_name, *map(str.rjust, numbers, number_widths)]).rstrip())
    return "\n".join([*lines, "", *_notes(rows)])


def as_line(rows: Sequence[Row]) -> str:
    """Return a phrase that says what was compared, and which contender was the best in the most settings."""
    names = _contender_names(rows)
    settings = set(map(_dataset_and_setting, rows))
    line = f"{counted(len(set(names.values())), 'contender')} in {counted(len(settings), 'setting')}"
    wins = Counter(names[id(row)] for row in rows if not row["difference"])
    if not wins:
        return line
    name, count = wins.most_common(1)[0]
    if len(settings) > 1:
        return f"{line}: {shortened(name, 80)} is best in {count}"
    return f"{line}: {shortened(name, 80)} is best, with {max(row['accuracy'] for row in rows):.2%}"


def as_html(rows: Sequence[Row]) -> str:
    """Return the table for a notebook. The contenders are in the order of their mean distance from the best."""
    if not rows:
        return html_table(as_line(rows), [], [])
    names = _contender_names(rows)
    differences = defaultdict(list)
    for row in rows:
        differences[names[id(row)]].append(row["difference"])
    contenders = list(differences)

    header, *body = _by_contender(rows, text_cell, bold="<b>{}</b>")
    best_first = sorted(range(len(body)), key=lambda line: -statistics.fmean(differences[contenders[line]]))
    table = [header, *(body[line] for line in best_first[:MAX_CONTENDERS])]
    header, *body = ([name, *cells[:MAX_SETTINGS], seconds] for name, *cells, seconds in table)
    notes = _notes(rows)
    if len(contenders) > MAX_CONTENDERS or len(header) < len(table[0]):
        shown = f"the best {counted(len(body), 'contender')} in the first {counted(len(header) - 2, 'setting')}"
        notes.insert(0, f"These are {shown}. Print the comparison for all.")
    return html_table(as_line(rows), header, body, right=range(1, len(header)), notes=notes)


def as_file(rows: Sequence[Row], suffix: str) -> bytes:
    """Return the content of a file with one of the `SUFFIXES`."""
    if suffix == ".csv":
        return _csv(rows)
    if suffix == ".md":
        return _markdown(rows).encode(errors="replace")
    if suffix == ".tex":
        return _latex(rows).encode(errors="replace")
    return _plot(rows, suffix)


def _csv(rows: Sequence[Row]) -> bytes:
    columns = list(CSV_COLUMNS)
    if any(row.get("seeds") for row in rows):
        columns.append("seed_std")
    body = [[row[column] for column in columns] for row in rows]
    return table_bytes([columns, *body])


def _markdown(rows: Sequence[Row]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))

    header, *body = _by_contender(rows, escape, bold="**{}**")
    alignments = ["---"] + ["---:"] * (len(header) - 1)
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in [header, alignments, *body])
    caption = escape(" ".join(_notes(rows)))
    return f"{table}\n{caption}\n"


def _latex(rows: Sequence[Row]) -> str:
    def escape(text: str) -> str:
        return "".join(LATEX_ESCAPES.get(character, character) for character in " ".join(text.split()))

    table = _by_contender(rows, escape, bold=r"\textbf{{{}}}")
    alignments = "l" + "r" * (len(table[0]) - 1)
    header, *body = (" & ".join(cells) + r" \\" for cells in table)
    caption = escape(" ".join(_notes(rows)))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\hline",
        header,
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}",
        rf"\caption{{{caption}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _by_contender(rows: Sequence[Row], escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """Return a header and a line for each contender, with a column for each setting. `bold` formats the best cells."""

    def cell(row: Row | None) -> str:
        if row is None:
            return escape("–")
        if row["difference"]:
            return escape(f"{_accuracy(row)} ({_difference(row)})")
        return bold.format(escape(_accuracy(row)))

    names = _contender_names(rows)
    columns = list(dict.fromkeys(map(_dataset_and_setting, rows)))
    if _is_shared(rows, "dataset"):
        headings = [setting for _, setting in columns]
    else:
        headings = [f"{dataset}, {setting}" for dataset, setting in columns]
    table = [["", *map(escape, headings), "seconds"]]
    for name in dict.fromkeys(names.values()):
        row_by_column = {_dataset_and_setting(row): row for row in rows if names[id(row)] == name}
        cells = [cell(row_by_column.get(column)) for column in columns]
        seconds = sum(row["seconds"] for row in row_by_column.values())
        table.append([escape(name), *cells, f"{seconds:.2f}"])
    return table


def _plot(rows: Sequence[Row], suffix: str) -> bytes:
    """Return a plot of accuracy against shots, with a line for each contender."""
    from matplotlib.figure import Figure  # slow to import

    names = _contender_names(rows)
    contenders = list(dict.fromkeys(names.values()))
    titles = list(dict.fromkeys(map(_panel_title, rows)))
    figure = Figure(figsize=(4.2 * len(titles) + 2.8, max(4, 0.25 * len(contenders))), layout="constrained")
    panels = figure.subplots(1, len(titles), squeeze=False)[0]
    handles = {}
    for panel, title in zip(panels, titles, strict=True):
        panel_rows = [row for row in rows if _panel_title(row) == title]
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


def _panel_title(row: Row) -> str:
    """Return the data set and the setting without its shots. A range of shots stays, and so gets a panel of its own."""
    setting = re.sub(r" \d+-shot", "", row["setting"])
    return f"{row['dataset']}, {setting}"


def _mean_shot(row: Row) -> float:
    return (row["min_shot"] + row["shot"]) / 2


def _drawable(text: str) -> str:
    """Replace the lone surrogates that a path may hold."""
    return text.encode(errors="replace").decode()


def _dataset_and_setting(row: Row) -> tuple[str, str]:
    return row["dataset"], row["setting"]


def _is_shared(rows: Sequence[Row], key: str) -> bool:
    """Return whether all the rows have the same value for the key."""
    return len({row[key] for row in rows}) == 1


def _contender_names(rows: Sequence[Row]) -> dict[int, str]:
    """Return the name of each row's contender, by the row's `id`. An encoder that all share is left to the notes."""
    share_encoder = _is_shared(rows, "encoder")
    names = {}
    for row in rows:
        name = row["head"]
        if row["transductive"]:
            name += "*"
        if not share_encoder:
            name += f" on {row['encoder']}"
        names[id(row)] = name
    return names


def _notes(rows: Sequence[Row]) -> list[str]:
    """Return the lines below a table: the protocol, and what its figures and marks mean."""

    def values_of(key: str) -> str:
        return " or ".join(dict.fromkeys(str(row[key]) for row in rows))

    protocol = [values_of(key) for key in ("encoder", "dataset") if _is_shared(rows, key)]
    protocol.append(f"{values_of('split')} split")
    protocol.append(
        f"{rows[0]['episodes']:,} episodes, {values_of('query')} queries a class, seed {values_of('seed')}."
    )
    notes = ["; ".join(protocol), LEGEND, "The seconds are of scoring, without embedding."]
    if any(row.get("seed_std") is not None for row in rows):
        notes.append(SEEDS)
    if any(row["is_capped"] for row in rows):
        notes.append(CAPPED)
    if any(row["transductive"] for row in rows):
        notes.append(TRANSDUCTIVE)
    return notes


def _accuracy(row: Row) -> str:
    text = with_interval(100 * row["accuracy"], 100 * row["ci95"], row["episodes"])
    if row.get("seed_std") is not None:
        text += f" (sd {100 * row['seed_std']:.2f})"
    return text


def _difference(row: Row) -> str:
    if not row["difference"]:
        return "best"
    return "−" + with_interval(-100 * row["difference"], 100 * row["difference_ci95"], row["episodes"])
