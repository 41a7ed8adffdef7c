"""Builds the kernels for real GPUs, through their launchers. The compiler is stricter than the interpreter."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.kernels.cases import kernel_names

SHARED_MEMORY = {75: 65_536, 80: 166_912, 86: 101_376, 90: 232_448}
GPUS = [pytest.param(capability, marks=pytest.mark.xdist_group(f"sm_{capability}")) for capability in SHARED_MEMORY]


@cache
def launches(capability):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, str(Path(__file__).with_name("compile_audit.py")), str(capability)]
    audit = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert audit.returncode == 0, audit.stderr
    return [json.loads(line) for line in audit.stdout.splitlines()]


def in_half_precision(capability):
    return [launch for launch in launches(capability) if launch["dtypes"] in (["torch.bfloat16"], ["torch.float16"])]


@pytest.mark.parametrize("capability", GPUS)
def test_every_kernel_builds_and_fits(capability):
    built = launches(capability)
    assert {launch["kernel"] for launch in built} == kernel_names() != set()
    assert [launch for launch in built if launch["shared"] > SHARED_MEMORY[capability]] == []
    assert [launch for launch in built if launch["has_atomics"]] == []


@pytest.mark.parametrize("capability", GPUS[1:])
def test_half_precision_uses_tensor_cores(capability):
    half = in_half_precision(capability)
    assert len({launch["kernel"] for launch in half}) == 6
    assert [launch for launch in half if not launch["tensor_cores"]] == []
    if capability == 90:
        assert {launch["tensor_cores"] for launch in half if "large" in launch["case"]} == {"wgmma"}


@pytest.mark.parametrize("capability", GPUS[1:])
def test_no_tile_spills_registers(capability):
    assert [launch for launch in launches(capability) if launch["spilled"]] == []


@pytest.mark.parametrize("capability", GPUS)
def test_a_program_keeps_its_own_rows_if_one_step_takes_them_whole(capability):
    """Each pass then loads one tile, the other side's. The gradient kernel relies on the compiler for this."""
    walks = [launch for launch in in_half_precision(capability) if launch["one_step"] and launch["half_tiles_loaded"]]
    assert len({launch["kernel"] for launch in walks}) == 5
    assert [launch for launch in walks if set(launch["half_tiles_loaded"]) != {1}] == []
