"""A measured table as Markdown, and as a plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Result = dict[str, Any]  # a table's `title`, `dataset`, `quick`, `device` and `rows`


def markdown(result: Result) -> str:
    shapes = _shapes(result)
    lines = [["", *map(_shape_name, shapes), "training", "test"]]
    lines.append(["---"] * len(lines[0]))
    for row in result["rows"]:
        cells = {(cell["way"], cell["shot"]): _figure(cell) for cell in row["cells"]}
        test = f"{row['cells'][0]['episodes']:,} episodes; {sum(cell['seconds'] for cell in row['cells']):.0f} s"
        lines.append([row["name"], *(cells.get(shape, "–") for shape in shapes), _budget(row["training"]), test])
    has_published = any(cell["published"] for row in result["rows"] for cell in row["cells"])
    legend = "Accuracy in % ± its 95% interval" + (", and the published figure in brackets" if has_published else "")
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"## {result['title']}\n\n{_setting(result)}. {legend}.\n\n{table}\n"


def plot(result: Result, path: Path) -> None:
    shapes, rows = _shapes(result), result["rows"]
    figure = Figure(figsize=(2.6 * len(shapes) + 2.2, 0.32 * len(rows) + 1.7), layout="constrained")
    panels = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    for panel, shape in zip(panels, shapes, strict=True):
        cells = {y: cell for y, row in enumerate(rows) for cell in row["cells"] if (cell["way"], cell["shot"]) == shape}
        ours, intervals = ([100 * cell[key] for cell in cells.values()] for key in ("accuracy", "ci95"))
        panel.errorbar(ours, list(cells), xerr=intervals, fmt="o", markersize=5, capsize=2, label="fslfast")
        if papers := {y: cell["published"] for y, cell in cells.items() if cell["published"]}:
            panel.plot(list(papers.values()), list(papers), "x", color="black", label="published")
        panel.set(title=_shape_name(shape), xlabel="accuracy, %", ylim=(len(rows) - 0.5, -0.5))
        panel.grid(alpha=0.3)
    panels[0].set_yticks(range(len(rows)), [row["name"] for row in rows])
    handles = {
        label: handle for panel in panels for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"{result['title']}\n{_setting(result)}", fontsize="medium", parse_math=False)
    figure.savefig(path, dpi=110)


def _setting(result: Result) -> str:
    dataset = "glyphs (generated, not Omniglot)" if result["dataset"] == "glyphs" else result["dataset"]
    return f"{dataset}, test split{', quick mode' * result['quick']}; {result['device']}"


def _shapes(result: Result) -> list[tuple[int, int]]:
    return sorted({(cell["way"], cell["shot"]) for row in result["rows"] for cell in row["cells"]})


def _shape_name(shape: tuple[int, int]) -> str:
    return "{}-way {}-shot".format(*shape)


def _figure(cell: dict[str, Any]) -> str:
    return f"{100 * cell['accuracy']:.2f} ± {100 * cell['ci95']:.2f}" + (
        f" ({cell['published']})" if cell["published"] else ""
    )


def _budget(training: dict[str, Any] | None) -> str:
    if training is None:
        return "none"
    batch = f"{training['settings']['batch']} × " * (training["settings"]["batch"] > 1)
    shape = "{episodes:,} steps of {0}{way}-way {shot}+{query}, rate {lr:g}".format(batch, **training["settings"])
    return f"{training['recipe']}: {shape}; {training['seconds']:.0f} s"
