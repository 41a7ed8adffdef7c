"""A comparison as a table for the terminal, a notebook or a spreadsheet, and as any kind of file."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path

from rich.cells import cell_len

from fsl_fast.evaluation.metrics import with_interval
from fsl_fast.evaluation.report.latex import as_latex
from fsl_fast.evaluation.report.notebook import html_table, text_cell
from fsl_fast.evaluation.report.plot import as_plot
from fsl_fast.evaluation.report.table import (
    Block,
    Row,
    blocks,
    contender_names,
    interval_note,
    protocol_notes,
    settings_of,
    short_dataset_names,
)
from fsl_fast.evaluation.report.text import counted, shortened
from fsl_fast.io.tables import table_bytes

SUFFIXES = (".md", ".tex", ".csv", ".png", ".pdf", ".svg")
TRANSDUCTIVE = "* is transductive: each answer depends on the episode's other queries."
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
    "features",
)
SEEDS = "With sd, it is the mean of several trainings, and sd is the standard deviation between their seeds."
# The most that a notebook shows.
MAX_CONTENDERS = 40
MAX_SETTINGS = 8


def as_text(rows: Sequence[Row]) -> str:
    """Return the table for a terminal: a block for each setting, with the best first and the transductive last."""
    names, datasets = contender_names(rows), short_dataset_names(rows)
    table = []
    for (dataset, setting), same_setting in groupby(rows, _dataset_and_setting):
        group = sorted(same_setting, key=lambda row: (row["transductive"], -row["accuracy"]))
        reference = "from the baseline" if group[0]["has_baseline"] else "from the best"
        table.append(["", "", "", ""])
        table.append([f"{datasets[dataset]}, {setting}", "accuracy", reference, "seconds"])
        for transductive, same_kind in groupby(group, lambda row: row["transductive"]):
            if transductive and not group[0]["transductive"]:
                table.append([" transductive:", "", "", ""])
            for row in same_kind:
                table.append([f"  {names[id(row)]}", _accuracy(row), _difference(row), f"{row['seconds']:.2f}"])

    name_width, *number_widths = (max(map(cell_len, column)) for column in zip(*table, strict=True))
    lines = []
    for name, *numbers in table[1:]:  # no blank line above the first block
        padded_name = name + " " * (name_width - cell_len(name))
        lines.append("  ".join([padded_name, *map(str.rjust, numbers, number_widths)]).rstrip())
    return "\n".join([*lines, "", *_notes(rows)])


def as_line(rows: Sequence[Row]) -> str:
    """Return a phrase that says what was compared, and which contender was the best in the most settings."""
    names = contender_names(rows)
    settings = set(map(_dataset_and_setting, rows))
    line = f"{counted(len(set(names.values())), 'contender')} in {counted(len(settings), 'setting')}"
    groups = [list(group) for _, group in groupby(rows, _dataset_and_setting)]
    wins = Counter(names[id(max(group, key=lambda row: row["accuracy"]))] for group in groups)
    if not wins:
        return line
    name, count = wins.most_common(1)[0]
    if len(settings) > 1:
        return f"{line}: {shortened(name, 80)} is best in {count}"
    return f"{line}: {shortened(name, 80)} is best, with {max(row['accuracy'] for row in rows):.2%}"


def as_html(rows: Sequence[Row]) -> str:
    """Return the table for a notebook. In each block, the contenders are in the order of their mean difference."""
    if not rows:
        return html_table(as_line(rows), [], [])
    settings, all_blocks = settings_of(rows), blocks(rows)
    shown_blocks = []
    room = MAX_CONTENDERS
    for block in all_blocks:
        means = {
            name: statistics.fmean(row["difference"] for row in line.values()) for name, line in block.lines.items()
        }
        names = sorted(means, key=lambda name: -means[name])[:room]
        room -= len(names)
        if names:
            shown_blocks.append(Block(block.heading, {name: block.lines[name] for name in names}))

    header, *body = _grid(shown_blocks, settings[:MAX_SETTINGS], text_cell, bold="<b>{}</b>", italic="<i>{}</i>")
    notes = _notes(rows)
    if sum(len(block.lines) for block in all_blocks) > MAX_CONTENDERS or len(settings) > MAX_SETTINGS:
        shown = f"{counted(MAX_CONTENDERS - room, 'row')} in the first {counted(len(header) - 2, 'setting')}"
        notes.insert(0, f"These are {shown}. Print the comparison for all.")
    return html_table(as_line(rows), header, body, right=range(1, len(header)), notes=notes)


def as_file(rows: Sequence[Row], path: Path) -> bytes:
    """Return the content of a file that has one of the `SUFFIXES`."""
    suffix = path.suffix.lower()
    if suffix == ".csv":
        return _csv(rows)
    if suffix == ".md":
        return _markdown(rows).encode(errors="replace")
    if suffix == ".tex":
        return as_latex(rows, path.stem).encode(errors="replace")
    return as_plot(rows, suffix)


def _csv(rows: Sequence[Row]) -> bytes:
    columns = list(CSV_COLUMNS)
    if any(row["seeds"] for row in rows):
        columns.append("seed_std")
    columns += [column for column in ("name", "is_baseline", "chosen") if any(row[column] for row in rows)]
    body = []
    for row in rows:
        cells = row | {"chosen": " ".join(f"{key}={value}" for key, value in row["chosen"].items())}
        body.append([cells[column] for column in columns])
    return table_bytes([columns, *body])


def _markdown(rows: Sequence[Row]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))

    header, *body = _grid(blocks(rows), settings_of(rows), escape, bold="**{}**", italic="*{}*")
    alignments = ["---"] + ["---:"] * (len(header) - 1)
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in [header, alignments, *body])
    caption = escape(" ".join(_notes(rows)))
    return f"{table}\n{caption}\n"


def _grid(
    table_blocks: list[Block], settings: list[str], escape: Callable[[str], str], bold: str, italic: str
) -> list[list[str]]:
    """Return a header and the lines of the blocks. `bold` formats the best cells, and `italic` a block's heading."""

    def cell(row: Row | None, block: Block) -> str:
        if row is None:
            return escape("–")
        text = _accuracy(row)
        if row["difference"]:
            text += f" ({_difference(row)})"
        return bold.format(escape(text)) if block.is_best(row) else escape(text)

    table = [["", *map(escape, settings), "seconds"]]
    for block in table_blocks:
        if block.heading:
            table.append([italic.format(escape(block.heading)), *[""] * (len(settings) + 1)])
        for name, row_by_setting in block.lines.items():
            cells = [cell(row_by_setting.get(setting), block) for setting in settings]
            seconds = sum(row["seconds"] for row in row_by_setting.values())
            table.append([escape(name), *cells, f"{seconds:.2f}"])
    return table


