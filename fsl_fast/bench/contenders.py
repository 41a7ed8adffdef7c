"""Who runs a case: fslfast's backends, the peers and the limits, each with a bound on the memory that it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from fsl_fast._utils.errors import InputError
from fsl_fast.bench import optional_peers, peers
from fsl_fast.bench.cases import COSINE_SCALE, Case
from fsl_fast.bench.inputs import Inputs, Operation
from fsl_kernels import backends, dispatch, ops
from fsl_kernels.blocked import blocks, products


@dataclass(frozen=True)
class Contender:
    name: str
    kind: Literal["fslfast", "peer", "limit"]
    build: Callable[[Inputs], Operation]
    needed_bytes: int  # an estimate from above, of what it keeps and what a call takes
    why_not: str | None = None
    in_pytorch: bool = True  # so that its memory can be measured, and its launches captured


def contenders(case: Case, device: torch.device, backend: str = "auto", *, slow_peers: bool = False) -> list[Contender]:
    copies, lean = 2 if case.gradients else 1, lean_bytes(case)
    matrix, table = 4 * copies * case.scores, 4 * case.support_size * case.way
    found = [own_contender(case, name) for name in timed_backends(device, backend)]

    def peer(name: str, build: Callable[[Inputs], Operation], needed: int, **options: Any) -> None:
        found.append(Contender(name, "peer", build, lean + needed, **options))

    peer("eager", peers.eager, 3 * matrix)
    peer("broadcast", peers.broadcast, 3 * matrix * (case.dim + 1))
    if case.op != "nearest":
        peer("one-hot", peers.one_hot, 3 * matrix + 3 * table)
    if case.op not in ("nearest", "nca_loss"):  # attention has no top-k, and its fast kernels cannot skip a diagonal
        # On a CPU, values of another width than the keys take the unfused path.
        peer("sdpa", peers.attention, 3 * table + (4 * matrix if device.type == "cpu" or case.is_proto else 0))
    if case.op.startswith("matching"):
        padded = 4 * case.episodes * (case.queries + case.support_size) * (max(case.way, case.dim) + 8)
        peer("sdpa-padded", partial(peers.attention, padded=True), 2 * copies * padded + min(4 * matrix, 2**27))
    if slow_peers:
        peer("compile", peers.compiled, 3 * matrix)
        if case.op in ("matching_loss", "nca_loss"):
            peer("compile-masked", peers.compiled_masked, 3 * matrix)
        if case.op != "nca_loss":
            why_not = optional_peers.why_not_keops(case)
            peer("keops", optional_peers.keops, 2 * case.episodes * table, why_not=why_not, in_pytorch=False)
        if case.op == "nearest":
            why_not = optional_peers.why_not_faiss(case, device)
            peer("faiss", optional_peers.faiss_index, 0, why_not=why_not, in_pytorch=False)
    if case.is_cosine and not case.gradients:
        found.append(Contender("matmul", "limit", _product, matrix))
        found.append(Contender("matmul-transposed", "limit", partial(_product, transposed=True), matrix))
        like, dtype = torch.empty(0, device=device), getattr(torch, case.dtype)
        if case.episodes == 1 and products.suits_onednn(like, dtype, case.scores * case.dim):
            found.append(Contender("matmul-onednn", "limit", _onednn_product, matrix))
        found.append(Contender("copy", "limit", _copy, 4 * case.episodes * case.support_size * case.dim))
        found.append(Contender("read", "limit", lambda _: lambda _, support: support.sum(), lean))
    return found


def own_contender(case: Case, backend: str) -> Contender:
    """Enter one of fslfast's backends."""
    matrix = 4 * (2 if case.gradients else 1) * case.scores
    for_scores = 12 * matrix if backends.TABLE[backend].is_reference else min(8 * matrix, 2**29)
    return Contender(backend, "fslfast", partial(fslfast, backend=backend), lean_bytes(case) + for_scores)


def backend_for(case: Case, device: torch.device, backend: str) -> str:
    """Name the backend that a user's call would take. On a tuned GPU, that of "auto" depends on the size."""
    if case.is_proto or case.prepared:
        return dispatch.resolve(backend, device)
    row = torch.empty(case.dim, dtype=getattr(torch, case.dtype), device=device)
    return dispatch.resolve_by_size(backend, row.expand(case.queries, -1), row.expand(case.support_size, -1))


def lean_bytes(case: Case) -> int:
    """A bound on the memory of a contender that stores no scores."""
    rows = 4 * case.episodes * (4 * (case.queries + case.support_size) * case.dim + 8 * case.queries * case.way)
    return (2 if case.gradients else 1) * (rows + 64 * case.episodes * case.support_size)


def timed_backends(device: torch.device, backend: str) -> list[str]:
    """With "auto", all that really run on the device, starting with the one that it chooses."""
    chosen = dispatch.resolve(backend, device)
    if chosen == "triton" and backends.is_interpreted():
        raise InputError(
            "Triton is in its interpreter, whose timings say nothing about speed. "
            "Unset TRITON_INTERPRET and use a GPU, or use --backend auto."
        )
    return list(dict.fromkeys([chosen, "blocked", "reference"])) if backend == "auto" else [chosen]


def fslfast(inputs: Inputs, backend: str) -> Operation:
    """The public operations, as a user calls them."""
    case, labels, targets, way = inputs.case, inputs.labels, inputs.targets, inputs.case.way
    if case.prepared:
        prepared = ops.prepare(inputs.support, labels, way, backend=backend)
        if case.op == "nearest":
            return lambda query, _: prepared.nearest(query, case.neighbours)
        return lambda query, _: prepared.log_probs(query, COSINE_SCALE)
    operations: dict[str, Operation] = {
        "matching_log_probs": lambda query, support: ops.matching_log_probs(
            query, support, labels, way, scale=COSINE_SCALE, backend=backend
        ),
        "matching_loss": lambda query, support: ops.matching_loss(
            query, support, labels, targets, scale=COSINE_SCALE, backend=backend
        ),
        "proto_log_probs": lambda query, support: ops.proto_log_probs(query, support, labels, way, backend=backend),
        "proto_loss": lambda query, support: ops.proto_loss(query, support, labels, targets, way, backend=backend),
        "nca_loss": lambda _, support: ops.nca_loss(support, labels, backend=backend),
        "nearest": lambda query, support: ops.nearest(query, support, case.neighbours, backend=backend),
    }
    return operations[case.op]


def _product(inputs: Inputs, *, transposed: bool = False) -> Operation:
    """Either layout may be the faster one, and the limit is the faster."""
    left, right = (inputs.support, inputs.query) if transposed else (inputs.query, inputs.support)
    out = left.new_empty(*left.shape[:-1], right.shape[-2])
    return lambda *_: torch.matmul(left, right.mT, out=out)


def _onednn_product(inputs: Inputs) -> Operation:
    """Where the blocked backend has a faster product than `torch.matmul`, its limit is that one, block by block."""
    query, parts = inputs.query.T, inputs.support.split(max(blocks.CPU_BLOCK // inputs.case.queries, 1))

    def operation(*_: torch.Tensor) -> torch.Tensor:
        for part in parts:
            scores = products.onednn_product(part, query)
        return scores

    return operation


def _copy(inputs: Inputs) -> Operation:
    out = torch.empty_like(inputs.support)
    return lambda _, support: out.copy_(support)
