"""`fslfast bench --tune` on the simulated GPU. The kernels really run and are checked, but every timing is made up."""

import json
import re
import warnings
from dataclasses import replace
from itertools import count

import pytest
import torch

pytest.importorskip("triton")

import triton

from fsl_cli import bench
from fsl_cli.main import main
from fsl_fast.bench import operations, tuning, tuning_cases
from fsl_fast.bench.cases import Case
from fsl_fast.bench.contenders import fslfast
from fsl_fast.bench.inputs import Inputs, bind, make_inputs
from fsl_fast.bench.timing import Timing
from fsl_fast.bench.tuning_cases import BackendContest, TileContest
from fsl_kernels import backends, first_use, ops, parity, tunings
from fsl_kernels.fused import gpu, plans, tiles
from fsl_kernels.size_classes import SizeClass
from fsl_kernels.tunings import Tile, Tunings, Use
from tests import simulated_gpu
from tests.simulated_gpu import GPU

BUILT_IN, SHORT, LONG = Tile(32, 32, 4, 2), Tile(32, 16, 4, 2), Tile(32, 64, 4, 2)
EPISODE = Case("matching_loss", support_size=16, query_size=20, dim=16, way=4)
FEW = replace(EPISODE, query_size=4)
LOSS, FEW_LOSS, BACKEND = TileContest("loss", EPISODE), TileContest("loss", FEW), BackendContest((EPISODE,))
USE, SIZE_CLASS = Use("loss", "float32", "episode", "short"), SizeClass("float32", "episode", "narrow")


def tile_of(arguments):
    """Return the tile of a launch that walks over scores, or None. A launch does not show `fill`."""
    names = ("QUERIES", "ROWS", "num_warps", "num_stages")
    return Tile(*map(arguments.get, names)) if arguments.keys() >= set(names) else None


class Card:
    """The simulated GPU, with made-up times that depend on the tile that a call has really launched."""

    def __init__(self, monkeypatch, capsys):
        self.contests, self.challengers = [LOSS], [LONG]
        self.seconds = {}  # by tile or by name, or by that and whether it is a graph; otherwise 1
        self.faults = {}  # by tile: what to do with the arguments after each of its launches
        self.launched, self._entered, self._capsys = [], {}, capsys
        launch, enter = gpu.launch, operations.Trial.enter

        def watched_launch(kernel, programs, device, **arguments):
            launch(kernel, programs, device, **arguments)
            if tile := tile_of(arguments):
                self.launched.append(tile)
                self.faults.get(tile, lambda _: None)(arguments)

        def watched_enter(trial, contender):
            self.launched.clear()
            entries = enter(trial, contender)
            who = self.launched[0] if self.launched else contender.name
            self._entered |= {call: (who, row.graphed) for row, call in entries}
            return entries

        monkeypatch.setattr(gpu, "launch", watched_launch)
        monkeypatch.setattr(operations.Trial, "enter", watched_enter)
        monkeypatch.setattr(tuning, "contests", lambda device: self.contests)
        monkeypatch.setattr(tuning, "candidates", lambda tile: [tile, *self.challengers])
        for module in (tuning, operations):
            monkeypatch.setattr(module, "time_interleaved", self.time)

    def time(self, calls, device, seconds):
        entries = [self._entered[call] for call in calls]
        return [Timing(self.seconds.get(entry, self.seconds.get(entry[0], 1.0)), None, 1) for entry in entries]

    def bench(self, *arguments):
        """Run the command, and return its exit code, its output and its messages."""
        with pytest.raises(SystemExit) as stopped:
            main(["bench", *map(str, arguments)])
        return stopped.value.code, *self._capsys.readouterr()

    def tune(self):
        code, out, err = self.bench("--tune", "--json")
        assert code == 0, err
        return json.loads(out)

    def used_by_a_new_process(self, case=EPISODE, backend="auto"):
        """Return the tile of the case's plan when only the file is left, or "blocked" if it has no plan."""
        tunings.forget()
        inputs = make_inputs(case, GPU)
        with plans.dry_run() as launches:
            bind(fslfast(inputs, backend), inputs)()
        return next(filter(None, (tile_of(launch.arguments) for launch in launches)), "blocked")


