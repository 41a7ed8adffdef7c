from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from fsl_fast._utils.errors import InputError
from fsl_fast.bench import memory, peers, timing
from fsl_fast.bench.cases import GROUPS, OPERATIONS, Case, both_passes, named_cases
from fsl_fast.bench.contenders import Contender, contenders
from fsl_fast.bench.operations import Row, Trial, _with_ratios, run_case

CPU = torch.device("cpu")
SMALL = Case("matching_loss", support_size=40, query_size=12, dim=10, way=5)
BACKWARD = replace(SMALL, gradients=("query", "support"))
VARIANTS = [{"op": op, **change} for op in OPERATIONS for change in ({}, {"episodes": 3}, {"dtype": "bfloat16"})] + [
    {"op": op, "prepared": True} for op in ("matching_log_probs", "nearest")
]


def admitted(case, entrants, device=CPU):
    trial = Trial(case, device)
    return [row for contender in entrants for row, _ in trial.enter(contender)]


def altered(change):
    """The eager peer, with `change(operation, query, support)` in place of its call."""

    def build(inputs):
        operation = peers.eager(inputs)
        return lambda query, support: change(operation, query, support)

    return Contender("altered", "peer", build, 0)


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: "-".join(map(str, variant.values())))
def test_every_contender_agrees(variant):
    for case in both_passes(replace(SMALL, **variant)):
        rows = admitted(case, contenders(case, CPU))
        assert {"native", "blocked", "reference", "eager", "broadcast"} <= {row.impl for row in rows}
        assert [(row.impl, row.note) for row in rows if row.status != "ok"] == []


@pytest.mark.parametrize("prepared", [False, True])
def test_faiss_agrees(prepared):
    pytest.importorskip("faiss")
    case = replace(SMALL, op="nearest", prepared=prepared)
    entrants = [entrant for entrant in contenders(case, CPU, slow_peers=True) if entrant.name == "faiss"]
    assert [row.status for row in admitted(case, entrants)] == ["ok"]


@pytest.mark.parametrize("op", ["matching_loss", "nca_loss"])
def test_the_masked_loss_agrees(op, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # its formula, without the compiler's wait
    case = both_passes(replace(SMALL, op=op))[1]
    assert admitted(case, [Contender("masked", "peer", peers.compiled_masked, 0)])[0].status == "ok"


@pytest.mark.parametrize(
    ("case", "change"),
    [
        (SMALL, lambda operation, query, support: operation(query, support) * 1.01),
        (SMALL, lambda operation, query, support: operation(query, support) * torch.nan),
        (SMALL, lambda operation, query, support: operation(query, support)[None]),
        (BACKWARD, lambda operation, query, support: operation(query, (support + support.detach()) / 2)),
        (BACKWARD, lambda operation, query, support: operation((query + query.detach()) / 2, support)),
        (replace(SMALL, op="proto_log_probs"), lambda operation, query, support: operation(query, support).roll(1, -1)),
        (replace(SMALL, op="nearest"), lambda operation, query, support: operation(query, support.flip(0))),
    ],
    ids=["value", "nan", "shape", "support gradient", "query gradient", "classes", "indices"],
)
def test_a_wrong_peer_is_reported_and_not_timed(case, change):
    right, wrong = run_case(case, [altered(lambda call, *rows: call(*rows)), altered(change)], CPU, seconds=0.001)
    assert (right.status, right.versus_best_peer) == ("ok", 1)
    assert (wrong.status, wrong.timing) == ("mismatch", None)


def test_a_peer_that_fails_or_cannot_fit_costs_only_its_row():
    def refuse(_):
        raise RuntimeError("no compiler\nand more")

    entrants = [Contender("huge", "peer", refuse, 2**60), Contender("broken", "peer", refuse, 0)]
    rows = run_case(SMALL, entrants + contenders(SMALL, CPU, "blocked")[:1], CPU, seconds=0.001)
    assert [row.status for row in rows] == ["too large", "failed", "ok"]
    assert rows[1].note == "RuntimeError: no compiler"


def test_a_case_that_cannot_fit_is_refused_before_it_allocates():
    with pytest.raises(InputError, match="Lower --support-size"):
        Trial(replace(SMALL, support_size=2 * 10**9, dim=10**4), CPU)


@pytest.mark.parametrize("op", OPERATIONS)
def test_estimates_bound_the_measured_memory(op):
    for case in both_passes(Case(op, support_size=600, query_size=400, dim=4, way=10 if "proto" not in op else 300)):
        entrants = contenders(case, CPU)
        for contender, row in zip(entrants, admitted(case, entrants), strict=True):
            assert row.peak_bytes <= contender.needed_bytes, contender.name


def test_peak_memory_counts_what_is_held_at_once():
    def call():
        torch.empty(3000, dtype=torch.uint8)
        return torch.empty(2000, dtype=torch.uint8), torch.empty(2000, dtype=torch.uint8)

    assert memory.peak_bytes(call, CPU) == 4000
    assert memory.peak_bytes(lambda: None, CPU) == 0


def test_calls_take_turns_and_slow_ones_sit_out(monkeypatch):
    turns, costs = [], {"fast": 0.001, "slow": 0.9, "slowest": 50}

    def pretend(call, count, device):
        turns.append(call())
        return costs[turns[-1]]

    monkeypatch.setattr(timing, "time_calls", pretend)
    found = timing.time_interleaved([lambda name=name: name for name in costs], CPU, seconds=1)
    assert [(one.seconds, one.samples) for one in found] == [(0.001, timing.ROUNDS), (0.9, 3), (50, 1)]
    indices = [index for index, name in enumerate(turns) if name == "slow"]
    assert all("fast" in turns[start:end] for start, end in pairwise(indices[1:]))


def test_graphed_is_compared_with_graphed_and_limits_are_no_peers():
    def row(impl, kind, graphed, seconds):
        return Row(SMALL, impl, kind, graphed, timing=timing.Timing(seconds, None, 1))

    ours = [row("triton", "fslfast", False, 10), row("triton", "fslfast", True, 1)]
    others = [row("eager", "peer", False, 40), row("eager", "peer", True, 8), row("sdpa", "peer", True, 3)]
    plain, graphed, *_ = _with_ratios([*ours, *others, row("copy", "limit", True, 0.1)])
    assert (plain.versus_eager, plain.versus_best_peer) == (4, 4)
    assert (graphed.versus_eager, graphed.versus_best_peer) == (8, 3)


def test_named_cases_are_all_different():
    cases = [case for group in GROUPS for case in named_cases(group, "float32")]
    assert len(set(cases)) == len(cases)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
def test_graphs_replay_the_same_results():
    device = torch.device("cuda", 0)
    rows = run_case(BACKWARD, contenders(BACKWARD, device), device, seconds=0.01)
    assert all(row.timing for row in rows if row.impl in ("triton", "eager")), rows
    assert sum(row.graphed for row in rows if row.impl in ("triton", "eager")) == 2
