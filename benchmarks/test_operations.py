"""The cases of `fslfast bench`, under pytest-benchmark."""

from functools import lru_cache

import pytest
import torch

from fsl_fast._utils.devices import choose_device
from fsl_fast.bench.operations import Trial

trial_of = lru_cache(maxsize=1)(Trial)  # a case's contenders follow one another, and share its inputs


@pytest.mark.benchmark(max_time=0.3, min_rounds=3)
def test_operation(benchmark, case, contender, graphed):
    device = choose_device()
    row, call = trial_of(case, device).enter(contender)[-1 if graphed else 0]
    if row.status in ("too large", "unavailable") or (row.status == "failed" and row.kind == "peer"):
        pytest.skip(f"{row.status}: {row.note}")
    assert call is not None, f"{row.status}: {row.note}"

    def finished_call():
        call()
        torch.cuda.synchronize(device)

    benchmark.group = f"{case.title}: {case.pass_name}" + (", graphed" if graphed else "")
    benchmark.name = contender.name
    benchmark.extra_info.update(peak_bytes=row.peak_bytes, error=row.error)
    benchmark(finished_call if device.type == "cuda" else call)
