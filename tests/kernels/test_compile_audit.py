"""Builds the kernels for real cards, through their launchers. The compiler is stricter than the interpreter."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fsl_kernels import fused

SHARED_MEMORY = {75: 65_536, 80: 166_912, 86: 101_376, 90: 232_448}
SOURCE = "".join(path.read_text() for path in Path(fused.__file__).parent.glob("*.py"))
KERNELS = set(re.findall(r"^def (\w*_kernel)\(", SOURCE, re.MULTILINE))


def build(capability):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, str(Path(__file__).with_name("compile_audit.py")), str(capability)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def audits():
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(SHARED_MEMORY, pool.map(build, SHARED_MEMORY), strict=True))


def launches(audits, capability):
    assert audits[capability].returncode == 0, audits[capability].stderr
    return [json.loads(line) for line in audits[capability].stdout.splitlines()]


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_builds_and_fits(audits, capability):
    built = launches(audits, capability)
    assert len(KERNELS) > 10 and {launch["kernel"] for launch in built} == KERNELS
    assert [launch for launch in built if launch["shared"] > SHARED_MEMORY[capability]] == []
    assert [launch for launch in built if launch["has_atomics"]] == []


@pytest.mark.parametrize("capability", [80, 86, 90])
def test_half_precision_uses_tensor_cores(audits, capability):
    half = [
        launch for launch in launches(audits, capability) if launch["dtypes"] in (["torch.bfloat16"], ["torch.float16"])
    ]
    assert len({launch["kernel"] for launch in half}) == 6
    assert [launch for launch in half if not launch["tensor_cores"]] == []
    if capability == 90:
        assert {launch["tensor_cores"] for launch in half if "large" in launch["case"]} == {"wgmma"}


@pytest.mark.parametrize("capability", [80, 86, 90])
def test_no_tile_spills_registers(audits, capability):
    assert [launch for launch in launches(audits, capability) if launch["spilled"]] == []
