"""`nearest` in FAISS's exact index, an optional install."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from fsl_fast.bench import peers
from fsl_fast.bench.cases import Case
from fsl_fast.bench.inputs import Inputs, Operation


def why_not(case: Case, device: torch.device) -> str | None:
    if find_spec("faiss") is None:
        return "not installed: pip install faiss-cpu"
    if device.type != "cpu" or case.dtype != "float32" or case.episodes > 1:
        return "it takes one episode in float32 on a CPU"
    return None


def build(inputs: Inputs) -> Operation:
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    case, unit_rows = inputs.case, peers.scored_rows(inputs)

    def indexed(support: Tensor) -> Any:
        index = faiss.IndexFlatIP(case.dim)
        index.add(unit_rows(support).numpy())
        return index

    prepared = indexed(inputs.support) if case.prepared else None

    def operation(query: Tensor, support: Tensor) -> tuple[Tensor, ...]:
        index = prepared or indexed(support)
        return tuple(map(torch.from_numpy, index.search(peers.scaled_unit(inputs, query).numpy(), case.neighbours)))

    return operation
