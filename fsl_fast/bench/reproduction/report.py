"""A measured table as Markdown, and as a plot."""

from pathlib import Path
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fsl_fast._utils.files import writing_atomically

Result = dict[str, Any]  # a table's `title`, `dataset`, `quick`, `device` and `rows`


def markdown(result: Result) -> str:
    shapes = _shapes(result)
    header = ["", *map(_shape_name, shapes), "training", "test"]
    lines = [header, ["---"] * len(header)]
    for row in result["rows"]:
        figures = {(cell["way"], cell["shot"]): _figure(cell) for cell in row["cells"]}
        test_seconds = sum(cell["seconds"] for cell in row["cells"])
        test = f"{row['cells'][0]['episodes']:,} episodes; {test_seconds:.0f} s"
        lines.append([row["name"], *(figures.get(shape, "–") for shape in shapes), _budget(row["training"]), test])
    legend = "Accuracy in % ± its 95% interval"
    if any(cell["published"] for row in result["rows"] for cell in row["cells"]):
        legend += ", and the published figure in brackets"
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"## {result['title']}\n\n{_setting(result)}. {legend}.\n\n{table}\n"


def plot(result: Result, path: Path) -> None:
    """Write a PNG picture with a panel for each shape of episode."""
    shapes = _shapes(result)
    rows = result["rows"]
    figure = Figure(figsize=(2.6 * len(shapes) + 2.2, 0.32 * len(rows) + 1.7), layout="constrained")
    panels = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    handle_by_label: dict[str, Artist] = {}
    for panel, shape in zip(panels, shapes, strict=True):
        _draw(panel, rows, shape)
        handles, labels = panel.get_legend_handles_labels()
        handle_by_label.update(zip(labels, handles, strict=True))
    panels[0].set_yticks(range(len(rows)), [row["name"] for row in rows])
    figure.legend(handle_by_label.values(), handle_by_label.keys(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"{result['title']}\n{_setting(result)}", fontsize="medium", parse_math=False)
    with writing_atomically(path) as file:
        figure.savefig(file, format="png", dpi=110)


def _draw(panel: Axes, rows: list[dict[str, Any]], shape: tuple[int, int]) -> None:
    cells = {}  # by the index of their row
    for index, row in enumerate(rows):
        for cell in row["cells"]:
            if (cell["way"], cell["shot"]) == shape:
                cells[index] = cell
    accuracies = [100 * cell["accuracy"] for cell in cells.values()]
    intervals = [100 * cell["ci95"] for cell in cells.values()]
    panel.errorbar(accuracies, list(cells), xerr=intervals, fmt="o", markersize=5, capsize=2, label="fslfast")
    published = {index: cell["published"] for index, cell in cells.items() if cell["published"]}
    if published:
        panel.plot(list(published.values()), list(published), "x", color="black", label="published")
    panel.set(title=_shape_name(shape), xlabel="accuracy, %", ylim=(len(rows) - 0.5, -0.5))
    panel.grid(alpha=0.3)


def _setting(result: Result) -> str:
    dataset = "glyphs (generated, not Omniglot)" if result["dataset"] == "glyphs" else result["dataset"]
    mode = ", quick mode" if result["quick"] else ""
    return f"{dataset}, test split{mode}; {result['device']}"


def _shapes(result: Result) -> list[tuple[int, int]]:
    return sorted({(cell["way"], cell["shot"]) for row in result["rows"] for cell in row["cells"]})


def _shape_name(shape: tuple[int, int]) -> str:
    way, shot = shape
    return f"{way}-way {shot}-shot"


def _figure(cell: dict[str, Any]) -> str:
    text = f"{100 * cell['accuracy']:.2f} ± {100 * cell['ci95']:.2f}"
    if cell["published"]:
        text += f" ({cell['published']})"
    return text


def _budget(training: dict[str, Any] | None) -> str:
    """Describe how long a row's model was trained, and on which episodes."""
    if training is None:
        return "none"
    settings = training["settings"]
    shape = f"{settings['way']}-way {settings['shot']}+{settings['query']}"
    if settings["batch"] > 1:
        shape = f"{settings['batch']} × {shape}"
    steps = f"{settings['episodes']:,} steps of {shape}, rate {settings['lr']:g}"
    return f"{training['recipe']}: {steps}; {training['seconds']:.0f} s"