@pytest.fixture
def card(simulated, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(backends, "is_interpreted", lambda: False)  # or the command would refuse to time it
    monkeypatch.setattr(bench, "tune_process", lambda: None)
    monkeypatch.setattr(operations, "WARM_UP_CALLS", 0)
    monkeypatch.setattr(operations.memory, "peak_bytes", lambda call, device: 1000)
    monkeypatch.setattr(tiles, "from_table", lambda use, architecture: BUILT_IN)
    yield Card(monkeypatch, capsys)
    monkeypatch.undo()  # while the simulated GPU's own patches are still beneath these


def keep(kept):
    file = tunings.path(GPU)
    file.parent.mkdir(parents=True)
    file.write_bytes(tunings.encode(kept, GPU))
    return file


def raising(error):
    def fail(*_):
        raise error

    return fail


def test_the_fastest_tile_is_kept_and_used_for_its_own_size_only(card):
    card.challengers, card.seconds = [SHORT, LONG], {SHORT: 0.8, LONG: 0.5}
    assert card.used_by_a_new_process() == BUILT_IN
    result = card.tune()
    assert result["tiles"] == [USE._asdict() | {"winner": LONG._asdict(), "gain": 2, "refused": [], "note": None}]
    assert (result["backends"], result["remaining"], result["device"]) == ([], 0, "Simulated GPU")
    assert result["file"] == str(tunings.path(GPU))
    assert card.used_by_a_new_process() == LONG
    assert card.used_by_a_new_process(FEW) == BUILT_IN


def test_within_the_margin_the_built_in_tile_stays_and_replaces_an_earlier_winner(card):
    keep(Tunings({USE: SHORT}, {}))
    card.seconds = {LONG: 0.98}
    (finding,) = card.tune()["tiles"]
    assert (finding["winner"], finding["gain"]) == (None, pytest.approx(1 / 0.98))
    assert card.used_by_a_new_process() == BUILT_IN


def test_a_tile_that_was_fast_only_once_is_not_kept(card, monkeypatch):
    def lucky_once(*arguments):
        timings, card.seconds = card.time(*arguments), {}
        return timings

    card.seconds = {LONG: 0.5}
    monkeypatch.setattr(tuning, "time_interleaved", lucky_once)
    assert card.tune()["tiles"][0]["winner"] is None


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        (lambda arguments: arguments["parts"].mul_(2), "mismatch"),
        (lambda arguments: arguments["parts"][::2].add_(4e-4), "mismatch"),  # within the bench's own tolerance
        (raising(RuntimeError("ptxas failed")), "failed"),
        (raising(triton.runtime.OutOfResources(2, 1, "shared memory")), "does not fit"),
    ],
    ids=["wrong", "slightly wrong", "no build", "too big"],
)
def test_a_faulty_tile_is_refused_though_it_is_the_fastest(card, fault, status):
    card.seconds, card.faults = {LONG: 0.1}, {LONG: fault}
    (finding,) = card.tune()["tiles"]
    assert [(x["candidate"][:7], x["status"]) for x in finding["refused"]] == [("32 × 64", status)]
    assert card.used_by_a_new_process() == BUILT_IN


def test_a_right_tile_replaces_a_wrong_built_in_one_though_it_is_slower(card):
    card.seconds, card.faults = {LONG: 2}, {BUILT_IN: lambda arguments: arguments["parts"].mul_(2)}
    assert card.tune()["tiles"][0]["gain"] is None
    assert card.used_by_a_new_process() == LONG


def test_auto_takes_blocked_in_the_size_class_that_it_wins_and_nowhere_else(card):
    card.contests, card.seconds = [BACKEND], {"blocked": 0.5}
    expected = SIZE_CLASS._asdict() | {"winner": "blocked", "gain": pytest.approx(2), "refused": [], "note": None}
    assert card.tune()["backends"] == [expected]
    for case in (EPISODE, replace(EPISODE, op="nearest"), replace(EPISODE, op="nca_loss", support_size=20)):
        assert card.used_by_a_new_process(case) == "blocked"
    assert card.used_by_a_new_process(backend="triton") == BUILT_IN
    for change in ({"query_size": 4}, {"dtype": "float16"}, {"dim": 80}, {"op": "proto_loss"}):
        assert card.used_by_a_new_process(replace(EPISODE, **change)) == BUILT_IN, change


