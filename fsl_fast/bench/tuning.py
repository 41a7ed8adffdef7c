"""`fslfast bench --tune`: times tiles on the user's GPU, and keeps the winners for that card and those versions.

The work is a list of contests. In each, challengers meet a default: other tiles meet the table's, or `blocked` meets
Triton. The file is written after each contest, so a run may stop anywhere and the next one goes on from there.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from joblib import cpu_count

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import check_writable, write_atomically
from fsl_fast.bench.cases import Case
from fsl_fast.bench.contenders import backend_contender, fslfast
from fsl_fast.bench.inputs import Call, bind, make_inputs
from fsl_fast.bench.operations import Row, Trial
from fsl_fast.bench.timing import time_interleaved
from fsl_fast.bench.tuning_cases import BackendContest, Contest, TileContest, candidates, contests
from fsl_kernels import dispatch, tunings
from fsl_kernels.backends import BackendError
from fsl_kernels.fused import plans, tiles
from fsl_kernels.size_classes import SizeClass
from fsl_kernels.tunings import Tile, Tunings, Use

TIME_LIMIT = 120.0  # seconds, after which no further contest is begun
SECONDS_EACH = 0.03  # for which a candidate is timed
MARGIN = 1.03  # a challenger must be this much faster, or the difference may be noise
CORES = cpu_count()
COMPILED_TOGETHER = min(max(CORES // 4, 1), 8)  # contests, each of which needs about five builds

Winner = TypeVar("Winner", Tile, str)


class Refusal(NamedTuple):
    """Why a candidate was not timed."""

    candidate: str
    status: str  # as a row of the bench has it, or "does not fit" for a tile that needs more than the GPU has
    note: str | None


@dataclass
class Finding(Generic[Winner]):
    """The outcome of one contest."""

    subject: Use | SizeClass  # what the contest decides: a kernel's tile, or a size class's backend
    winner: Winner | None = None  # None where the default stays
    gain: float | None = None  # the speed of the best challenger over that of the default
    refused: list[Refusal] = field(default_factory=list)
    note: str | None = None  # why nothing was timed

    @property
    def title(self) -> str:
        return ", ".join(self.subject)

    def as_json(self) -> dict[str, Any]:
        winner = self.winner._asdict() if isinstance(self.winner, Tile) else self.winner
        refused = [refusal._asdict() for refusal in self.refused]
        return self.subject._asdict() | {"winner": winner, "gain": self.gain, "refused": refused, "note": self.note}


@dataclass
class Outcome:
    """What one run of the tuning has found."""

    file: Path
    remaining: int  # the contests that are left for the next run
    tiles: list[Finding[Tile]] = field(default_factory=list)
    backends: list[Finding[str]] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return {
            "tiles": [finding.as_json() for finding in self.tiles],
            "backends": [finding.as_json() for finding in self.backends],
            "remaining": self.remaining,
            "file": str(self.file),
        }


def tune(device: torch.device, announce: Callable[[str], None]) -> Outcome:
    """Hold the contests that earlier runs have left, or else all of them again, until the time is up."""
    deadline = monotonic() + TIME_LIMIT
    file = tunings.path(device)
    try:
        check_writable(file.parent)
    except InputError:
        raise InputError(
            f"The tunings cannot be kept in {file.parent}. Set XDG_CACHE_HOME to another folder."
        ) from None
    dispatch.resolve("triton", device)  # or the check of a GPU's first use would judge a candidate, and remember it
    kept = Tunings(dict(tunings.of(device).tiles), dict(tunings.of(device).fastest))
    decided = {*kept.tiles, *kept.fastest}
    every_contest = contests(device)
    waiting = [contest for contest in every_contest if contest.subject(device) not in decided] or every_contest
    outcome = Outcome(file, len(waiting))
    with torch.cuda.device(device):
        for index, contest in enumerate(waiting):
            if index and monotonic() > deadline:
                break
            announce(f"{index + 1}/{len(waiting)}: {', '.join(contest.subject(device))}")
            if index % COMPILED_TOGETHER == 0:
                _compile_ahead(waiting[index : index + COMPILED_TOGETHER], kept, device)
            try:
                if isinstance(contest, TileContest):
                    outcome.tiles.append(_hold_tile_contest(contest, kept, device))
                else:
                    outcome.backends.append(_hold_backend_contest(contest, kept, device))
            except BackendError:  # the GPU is lost, and the next run must not lose it in the same place
                _save(kept, outcome, device)
                raise
            _save(kept, outcome, device)
            outcome.remaining -= 1
    return outcome


def _save(kept: Tunings, outcome: Outcome, device: torch.device) -> None:
    """Write the tunings, and make this process read them again."""
    write_atomically(outcome.file, tunings.encode(kept, device))
    tunings.forget()
    plans.forget()


def _compile_ahead(coming: Sequence[Contest], kept: Tunings, device: torch.device) -> None:
    """Compile the kernels of the coming contests on all cores, since compiling is most of the time.

    Errors are ignored: what fails here fails again in its contest.
    """

    def collect_launches(case: Case, all_tried: Sequence[Tunings]) -> None:
        with suppress(torch.OutOfMemoryError):
            inputs = make_inputs(case, device)
            for tried in all_tried:
                with _in_force(tried), suppress(Exception):
                    bind(fslfast(inputs, "triton"), inputs)()

    def build(launch: plans.Launch) -> None:
        with torch.cuda.device(device), suppress(Exception):
            launch.compile()

    with plans.dry_run() as launches:
        for contest in coming:
            if isinstance(contest, TileContest):
                use = contest.subject(device)
                collect_launches(contest.case, [Tunings({use: tile}, {}) for tile in _tiles_to_try(use, device)])
            else:
                for case in contest.cases:
                    collect_launches(case, [kept])
    launch_by_variant = {launch.variant(): launch for launch in launches}
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(build, launch_by_variant.values()))


def _tiles_to_try(use: Use, device: torch.device) -> list[Tile]:
    return candidates(tiles.from_table(use, tiles.architecture(device)))


def _hold_tile_contest(contest: TileContest, kept: Tunings, device: torch.device) -> Finding[Tile]:
    """Put the winner into `kept`. Tiles are timed as CUDA graphs, since they change only the GPU's own time."""
    use = contest.subject(device)
    finding = Finding[Tile](use)
    tried = _tiles_to_try(use, device)
    kept.tiles.setdefault(use, None)  # a contest that cannot be held counts as done, and leaves an earlier winner
    with _noting_lack_of_memory(finding):
        calls = _admit_tiles(Trial(contest.case, device), use, tried, finding.refused)
        table_call = calls.pop(tried[0], None)
        if calls:
            seconds = dict(zip(calls, _times(list(calls.values()), device), strict=True))
            best = min(seconds, key=lambda tile: seconds[tile])
            if table_call:  # the best of several times is partly luck, so it is timed afresh beside the table's tile
                table_seconds, best_seconds = _times([table_call, calls[best]], device)
                finding.gain = table_seconds / best_seconds
            if finding.gain is None or finding.gain >= MARGIN:
                finding.winner = best
        elif table_call is None:
            finding.note = "no tile gave the right results"
        kept.tiles[use] = finding.winner
    return finding


