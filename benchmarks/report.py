"""A part's results as Markdown."""

from collections.abc import Iterable, Sequence
from typing import Any

from targets import Rows, by_case, fastest, ours, targets

from fsl_fast.bench.memory import format_bytes


def markdown(result: dict[str, Any]) -> str:
    part, rows, on_gpu = result["part"], result["rows"], result["device_type"] == "cuda"
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    sections = [f"## {part}", f"{result['device']}, threads: {result['threads']}; {versions}."]
    if part == "accuracy":
        figures = [[row["seed"], row["seconds"], *(100 * share for share in row["accuracy"].values())] for row in rows]
        sections.append(_table(["seed", "seconds", *rows[0]["accuracy"]], figures))
    elif part in ("train", "eval"):
        shape = "{way}-way {shot}-shot {query}-query".format(**rows[0])
        figures = [[row["impl"], row["precision"], row["episodes_per_second"], row["spread"]] for row in rows]
        sections.append(_table([f"{result['dataset']}, {shape}", "precision", "episodes/s", "spread"], figures))
    else:
        sections.append(f"fslfast on its {rows[0]['impl']} backend. A ratio above 1 is faster.")
        for graphed in (True, False) if on_gpu else (False,):
            sections.append(_operations(rows, graphed))
        sections.append(_untimed(rows))
    goals = [
        [one.subject, f"{'≤' if one.at_most else '≥'} {one.goal:,.10g} {one.measure}", one.measured, one.verdict]
        for one in targets(result)
    ]
    if goals:
        sections.append(_table(["case", "target", "measured", "verdict"], goals))
    return "\n\n".join(filter(None, sections)) + "\n"


def _operations(rows: Rows, graphed: bool) -> str:
    lines = []
    for case, found in by_case(rows).items():
        row, best = ours(found, graphed=graphed), fastest(found, "peer", graphed=graphed)
        eager = next((peer for peer in found if peer["impl"] == "eager"), {})
        peaks = [one.get("peak_bytes") for one in (ours(found, graphed=False), eager)]
        lines.append(
            [
                case.title,
                case.pass_name,
                *(row.get(key) for key in ("median_ms", "versus_eager", "versus_best_peer")),
                best.get("impl"),
                fastest(found, "limit", "matmul", graphed=graphed).get("median_ms"),
                *(None if peak is None else format_bytes(peak) for peak in peaks),
            ]
        )
    ratios = ["× eager", "× best peer", "best peer", "bare product, ms"]
    return _table(["case, graphed" if graphed else "case", "pass", "ms", *ratios, "peak", "eager's peak"], lines)


def _untimed(rows: Rows) -> str:
    lines = []
    for case, found in by_case(rows).items():
        reasons = [f"{row['impl']}{', graphed' * row['graphed']} ({row['note']})" for row in found if row["note"]]
        if reasons:
            lines.append(f"- {case.title}, {case.pass_name}: {'; '.join(reasons)}")
    return "Not timed:\n\n" + "\n".join(lines) if lines else ""


def _table(header: Sequence[str], lines: Iterable[Sequence[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in [header, ["---"] * len(header), *lines])


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.2f}" if value >= 0.1 else f"{value:.3g}"
    return "–" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
