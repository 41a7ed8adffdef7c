"""The implementations of a case: fslfast's backends, the peers and the limits, each with a bound on its memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from fsl_fast._utils.errors import InputError
from fsl_fast.bench import optional_peers, peers
from fsl_fast.bench.cases import COSINE_SCALE, Case
from fsl_fast.bench.inputs import Inputs, Operation
from fsl_kernels import backends, dispatch, ops
from fsl_kernels.blocked import blocks, products


@dataclass(frozen=True)
class Contender:
    """One implementation of a case. A limit does only a part of the work, and so bounds the speed of the others."""

    name: str
    kind: Literal["fslfast", "peer", "limit"]
    build: Callable[[Inputs], Operation]
    needed_bytes: int  # an estimate from above, of what it keeps and what a call takes
    why_not: str | None = None  # why it cannot run here
    in_pytorch: bool = True  # so that its memory can be measured, and its launches captured


def contenders(case: Case, device: torch.device, backend: str = "auto", *, slow_peers: bool = False) -> list[Contender]:
    """Return the implementations of a case: fslfast's backends, then the peers, then the limits."""
    entrants = [backend_contender(case, name) for name in timed_backends(device, backend)]
    entrants += _quick_peers(case, device)
    if slow_peers:
        entrants += _slow_peers(case, device)
    if case.is_cosine and not case.gradients:
        entrants += _limits(case, device)
    return entrants


def backend_contender(case: Case, backend: str) -> Contender:
    """Return one of fslfast's backends as a contender."""
    matrix = _matrix_bytes(case)
    score_bytes = 12 * matrix if backends.TABLE[backend].is_reference else min(8 * matrix, 2**29)
    return Contender(backend, "fslfast", partial(fslfast, backend=backend), lean_bytes(case) + score_bytes)


def _quick_peers(case: Case, device: torch.device) -> list[Contender]:
    """Return the peers in plain PyTorch."""
    lean = lean_bytes(case)
    matrix = _matrix_bytes(case)
    table = _table_bytes(case)
    entrants = [
        Contender("eager", "peer", peers.eager, lean + 3 * matrix),
        Contender("broadcast", "peer", peers.broadcast, lean + 3 * matrix * (case.dim + 1)),
    ]
    if case.op not in ("nearest", "attention"):  # the latter's eager form is that product already
        entrants.append(Contender("one-hot", "peer", peers.one_hot, lean + 3 * matrix + 3 * table))
    if case.op not in ("nearest", "nca_loss"):  # attention has no top-k, and its fast kernels cannot skip a diagonal
        # On a CPU, values of another width than the keys take the unfused path.
        score_bytes = 4 * matrix if device.type == "cpu" or case.is_proto else 0
        entrants.append(Contender("sdpa", "peer", peers.attention, lean + 3 * table + score_bytes))
    if case.op.startswith(("matching", "attention")):
        padded = 4 * case.episodes * (case.queries + case.support_size) * (max(case.way, case.dim) + 8)
        needed = lean + 2 * _passes(case) * padded + min(4 * matrix, 2**27)
        entrants.append(Contender("sdpa-padded", "peer", partial(peers.attention, padded=True), needed))
    return entrants


def _slow_peers(case: Case, device: torch.device) -> list[Contender]:
    """Return the peers that are slow to start."""
    lean = lean_bytes(case)
    matrix = _matrix_bytes(case)
    entrants = [Contender("compile", "peer", peers.compiled, lean + 3 * matrix)]
    if case.op in ("matching_loss", "nca_loss"):
        entrants.append(Contender("compile-masked", "peer", peers.compiled_masked, lean + 3 * matrix))
    if case.op != "nca_loss":
        needed = lean + 2 * case.episodes * _table_bytes(case)
        why_not = optional_peers.why_not_keops(case)
        entrants.append(Contender("keops", "peer", optional_peers.keops, needed, why_not, in_pytorch=False))
    if case.op == "nearest":
        why_not = optional_peers.why_not_faiss(case, device)
        entrants.append(Contender("faiss", "peer", optional_peers.faiss_index, lean, why_not, in_pytorch=False))
    return entrants


