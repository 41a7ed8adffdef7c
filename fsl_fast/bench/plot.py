"""Time and memory against the support set's size."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator

from fsl_fast._utils.files import writing_atomically
from fsl_fast.bench.operations import Row

# Okabe and Ito's colours, which colour-blind readers can tell apart.
OUR_COLOUR = "#D55E00"
COLOURS = {
    "eager": "#0072B2",
    "broadcast": "#999999",
    "one-hot": "#56B4E9",
    "sdpa": "#009E73",
    "sdpa-padded": "#E69F00",
    "compile": "#CC79A7",
    "compile-masked": "#882255",
    "keops": "#000000",
    "faiss": "#332288",
}
SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def plot_sweep(rows: Sequence[Row], machine: str, path: Path) -> None:
    """Write a picture with a line of panels for each operation.

    Of fslfast's backends it shows the first, and on a GPU it leaves out the CUDA graphs.
    """
    ours = next(row.impl for row in rows if row.kind == "fslfast")
    shown = [row for row in rows if row.timing and not row.graphed and (row.kind == "peer" or row.impl == ours)]
    operations = list(dict.fromkeys(row.case.op for row in rows))
    figure = Figure(figsize=(12, 3.5 * len(operations) + 0.9), layout="constrained")
    grid = figure.subplots(len(operations), 3, squeeze=False)
    for op, (forward, backward, memory) in zip(operations, grid, strict=True):
        forward_rows = [row for row in shown if row.case.op == op and not row.case.gradients]
        backward_rows = [row for row in shown if row.case.op == op and row.case.gradients]
        _draw(forward, forward_rows, f"{op}: time, forward", memory=False)
        _draw(backward, backward_rows, "time, forward + backward", memory=False)
        if backward_rows:
            _draw(memory, backward_rows, "peak memory, forward + backward", memory=True)
        else:
            _draw(memory, forward_rows, "peak memory, forward", memory=True)
    lines = {line.get_label(): line for axes in grid.flat for line in axes.get_lines()}
    figure.legend(list(lines.values()), list(lines), loc="outside lower center", ncols=len(lines) or 1, frameon=False)
    case = rows[0].case
    shape = f"{case.query_size:,} queries, D = {case.dim:,}, {case.way:,}-way, {case.dtype}"
    figure.suptitle(f"{shape} on {machine}. Lower is better.")
    with writing_atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)


def _draw(axes: Axes, rows: list[Row], title: str, *, memory: bool) -> None:
    """Draw one panel, with a line for each contender: of its peak `memory`, or else of its time."""
    for impl, kind in dict.fromkeys((row.impl, row.kind) for row in rows):
        points = _points([row for row in rows if row.impl == impl], memory=memory)
        if not points:
            continue
        sizes, heights = zip(*points, strict=True)
        if kind == "fslfast":
            axes.loglog(sizes, heights, ".-", color=OUR_COLOUR, label=f"fslfast ({impl})", lw=3.0, zorder=3)
        else:
            axes.loglog(sizes, heights, ".-", color=COLOURS.get(impl), label=impl, lw=1.3, zorder=2)
    axes.set(title=title, xlabel="support rows", visible=bool(axes.get_lines()))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size:,.0f}"))
    axes.yaxis.set_major_formatter(EngFormatter("B" if memory else "s"))
    sizes_run = sorted({row.case.support_size for row in rows})
    axes.set_xticks(sizes_run[:: 1 + len(sizes_run) // 7])
    axes.minorticks_off()
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _points(rows: list[Row], *, memory: bool) -> list[tuple[int, float]]:
    """Return the support size and the bytes or seconds of each row that has them, in the order of the sizes."""
    points = []
    for row in rows:
        seconds = row.timing.seconds if row.timing else None
        value = row.peak_bytes if memory else seconds
        if value:
            points.append((row.case.support_size, value))
    return sorted(points)