@pytest.mark.parametrize("seconds", [(0.98, 0.98), (0.5, 2), (2, 0.5)], ids=["margin", "only called", "only graphed"])
def test_blocked_must_win_clearly_both_called_and_as_a_graph(card, seconds):
    keep(Tunings({}, {SIZE_CLASS: "blocked"}))
    card.contests, card.seconds = [BACKEND], {("blocked", False): seconds[0], ("blocked", True): seconds[1]}
    assert card.tune()["backends"][0]["gain"] == pytest.approx(1 / max(seconds))
    assert card.used_by_a_new_process() == BUILT_IN


def test_a_wrong_blocked_does_not_win(card, monkeypatch):
    right = ops.matching_loss
    monkeypatch.setattr(ops, "matching_loss", lambda *x, **y: right(*x, **y) + (y["backend"] == "blocked"))
    card.contests, card.seconds = [BACKEND], {"blocked": 0.5}
    assert [refusal["status"] for refusal in card.tune()["backends"][0]["refused"]] == ["mismatch"]
    assert card.used_by_a_new_process() == BUILT_IN


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[:40], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace("64", "65"), "damaged"),
        (lambda text: text.replace("64", "64.0"), "damaged"),
        (lambda text: text.replace(" short", ""), "damaged"),
        (lambda text: text.replace("blocked", "native"), "damaged"),
        (lambda text: text.replace("Simulated", "Another"), "another GPU"),
        (lambda text: text.replace('"record": "', '"record": "0'), "other versions"),
    ],
    ids=["cut", "empty", "list", "side", "float", "use", "backend", "card", "source"],
)
def test_a_damaged_or_foreign_file_is_ignored_with_one_message(card, damage, reason):
    file = keep(Tunings({USE: LONG}, {SIZE_CLASS: "blocked"}))
    file.write_text(damage(file.read_text()))
    with pytest.warns(UserWarning, match=f"Ignoring the tunings in .*{reason}.*--tune") as messages:
        assert card.used_by_a_new_process() == BUILT_IN
    assert len(messages) == 1


def test_tuning_replaces_a_damaged_file(card):
    keep(tunings.NONE).write_bytes(b"\xff\x00")
    card.seconds = {LONG: 0.5}
    code, _, err = card.bench("--tune")
    assert code == 0 and err.count("Ignoring the tunings") == 1
    assert card.used_by_a_new_process() == LONG


@pytest.mark.parametrize(
    ("owner", "name", "other"),
    [(torch.cuda, "get_device_name", lambda _: "Another"), (torch, "__version__", "9"), (triton, "__version__", "9")],
    ids=["card", "torch", "triton"],
)
def test_another_card_or_version_does_not_see_the_tunings(card, monkeypatch, owner, name, other):
    keep(Tunings({USE: LONG}, {}))
    assert card.used_by_a_new_process() == LONG
    monkeypatch.setattr(owner, name, other)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert card.used_by_a_new_process() == BUILT_IN


def test_a_run_stops_at_the_time_limit_and_the_next_goes_on(card, monkeypatch):
    def held():
        result = card.tune()
        return [finding["size"] for finding in result["tiles"]], len(result["backends"]), result["remaining"]

    clock = count(step=0.6 * tuning.TIME_LIMIT)
    monkeypatch.setattr(tuning, "monotonic", lambda: next(clock))
    card.contests, card.seconds = [LOSS, FEW_LOSS, BACKEND], {LONG: 0.5}
    assert held() == (["episode", "few"], 0, 1)
    assert held() == ([], 1, 0)
    assert card.used_by_a_new_process() == LONG
    monkeypatch.setattr(tuning, "TIME_LIMIT", 0)
    code, out, _ = card.bench("--tune")  # nothing was left, so this starts afresh
    assert code == 0 and "1 of the 1 kernels" in out and "The time ran out with 2 still to tune" in out


