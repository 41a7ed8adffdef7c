"""How `fslfast bench` prints its results."""

import json
from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    from fsl_fast.bench.operations import Row
    from fsl_fast.bench.tuning import Outcome


def print_summary(cases: "list[list[Row]]", machine: dict[str, Any]) -> None:
    """A line for each case: fslfast, which is its first row, beside the best peer. On a GPU, also as a CUDA graph."""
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
        _print_untimed([row for row in rows if row.kind == "fslfast"], f"{rows[0].case.op}, {rows[0].case.pass_name}, ")
    print(f"{describe(machine)}; {cases[0][0].impl} backend")


def _beside_best_peer(ours: "Row", rows: "list[Row]") -> list[str]:
    """A CUDA graph is set against the peers in either form."""
    peers = [row for row in rows if row.kind == "peer" and (ours.graphed or not row.graphed)]
    times = [(row.timing.seconds, row) for row in peers if row.timing]
    best = min(times, key=lambda pair: pair[0])[1] if times else None
    ratio = f"{ours.versus_best_peer:.1f}×" if ours.versus_best_peer else "–"
    return [_time(ours), best.impl if best else "–", _time(best), ratio, _memory(ours), _memory(best)]


def print_tuning(outcome: "Outcome", machine: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(machine | asdict(outcome)))
        return
    table = _table("winner", "gain")
    for finding in outcome.findings:
        table.add_row(finding.subject, finding.winner, f"{finding.gain:.2f}×" if finding.gain else "–")
    Console(highlight=False).print(table)
    print("\nA tile is queries × rows, with its warps, stages and programs to a multiprocessor.")
    for finding in outcome.findings:
        for reason in finding.refused:
            print(f"Left out for {finding.subject}: {reason}")
    print(f"{describe(machine)}; kept in {outcome.file}")
    if outcome.untuned:
        print(f"Size classes that are not tuned yet: {outcome.untuned}. Run this again, and it will begin with those.")


def print_case(rows: "list[Row]") -> None:
    table = _table("ms", "queries/s", "peak memory", "× eager", "× best peer")
    for row in sorted(rows, key=lambda row: row.graphed):
        if row.timing:
            ratios = [f"{ratio:.2f}" if ratio else "–" for ratio in (row.versus_eager, row.versus_best_peer)]
            cells = [_time(row), _number(row.as_json()["queries_per_second"]), _memory(row), *ratios]
            table.add_row(_name(row), *cells, style={"fslfast": "bold", "limit": "dim"}.get(row.kind))
    print(f"\n{rows[0].case.title}: {rows[0].case.pass_name}")
    Console(highlight=False).print(table)
    _print_untimed(rows, " ")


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
    threads = f", {machine['threads']} thread{'s' * (machine['threads'] > 1)}"
    return machine["device"] + (threads if machine["device_type"] == "cpu" else "")


def describe(machine: dict[str, Any]) -> str:
    return f"{hardware(machine)}; torch {machine['versions']['torch']}"


def _print_untimed(rows: "list[Row]", prefix: str) -> None:
    for row in rows:
        if not row.timing:
            print(f"{prefix}{_name(row)}: {row.status} ({row.note})")


def _table(*figures: str) -> Table:
    columns = [Column(name, justify="right", no_wrap=True) for name in figures]
    return Table(
        Column("", overflow="fold"),
        *columns,
        box=box.SIMPLE_HEAD,
        show_edge=False,
        collapse_padding=True,
        pad_edge=False,
    )


def _name(row: "Row") -> str:
    return ("fslfast " if row.kind == "fslfast" else "") + row.impl + (", graphed" if row.graphed else "")


def _time(row: "Row | None") -> str:
    return _number(row.timing.seconds * 1000) if row and row.timing else "–"


def _memory(row: "Row | None") -> str:
    from fsl_fast.bench.memory import format_bytes

    return "–" if row is None or row.peak_bytes is None else format_bytes(row.peak_bytes)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