def _dataset_and_setting(row: Row) -> tuple[str, str]:
    return row["dataset"], row["setting"]


def _notes(rows: Sequence[Row]) -> list[str]:
    """Return the lines below a table: the protocol, and what its figures and marks mean."""
    baselines = [name for block in blocks(rows) for name in block.baseline_names()]
    reference = "the best"
    if baselines:
        reference = baselines[0]
    elif len({row["transductive"] for row in rows}) > 1:
        reference = "the best of its kind"
    notes = [
        *protocol_notes(rows),
        f"{interval_note(rows)} The difference from {reference} is paired.",
        "The seconds are of scoring, without embedding.",
    ]
    if any(row["seed_std"] is not None for row in rows):
        notes.append(SEEDS)
    if any(row["transductive"] for row in rows):
        notes.append(TRANSDUCTIVE)
    return notes


def _accuracy(row: Row) -> str:
    text = with_interval(100 * row["accuracy"], 100 * row["ci95"], row["episodes"])
    if row["seed_std"] is not None:
        text += f" (sd {100 * row['seed_std']:.2f})"
    return text


def _difference(row: Row) -> str:
    if row["is_baseline"]:
        return "baseline"
    if not row["difference"] and not row["has_baseline"]:
        return "best"
    sign = "−" if row["difference"] < 0 else "+"
    return sign + with_interval(100 * abs(row["difference"]), 100 * row["difference_ci95"], row["episodes"])
