"""How `fslfast bench` prints its results."""

import json
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    from fsl_fast.bench.operations import Row
    from fsl_fast.bench.tuning import Finding, Outcome
    from fsl_kernels.tunings import Tile


def print_summary(cases: "list[list[Row]]", machine: dict[str, Any]) -> None:
    """Print a line for each case, with fslfast, which is its first row, beside the best peer.

    On a GPU, a second line has the same as a CUDA graph.
    """
    for shape, group in groupby(cases, lambda rows: rows[0].case.shape):
        table = _table("ms", "best peer", "its ms", "ratio", "memory", "peer's")
        last_op = None
        for rows in group:
            case = rows[0].case
            name = case.op
            if case.gradients:
                name = "  + backward" if name == last_op else f"{name} + backward"
            last_op = case.op
            table.add_row(name, *_beside_best_peer(rows[0], rows))
            for row in rows:
                if row.graphed and row.impl == rows[0].impl:
                    table.add_row("    as a graph", *_beside_best_peer(row, rows))
        print(shape)
        Console(highlight=False).print(table)
        print()
    for rows in cases:
        case = rows[0].case
        _print_untimed([row for row in rows if row.kind == "fslfast"], prefix=f"{case.op}, {case.pass_name}, ")
    if any(row.graphed for rows in cases for row in rows):
        print("A graph is the call replayed as a CUDA graph, beside the peers in either form.")
    names = list(dict.fromkeys(rows[0].impl for rows in cases))
    noun = "backends" if len(names) > 1 else "backend"
    print(f"{describe(machine)}; {' and '.join(names)} {noun}")


def _beside_best_peer(ours: "Row", rows: "list[Row]") -> list[str]:
    """Return the cells of a line of the summary. A CUDA graph is set against the peers in either form."""
    peers = [row for row in rows if row.kind == "peer" and (ours.graphed or not row.graphed)]
    times = [(row.timing.seconds, row) for row in peers if row.timing]
    best = min(times, key=lambda pair: pair[0])[1] if times else None
    ratio = f"{ours.versus_best_peer:.1f}×" if ours.versus_best_peer else "–"
    memory = [] if ours.graphed else [_memory(ours), _memory(best)]  # a graph has no peak of its own
    return [_time(ours), best.impl if best else "–", _time(best), ratio, *memory]


def print_tuning(outcome: "Outcome", machine: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(machine | outcome.as_json()))
        return
    _print_tiles(outcome.tiles)
    _print_backends(outcome.backends)
    _print_left_out([*outcome.tiles, *outcome.backends])
    print(f"{describe(machine)}\nKept in {outcome.file}")
    if outcome.remaining:
        print(f"The time ran out with {outcome.remaining} still to tune. Run `fslfast bench --tune` again to go on.")
    else:
        print("Tuning is complete. Programs that start from now on use it.")


def _print_tiles(findings: "list[Finding[Tile]]") -> None:
    """Print the new tiles. The others are left out, since they change nothing."""
    timed = sum(finding.note is None for finding in findings)
    table = _table("tile", "warps", "stages", "fill", "speed", first="kernel, precision, size, width")
    for finding in findings:
        tile = finding.winner
        if tile:
            sides = f"{tile.queries} × {tile.rows}"
            table.add_row(finding.title, sides, str(tile.warps), str(tile.stages), str(tile.fill), _gain(finding.gain))
    if timed:
        print(f"A new tile replaces the built-in one for {table.row_count} of the {timed} kernels timed.")
    if table.row_count:
        Console(highlight=False).print(table)
        print("A tile is the queries × support rows that a kernel takes at once. Its speed is")
        print("relative to the built-in tile's. docs/benchmarks.md explains the other columns.")
    if timed:
        print()


def _print_backends(findings: "list[Finding[str]]") -> None:
    table = _table("speed of blocked", "auto takes", first="precision, size, width")
    for finding in findings:
        if finding.note is None:
            table.add_row(finding.title, _gain(finding.gain), finding.winner or "triton")
    if table.row_count:
        print("The faster backend for each size of problem, with triton's speed as 1:")
        Console(highlight=False).print(table)
        print()


def _print_left_out(findings: "list[Finding[Any]]") -> None:
    for finding in findings:
        if finding.note:
            print(f"Not tuned, {finding.title}: {finding.note}.")
        for refusal in finding.refused:
            if refusal.status != "does not fit":  # that is to be expected of the larger tiles
                print(f"Left out of {finding.title}:\n  {refusal.candidate}: {refusal.status}\n  {refusal.note}")
    if any(refusal.status == "mismatch" for finding in findings for refusal in finding.refused):
        print("A mismatch is a wrong result, and a fault in fslfast. Please report it.")


def _gain(gain: float | None) -> str:
    return "–" if gain is None else f"{gain:.2f}×"


def print_case(rows: "list[Row]") -> None:
    """Print every contender's result on one case."""
    table = _table("ms", "queries/s", "peak memory", "× eager", "× best peer")
    for row in sorted(rows, key=lambda row: row.graphed):
        if row.timing:
            ratios = [f"{ratio:.2f}" if ratio else "–" for ratio in (row.versus_eager, row.versus_best_peer)]
            cells = [_time(row), _number(row.as_json()["queries_per_second"]), _memory(row), *ratios]
            table.add_row(_name(row), *cells, style={"fslfast": "bold", "limit": "dim"}.get(row.kind))
    print(f"\n{rows[0].case.title}: {rows[0].case.pass_name}")
    Console(highlight=False).print(table)
    _print_untimed(rows, prefix=" ")


def print_jobs(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
        return
    table = _table("episodes", "ms", "episodes/s")
    for row in result["rows"]:
        table.add_row(
            row["impl"], f"{row['episodes']:,}", _number(row["median_ms"]), _number(row["episodes_per_second"])
        )
    shape = "{way}-way {shot}-shot {query}-query, {precision}".format(**result["rows"][0])
    print(f"{describe(result)}\n\n{result['method']} on {result['dataset']}, {shape}")
    Console(highlight=False).print(table)


def hardware(machine: dict[str, Any]) -> str:
    """Name the device, with the number of threads if it is a CPU."""
    if machine["device_type"] != "cpu":
        return machine["device"]
    noun = "threads" if machine["threads"] > 1 else "thread"
    return f"{machine['device']}, {machine['threads']} {noun}"


def describe(machine: dict[str, Any]) -> str:
    return f"{hardware(machine)}; torch {machine['versions']['torch']}"


def _print_untimed(rows: "list[Row]", prefix: str) -> None:
    for row in rows:
        if not row.timing:
            print(f"{prefix}{_name(row)}: {row.status} ({row.note})")


def _table(*figures: str, first: str = "") -> Table:
    """Return an empty table with a column of names, headed `first`, and columns of figures."""
    columns = [Column(name, justify="right", no_wrap=True) for name in figures]
    return Table(
        Column(first, overflow="fold"),
        *columns,
        box=box.SIMPLE_HEAD,
        show_edge=False,
        collapse_padding=True,
        pad_edge=False,
    )


def _name(row: "Row") -> str:
    name = f"fslfast {row.impl}" if row.kind == "fslfast" else row.impl
    return f"{name}, graphed" if row.graphed else name


def _time(row: "Row | None") -> str:
    return _number(row.timing.seconds * 1000) if row and row.timing else "–"


def _memory(row: "Row | None") -> str:
    from fsl_fast.bench.memory import format_bytes

    return "–" if row is None or row.peak_bytes is None else format_bytes(row.peak_bytes)


def _number(value: float) -> str:
    """Format a number with at least three significant digits."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