def test_ctrl_c_keeps_the_finished_contests_and_leaves_no_candidate_in_force(card):
    def interrupt(arguments):
        if arguments["queries"] == FEW.queries:
            raise KeyboardInterrupt

    card.contests, card.seconds, card.faults = [LOSS, FEW_LOSS], {LONG: 0.5}, {BUILT_IN: interrupt}
    assert card.bench("--tune")[0] == 130
    assert tunings.of(GPU) == Tunings({USE: LONG}, {})


def test_a_tile_that_loses_the_gpu_is_named_and_the_next_run_passes_it(card, monkeypatch):
    def crash(_):
        monkeypatch.setattr(torch.cuda, "synchronize", lost := raising(torch.AcceleratorError("illegal access")))
        lost()

    synchronize = torch.cuda.synchronize
    card.contests, card.faults = [LOSS, BACKEND], {LONG: crash}
    code, _, err = card.bench("--tune")
    assert code == 1 and "tile 32 × 64" in err and "illegal access" in err
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    result = card.tune()
    assert (result["tiles"], len(result["backends"])) == ([], 1)


@pytest.mark.parametrize(("free", "reported"), [(0, False), (1000, True), (40_000, True)])
def test_too_little_memory_is_said_and_leaves_earlier_winners(card, free, reported):
    keep(earlier := Tunings({USE: LONG}, {SIZE_CLASS: "blocked"}))
    card.contests = [LOSS, BACKEND]
    with simulated_gpu.memory.limited(free, reported=reported):
        code, out, _ = card.bench("--tune")
    assert code == 0 and out.count("too little of the GPU's memory") == 2
    assert tunings.of(GPU) == earlier


def test_the_first_use_check_judges_no_candidate(card, monkeypatch):
    checked_with = []
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(parity, "disagreement", lambda backend, device: checked_with.append(tunings.of(device)))
    card.contests = [BACKEND]
    tuning.tune(GPU, lambda _: None)  # the command would have made the check on its own account
    assert len(checked_with) == 1 and checked_with[0] is tunings.NONE


def test_a_fallback_to_the_table_in_one_thread_is_no_trial_for_another():
    with tunings.trying(tunings.NONE):
        assert not tunings.is_on_trial()
    with tunings.trying(Tunings({}, {})):
        assert tunings.is_on_trial()


def test_each_candidate_is_compiled_once_before_any_runs(card, monkeypatch):
    built = []
    monkeypatch.setattr(gpu, "compile_launcher", lambda *_, **x: built.append((tile_of(x), len(card.launched))))
    card.tune()
    assert sorted(entry for entry in built if entry[0]) == [(BUILT_IN, 0), (LONG, 0)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "cpu"], "needs an NVIDIA GPU"),
        (["--dim", 8], "--dim"),
        (["--case", "large"], "--case"),
        (["--backend", "blocked"], "--backend"),
        (["train"], "--tune"),
    ],
)
def test_tuning_is_refused_on_a_cpu_and_with_other_flags(card, arguments, message):
    code, out, err = card.bench("--tune", *arguments)
    assert code != 0 and out == "" and message in err
    assert not tunings.path(GPU).exists()


def test_tuning_is_refused_in_the_interpreter_and_where_nothing_can_be_kept(card, monkeypatch, tmp_path):
    (tmp_path / "fslfast").touch()
    code, _, err = card.bench("--tune")
    assert code == 1 and "XDG_CACHE_HOME" in err and not card.launched
    monkeypatch.setattr(backends, "is_interpreted", lambda: True)
    code, _, err = card.bench("--tune")
    assert code == 1 and "TRITON_INTERPRET" in err


def test_the_report_shows_winners_and_refusals(card):
    card.contests, card.seconds = [LOSS, BACKEND], {SHORT: 0.8, "blocked": 0.4}
    card.challengers, card.faults = [LONG, SHORT], {LONG: raising(RuntimeError("ptxas failed"))}
    code, out, _ = card.bench("--tune", "--device", "cuda:0")
    assert code == 0
    assert re.search(r"loss, float32, episode, short +32 × 16 +4 +2 +2 +1\.25×", out)
    assert re.search(r"float32, episode, narrow +2\.00× +blocked", out)  # it met the tile that had just won
    assert "32 × 64, 4 warps, 2 stages, fill 2: failed\n  RuntimeError: ptxas failed" in out
    assert str(tunings.path(GPU)) in out and "complete" in out


