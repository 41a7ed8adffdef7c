"""`fslfast bench --tune`: times tiles on the user's GPU, and keeps the winners for that card and those versions."""

import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import torch

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import check_writable, write_atomically
from fsl_fast.bench.contenders import Contender, fslfast, lean_bytes
from fsl_fast.bench.inputs import Call, bind
from fsl_fast.bench.operations import Row, Trial
from fsl_fast.bench.timing import time_interleaved
from fsl_fast.bench.tuning_cases import Group, candidates, groups, use_of
from fsl_kernels import dispatch, tunings
from fsl_kernels.fused import plans, tiles
from fsl_kernels.tunings import Tile, Tunings, Use

TIME_LIMIT = 120.0  # seconds, after which no further group is begun
SECONDS_EACH = 0.03
MARGIN = 1.03  # a challenger must be this much faster, or the difference may be noise


@dataclass(frozen=True)
class Finding:
    """The outcome of one contest."""

    subject: str
    winner: str  # a tile, a backend, or why there is none
    gain: float | None  # the speed of the winner over that of the table's tile, or of Triton
    refused: tuple[str, ...] = ()  # the candidates that failed or gave wrong results, each with its reason


@dataclass(frozen=True)
class Outcome:
    findings: list[Finding]
    untuned: int  # the size classes that no run has reached yet
    file: str


def tune(device: torch.device, announce: Callable[[str], None]) -> Outcome:
    """Tune until the time is up, and save after each group.

    Groups that an earlier run did not reach come first, so that another run goes on where that one stopped.
    """
    dispatch.resolve("triton", device)  # or the check of a GPU's first use would judge a candidate, and remember it
    file, deadline = tunings.path(device), time.monotonic() + TIME_LIMIT
    check_writable(file.parent)
    kept = Tunings(dict(tunings.of(device).tiles), dict(tunings.of(device).fastest))
    all_groups, findings = groups(device), []
    with torch.cuda.device(device):
        for group in sorted(all_groups, key=lambda group: group.size_class in kept.fastest):
            if time.monotonic() > deadline:
                break
            announce(", ".join(group.size_class))
            subject = _backend_subject(group)
            try:
                findings += _tune_group(group, kept, device)
            except (InputError, torch.OutOfMemoryError):
                findings.append(Finding(subject, "too little free memory", None))
                continue
            write_atomically(file, tunings.encode(kept, device))
    tunings.forget()
    plans.forget()
    return Outcome(findings, sum(group.size_class not in kept.fastest for group in all_groups), str(file))


def _tune_group(group: Group, kept: Tunings, device: torch.device) -> list[Finding]:
    """Put the group's winners into `kept`."""
    trials = {
        case: Trial(case, device) for case in dict.fromkeys([*(case for _, case in group.kernels), *group.rivalry])
    }
    contests = []
    for kernel, case in group.kernels:
        use = use_of(kernel, case, device)
        contests.append((use, trials[case], candidates(tiles.from_table(use, tiles.architecture(device)))))
    _compile_ahead(contests, device)
    findings = [_tile_contest(use, trial, tried, kept) for use, trial, tried in contests]
    return [*findings, _backend_contest(group, [trials[case] for case in group.rivalry], kept)]


def _compile_ahead(contests: list[tuple[Use, Trial, list[Tile]]], device: torch.device) -> None:
    """Compiling is most of the time, so it is done on all cores. What fails here fails again in its contest."""
    with plans.rehearsal() as launches:
        for use, trial, tried in contests:
            for tile in tried:
                with _in_force(Tunings({use: tile}, {})):
                    bind(fslfast(trial.inputs, "triton"), trial.inputs)()

    def build(launch: plans.Launch) -> None:
        with torch.cuda.device(device), suppress(Exception):
            launch.compile()

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, {launch.variant(): launch for launch in launches}.values()))


def _tile_contest(use: Use, trial: Trial, tried: list[Tile], kept: Tunings) -> Finding:
    """The first tile is the table's. They are timed as CUDA graphs, since a tile changes only the GPU's own time."""
    calls: dict[Tile, Call] = {}
    refused, most_error = [], math.inf
    for tile in tried:
        with _in_force(Tunings({use: tile}, {})):
            row, call = _enter(trial, "triton")[-1]
        if call is None or row.error is None:
            refused.append(f"{describe_tile(tile)}: {row.status} ({row.note})")
        elif row.error > most_error:
            refused.append(f"{describe_tile(tile)}: mismatch (relative error {row.error:.1e}, over {most_error:.0e})")
        else:
            calls[tile] = call
            if tile == tried[0]:  # the bench's tolerance is set by peers that round their scores, and is too kind
                most_error = 4 * row.error + 1e-5
    subject = " ".join(use)
    kept.tiles.pop(use, None)
    if not calls:
        return Finding(subject, "no tile ran", None, tuple(refused))
    seconds = dict(zip(calls, _times(list(calls.values()), trial.device), strict=True))
    best, of_table = min(seconds, key=seconds.__getitem__), seconds.get(tried[0])
    if of_table is not None and of_table < MARGIN * seconds[best]:
        best = tried[0]
    else:
        kept.tiles[use] = best
    return Finding(subject, describe_tile(best), None if of_table is None else of_table / seconds[best], tuple(refused))


def _backend_contest(group: Group, trials: list[Trial], kept: Tunings) -> Finding:
    """`blocked` takes the size class if it is the faster over its cases, both when it is called and as a CUDA graph."""
    subject, log_gains, refused = _backend_subject(group), [0.0, 0.0], []
    with _in_force(kept):
        for trial in trials:
            entries = [*_enter(trial, "triton"), *_enter(trial, "blocked")]
            refused += [f"{row.impl}: {row.status} ({row.note})" for row, call in entries if call is None]
            if refused:
                break
            seconds = _times([call for _, call in entries if call], trial.device)
            for form in range(2):
                log_gains[form] += math.log(seconds[form] / seconds[2 + form]) / len(trials)
    gain = math.exp(min(log_gains))
    if refused or gain < MARGIN:
        kept.fastest[group.size_class] = "triton"
        return Finding(subject, "triton", None if refused else 1.0, tuple(refused))
    kept.fastest[group.size_class] = "blocked"
    return Finding(subject, "blocked", gain)


def _backend_subject(group: Group) -> str:
    return " ".join(["backend", *group.size_class])


def _enter(trial: Trial, backend: str) -> list[tuple[Row, Call | None]]:
    """A backend's plain call and its CUDA graph, each checked against float64."""
    return trial.enter(Contender(backend, "fslfast", partial(fslfast, backend=backend), lean_bytes(trial.case)))


def _times(calls: list[Call], device: torch.device) -> list[float]:
    return [timing.seconds for timing in time_interleaved(calls, device, SECONDS_EACH)]


@contextmanager
def _in_force(tried: Tunings) -> Iterator[None]:
    plans.forget()
    try:
        with tunings.trying(tried):
            yield
    finally:
        plans.forget()


def describe_tile(tile: Tile) -> str:
    return f"{tile.queries} × {tile.rows}, {tile.warps}w {tile.stages}s {tile.fill}f"
