"""A comparison as a table for the terminal, a paper or a spreadsheet, and as a plot."""

import io
import re
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from rich.cells import cell_len

from fsl_fast.evaluation.metrics import with_interval
from fsl_fast.io.tables import table_bytes

Row: TypeAlias = dict[str, Any]

SUFFIXES = (".md", ".tex", ".csv", ".png", ".pdf", ".svg")
LEGEND = "Accuracy in % ± its 95% interval, and the paired difference from the best with its interval."
MARKED = "* is transductive: each answer depends on the episode's other queries."
CAPPED = "Where capped, classes had too few images, and episodes were more even than asked."
CSV_COLUMNS = "dataset setting encoder head transductive accuracy ci95 difference difference_ci95 seconds episodes seed"
SEEDS = "With sd, it is the mean of several trainings, and sd is the standard deviation between their seeds."
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": "$<$", ">": "$>$"}
LATEX |= {"|": "$|$", "±": r"$\pm$", "−": "$-$", "–": "--", "[": "{[}", "*": "{*}"} | {x: f"\\{x}" for x in "#$%&_{}"}


def as_text(rows: Sequence[Row]) -> str:
    """A block for each setting, the best first."""
    lines, names = [], _names(rows)
    for (dataset, setting), group in groupby(rows, lambda row: (row["dataset"], row["setting"])):
        lines += [["", "", "", ""], [f"{dataset}, {setting}", "accuracy", "from the best", "seconds"]]
        for row in sorted(group, key=lambda row: -row["accuracy"]):
            lines.append([f"  {names[id(row)]}", _accuracy(row), _difference(row), f"{row['seconds']:.2f}"])
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    table = [
        "  ".join([name + " " * (widths[0] - cell_len(name)), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in lines[1:]
    ]
    return "\n".join([*table, "", *_notes(rows)])


def as_file(rows: Sequence[Row], suffix: str) -> bytes:
    if suffix == ".csv":
        columns = CSV_COLUMNS.split() + ["seed_std"] * any(row.get("seeds") for row in rows)
        return table_bytes([columns, *([row[key] for key in columns] for row in rows)])
    if suffix not in (".md", ".tex"):
        return _plot(rows, suffix)
    text = _markdown(rows) if suffix == ".md" else _latex(rows)
    return text.encode(errors="replace")


def _markdown(rows: Sequence[Row]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))

    header, *body = _by_contender(rows, escaped, "**{}**")
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *body]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{escaped(' '.join(_notes(rows)))}\n"


def _latex(rows: Sequence[Row]) -> str:
    def escaped(text: str) -> str:
        return "".join(LATEX.get(x, x) for x in " ".join(text.split()))

    table = _by_contender(rows, escaped, r"\textbf{{{}}}")
    header, *body = (" & ".join(line) + r" \\" for line in table)
    lines = [r"\begin{table}", r"\centering", rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}", r"\hline", header]
    lines += [r"\hline", *body, r"\hline", r"\end{tabular}", rf"\caption{{{escaped(' '.join(_notes(rows)))}}}"]
    return "\n".join([*lines, r"\end{table}", ""])


def _by_contender(rows: Sequence[Row], escaped: Callable[[str], str], bold: str) -> list[list[str]]:
    """A line for each contender, and a column for each setting."""
    names, has_several = _names(rows), len({row["dataset"] for row in rows}) > 1
    columns = list(dict.fromkeys((row["dataset"], row["setting"]) for row in rows))
    table = [["", *(escaped(f"{dataset}, " * has_several + setting) for dataset, setting in columns), "seconds"]]
    for name in dict.fromkeys(names.values()):
        own = {(row["dataset"], row["setting"]): row for row in rows if names[id(row)] == name}
        cells = {
            key: escaped(f"{_accuracy(row)} ({_difference(row)})")
            if row["difference"]
            else bold.format(escaped(_accuracy(row)))
            for key, row in own.items()
        }
        seconds = f"{sum(row['seconds'] for row in own.values()):.2f}"
        table.append([escaped(name), *(cells.get(key, escaped("–")) for key in columns), seconds])
    return table


def _plot(rows: Sequence[Row], suffix: str) -> bytes:
    from matplotlib.figure import Figure  # slow to import

    def title(row: Row) -> str:
        """A range of shots keeps its name, and so gets a panel of its own."""
        return f"{row['dataset']}, " + re.sub(r" \d+-shot", "", row["setting"])

    names, titles = _names(rows), list(dict.fromkeys(map(title, rows)))
    contenders = list(dict.fromkeys(names.values()))
    figure = Figure(figsize=(4.2 * len(titles) + 2.8, max(4, 0.25 * len(contenders))), layout="constrained")
    handles = {}
    for panel, own_title in zip(figure.subplots(1, len(titles), squeeze=False)[0], titles, strict=True):
        for index, name in enumerate(contenders):
            own = [row for row in rows if title(row) == own_title and names[id(row)] == name]
            points = sorted(
                ((row["min_shot"] + row["shot"]) / 2, 100 * row["accuracy"], 100 * row["ci95"]) for row in own
            )
            if points:
                style = {"color": f"C{index % 10}", "marker": "os^Dv"[index // 10 % 5], "markersize": 4, "capsize": 2}
                handles[name] = panel.errorbar(
                    *zip(*points, strict=True), ls="--" if own[0]["transductive"] else "-", **style
                )
        panel.set_title(own_title.encode(errors="replace").decode(), parse_math=False)
        panel.set(xlabel="shots", ylabel="accuracy, %", xticks=sorted({(x["min_shot"] + x["shot"]) / 2 for x in rows}))
        panel.grid(alpha=0.3)
    labels = [f" {name}".encode(errors="replace").decode().replace("$", r"\$") for name in handles]
    heading = "* transductive" if any(row["transductive"] for row in rows) else None
    figure.legend(handles.values(), labels, loc="outside right center", frameon=False, title=heading)
    figure.savefig(file := io.BytesIO(), format=suffix[1:], dpi=110)
    return file.getvalue()


def _names(rows: Sequence[Row]) -> dict[int, str]:
    """By each row's `id`. An encoder that all share is left to the notes."""
    has_several = len({row["encoder"] for row in rows}) > 1
    return {id(x): x["head"] + "*" * x["transductive"] + f" on {x['encoder']}" * has_several for x in rows}


def _notes(rows: Sequence[Row]) -> list[str]:
    def each(key: str) -> str:
        return " or ".join(dict.fromkeys(str(row[key]) for row in rows))

    shared = "".join(f"{each(key)}; " for key in ("encoder", "dataset") if len({row[key] for row in rows}) == 1)
    setting = f"{each('split')} split; {rows[0]['episodes']:,} episodes, {each('query')} queries a class, "
    setting += f"seed {each('seed')}."
    notes = [shared + setting, LEGEND, "The seconds are of scoring, without embedding."]
    notes += [SEEDS] * any(row.get("seed_std") is not None for row in rows)
    notes += [CAPPED] * any(row["is_capped"] for row in rows)
    return notes + [MARKED] * any(row["transductive"] for row in rows)


def _accuracy(row: Row) -> str:
    spread = f" (sd {100 * row['seed_std']:.2f})" if row.get("seed_std") is not None else ""
    return with_interval(100 * row["accuracy"], 100 * row["ci95"], row["episodes"]) + spread


def _difference(row: Row) -> str:
    return (
        "−" + with_interval(-100 * row["difference"], 100 * row["difference_ci95"], row["episodes"])
        if row["difference"]
        else "best"
    )