SMALL = ["--support-size", 16, "--query-size", 20, "--dim", 16, "--way", 4, "--dtype", "float32"]


def test_the_summary_shows_each_row_as_a_graph_too(card):
    card.seconds = {(BUILT_IN, False): 0.004, (BUILT_IN, True): 0.001, "eager": 0.008, ("sdpa", True): 0.003}
    code, out, _ = card.bench("--op", "matching_loss", *SMALL)
    called, graphed = "4.00 eager 8.00 2.0× 1.0 kB 1.0 kB", "as a graph 1.00 sdpa 3.00 3.0×"
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert (code, lines[3:7]) == (0, [f"matching_loss {called}", graphed, f"+ backward {called}", graphed])
    assert "CUDA graph" in out and out.endswith("triton backend\n") and max(map(len, out.splitlines())) <= 80


def test_the_summary_times_the_backend_that_auto_takes(card):
    keep(Tunings({}, {SIZE_CLASS: "blocked"}))
    assert card.bench("--op", "nearest", *SMALL)[1].endswith("; blocked backend\n")
    assert card.bench("--op", "nearest", "--prepared", *SMALL)[1].endswith("; triton backend\n")


def test_every_size_class_has_one_contest_after_those_of_its_tiles(simulated):
    contests = tuning_cases.contests(GPU)
    subjects = [contest.subject(GPU) for contest in contests]
    assert len(set(subjects)) == len(subjects)
    assert sum(isinstance(subject, SizeClass) for subject in subjects) == 2 * 3 * 2
    for index, contest in enumerate(contests):
        if isinstance(contest, BackendContest):
            assert {BackendContest((case,)).subject(GPU) for case in contest.cases} == {subjects[index]}
            assert not [x for x in contests[index:] if isinstance(x, TileContest) and x.case in contest.cases]


@pytest.mark.parametrize("capability", [75, 86, 90])
def test_every_contest_launches_the_tile_under_trial(monkeypatch, capability):
    """The cases have their real sizes, on meta tensors."""
    meta, launched = torch.device("meta"), []
    monkeypatch.setattr(gpu, "launch", lambda *_, **arguments: launched.append(tile_of(arguments)))
    monkeypatch.setattr(gpu, "describe", lambda device: gpu.Properties(capability, 132))
    monkeypatch.setitem(backends.TABLE, "triton", backends.TABLE["triton"]._replace(why_not=lambda *_: None))
    monkeypatch.setattr(tuning_cases, "default_dtype", lambda device: "bfloat16" if capability >= 80 else "float16")
    monkeypatch.setattr(tiles, "TABLE", [(*row, tile._replace(stages=2)) for *row, tile in tiles.TABLE])
    marked = Tile(64, 64, 4, 5)

    def on_meta(case):
        batch, dtype = (case.episodes,) * (case.episodes > 1), getattr(torch, case.dtype)
        query, support = (torch.empty(*batch, n, case.dim, dtype=dtype) for n in (case.queries, case.support_size))
        labels, targets = (torch.empty(size, dtype=torch.int64) for size in (case.support_size, query.shape[:-1]))
        return Inputs(
            case, query, support, labels, targets, None if case.is_loss else torch.empty(len(query), case.way)
        )

    for contest in tuning_cases.contests(meta):
        if isinstance(contest, TileContest):
            launched.clear()
            with meta, tuning._in_force(Tunings({contest.subject(meta): marked}, {})):
                inputs = on_meta(contest.case)
                bind(fslfast(inputs, "triton"), inputs)()
            assert marked in launched, contest


def test_the_candidates_start_with_the_built_in_tile_and_can_all_be_kept():
    for tile in (Tile(16, 16, 4, 1, 1), BUILT_IN, Tile(128, 128, 8, 5, 16)):
        first, *others = tuning_cases.candidates(tile)
        assert first == tile and tile not in others
        assert len(set(others)) == len(others) >= 3 and all(map(Tile.is_valid, others))