def _admit_tiles(trial: Trial, use: Use, tried: Sequence[Tile], refused: list[Refusal]) -> dict[Tile, Call]:
    """Return the CUDA graph of each tile whose results are right. The first one that is tried is the table's.

    A graph outlives its plan: it has its own memory, and Triton keeps the kernels loaded.
    """
    calls: dict[Tile, Call] = {}
    max_error = float("inf")
    for tile in tried:
        name = f"{tile.queries} × {tile.rows}, {tile.warps} warps, {tile.stages} stages, fill {tile.fill}"
        with _in_force(Tunings({use: tile}, {})):
            row, call = _enter(trial, "triton", f"{', '.join(use)} with the tile {name}")[-1]
        if row.status == "too large" and tile == tried[0]:
            raise torch.OutOfMemoryError(row.note)
        if call is None or row.error is None:
            is_too_big = str(row.note).startswith("OutOfResources")
            refused.append(Refusal(name, "does not fit" if is_too_big else row.status, row.note))
        elif row.error > max_error:
            refused.append(Refusal(name, "mismatch", f"relative error {row.error:.1e}, over {max_error:.0e}"))
        else:
            calls[tile] = call
            if tile == tried[0]:  # the bench's tolerance is set by peers that round their scores, and is too kind
                max_error = 4 * row.error + 1e-5
    return calls


def _hold_backend_contest(contest: BackendContest, kept: Tunings, device: torch.device) -> Finding[str]:
    """Put the winner into `kept`. `blocked` must be the faster on average, both when it is called and as a graph."""
    size_class = contest.subject(device)
    finding = Finding[str](size_class)
    kept.fastest.setdefault(size_class, "triton")
    with _noting_lack_of_memory(finding), _in_force(kept):
        gains = [_gains_of_blocked(Trial(case, device), finding.refused) for case in contest.cases]
        if not finding.refused:
            called_gains, graph_gains = zip(*gains, strict=True)
            finding.gain = min(statistics.geometric_mean(called_gains), statistics.geometric_mean(graph_gains))
            finding.winner = "blocked" if finding.gain >= MARGIN else None
        kept.fastest[size_class] = finding.winner or "triton"
    return finding


def _gains_of_blocked(trial: Trial, refused: list[Refusal]) -> tuple[float, ...]:
    """Return the speed of `blocked` over Triton's, as calls and as graphs. It is empty if either is refused."""
    title = f"{trial.case.op}, {trial.case.pass_name}"
    entries = _enter(trial, "triton", f"triton in {title}") + _enter(trial, "blocked", f"blocked in {title}")
    if any(row.status == "too large" for row, _ in entries):
        raise torch.OutOfMemoryError(title)
    refused += [Refusal(f"{row.impl} in {title}", row.status, row.note) for row, call in entries if call is None]
    if refused:
        return ()
    triton, triton_graph, blocked, blocked_graph = _times([call for _, call in entries if call], trial.device)
    return triton / blocked, triton_graph / blocked_graph


def _enter(trial: Trial, backend: str, title: str) -> list[tuple[Row, Call | None]]:
    """Return a backend's plain call and its CUDA graph, each checked against float64."""
    entries = trial.enter(backend_contender(trial.case, backend))
    try:
        torch.cuda.synchronize(trial.device)
    except RuntimeError as error:  # after an illegal access, every CUDA call of the process fails
        cause = str(error).strip().partition("\n")[0]
        raise BackendError(
            f"This process can no longer use the GPU, after trying {title}: {cause}\n"
            "Please report that. What was found before is kept, and `fslfast bench --tune` goes on after this one."
        ) from error
    return entries


def _times(calls: Sequence[Call], device: torch.device) -> list[float]:
    return [timing.seconds for timing in time_interleaved(calls, device, SECONDS_EACH)]


@contextmanager
def _noting_lack_of_memory(finding: Finding[Any]) -> Iterator[None]:
    try:
        yield
    except (InputError, torch.OutOfMemoryError):  # a `Trial` that would not fit raises the first
        finding.note = "too little of the GPU's memory is free"


@contextmanager
def _in_force(tried: Tunings) -> Iterator[None]:
    """Make the kernels use these tunings in place of the stored ones."""
    plans.forget()
    try:
        with tunings.trying(tried):
            yield
    finally:
        plans.forget()