def _limits(case: Case, device: torch.device) -> list[Contender]:
    matrix = _matrix_bytes(case)
    entrants = [
        Contender("matmul", "limit", _product, matrix),
        Contender("matmul-transposed", "limit", partial(_product, transposed=True), matrix),
    ]
    on_device = torch.empty(0, device=device)
    if case.episodes == 1 and products.suits_onednn(on_device, getattr(torch, case.dtype), case.scores * case.dim):
        entrants.append(Contender("matmul-onednn", "limit", _onednn_product, matrix))
    entrants.append(Contender("copy", "limit", _copy, 4 * case.episodes * case.support_size * case.dim))
    entrants.append(Contender("read", "limit", _read, lean_bytes(case)))
    return entrants


def backend_for(case: Case, device: torch.device, backend: str) -> str:
    """Name the backend that a user's call would take. On a tuned GPU, that of "auto" depends on the size."""
    if case.is_proto or case.prepared:
        return dispatch.resolve(backend, device)
    row = torch.empty(case.dim, dtype=getattr(torch, case.dtype), device=device)
    return dispatch.resolve_by_size(backend, row.expand(case.queries, -1), row.expand(case.support_size, -1))


def lean_bytes(case: Case) -> int:
    """Return a bound on the memory of a contender that stores no scores."""
    rows = 4 * case.episodes * (4 * (case.queries + case.support_size) * case.dim + 8 * case.queries * case.way)
    return _passes(case) * (rows + 64 * case.episodes * case.support_size + 12 * case.attended_values)


def _matrix_bytes(case: Case) -> int:
    """Return the size of all the scores in float32, and of their gradient if the case has one."""
    return 4 * _passes(case) * case.scores


def _table_bytes(case: Case) -> int:
    """Return the size of the labels as a one-hot table in float32."""
    return 4 * case.support_size * case.way


def _passes(case: Case) -> int:
    return 2 if case.gradients else 1


def timed_backends(device: torch.device, backend: str) -> list[str]:
    """Return the backends to time, and refuse Triton's interpreter.

    For "auto" they are all that really run on the device, starting with the one that it chooses.
    """
    chosen = dispatch.resolve(backend, device)
    if chosen == "triton" and backends.is_interpreted():
        raise InputError(
            "Triton is in its interpreter, whose timings say nothing about speed. "
            "Unset TRITON_INTERPRET and use a GPU, or use --backend auto."
        )
    return list(dict.fromkeys([chosen, "blocked", "reference"])) if backend == "auto" else [chosen]


def fslfast(inputs: Inputs, backend: str) -> Operation:
    """Return the case's public operation, called as a user calls it."""
    case = inputs.case
    way = case.way
    labels, targets = inputs.labels, inputs.targets
    values = inputs.values
    if values is not None:
        return lambda query, support: ops.attention(query, support, values, scale=COSINE_SCALE, backend=backend)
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
    """Return the bare matrix product. Either layout may be the faster one, and the limit is the faster."""
    left, right = (inputs.support, inputs.query) if transposed else (inputs.query, inputs.support)
    out = left.new_empty(*left.shape[:-1], right.shape[-2])
    return lambda *_: torch.matmul(left, right.mT, out=out)


def _onednn_product(inputs: Inputs) -> Operation:
    """Return oneDNN's product, block by block. It is the blocked backend's limit where it beats `torch.matmul`."""
    query = inputs.query.T
    rows_per_block = max(blocks.CPU_BLOCK // inputs.case.queries, 1)
    parts = inputs.support.split(rows_per_block)

    def operation(*_: torch.Tensor) -> torch.Tensor:
        for part in parts:
            scores = products.onednn_product(part, query)
        return scores

    return operation


def _copy(inputs: Inputs) -> Operation:
    out = torch.empty_like(inputs.support)
    return lambda _, support: out.copy_(support)


def _read(inputs: Inputs) -> Operation:
    return lambda _, support: support.sum()
