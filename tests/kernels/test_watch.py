"""The watcher must catch planted faults, each of which leaves the values right."""

import pytest
import torch
import triton
import triton.language as tl

from fsl_kernels.fused import gpu

pytestmark = pytest.mark.skipif(not gpu.INTERPRETED, reason="only the interpreter can be watched")


@triton.jit
def copy(source, out, count, FAULT: tl.constexpr):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    values = tl.load(source + i, mask=(i < count) | (FAULT == "unmasked load"), other=0.0)
    if FAULT == "reads another's output":
        values += 0 * tl.load(out + i % 8, mask=(i >= 8), other=0.0)
    if FAULT == "overwrites another's input":
        tl.store(
            source + i,
            values + 0 * tl.load(source + 11, mask=tl.program_id(0) == 0, other=0.0),
            mask=(i >= 8) & (i < count),
        )
    tl.store(out + i, values, mask=(i < count) | (FAULT == "unmasked store"))
    if FAULT == "two writers":
        tl.store(out, tl.load(source))


def run(fault):
    source, out = torch.arange(16.0)[:12], torch.zeros(16)[:12]
    gpu.launch(copy, 2, out.device, source=source, out=out, count=12, FAULT=fault)
    return out


def test_a_sound_kernel_passes(launched):
    assert torch.equal(run("none"), torch.arange(12.0))
    assert launched == ["copy"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("unmasked load", "a load out of bounds"),
        ("unmasked store", "a store out of bounds"),
        ("two writers", "writes what another wrote"),
        ("reads another's output", "reads what another wrote"),
        ("overwrites another's input", "writes what another read"),
    ],
)
def test_a_planted_fault_is_caught(fault, message):
    with pytest.raises(Exception, match=message):
        run(fault)
