"""Builds the Triton kernels for a GPU that is not there, and reads what the compiler made of them.

The public operations are called on meta tensors, so the real plans choose the kernels and their tiles. Triton compiles
nothing once its interpreter is on, so `TRITON_INTERPRET` must not be set.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from fsl_fast._utils.caching import cached_property
from fsl_kernels import backends
from fsl_kernels.fused import gpu

PRODUCTS = {"HMMA", "HGMMA", "UTCHMMA"}  # the tensor cores' instructions


class Loop(NamedTuple):
    """One thread's instructions for one pass, not counting those of the loops inside."""

    instructions: list[str]
    inner: list["Loop"]

    def multiplies(self) -> bool:
        return any(name in PRODUCTS for name in self.instructions)


class Code:
    """What the compiler made of a kernel."""

    def __init__(self, compiled: Any) -> None:
        self._cubin, ptx = compiled.asm["cubin"], compiled.asm["ptx"]
        usage = self._run(triton.knobs.nvidia.cuobjdump.path, "-res-usage")
        self.shared: int = compiled.metadata.shared  # bytes
        self.registers = int(re.findall(r"REG:(\d+)", usage)[0])
        self.spilled = int(re.findall(r"STACK:(\d+)", usage)[0])  # bytes
        self.tensor_cores = next((name for name in ("tcgen05.mma", "wgmma", "mma.sync") if name in ptx), None)
        self.has_atomics = bool(re.search(r"\b(atom|red)\.", ptx))
        self.ttgir: str = compiled.asm["ttgir"]

    @cached_property
    def body(self) -> Loop:
        """The whole kernel, as one pass."""
        instructions, spans = _instructions_and_loops(self._run(triton.knobs.nvidia.nvdisasm.path, "-c"))
        return _nested(instructions, 0, len(instructions), spans)

    def _run(self, *command: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self._cubin)
            file.flush()
            return subprocess.check_output([*command, file.name], text=True, stderr=subprocess.DEVNULL)


@dataclass(frozen=True)
class Launch:
    kernel: str
    programs: int
    arguments: dict[str, Any]
    code: Code

    @property
    def threads(self) -> int:
        return 32 * self.arguments.get("num_warps", 4)

    def walks(self) -> list[Loop]:
        """The outermost loops that score tiles, in the order of the code."""
        return [loop for loop in self.code.body.inner if loop.multiplies() or any(map(Loop.multiplies, loop.inner))]

    def per_score(self, loop: Loop) -> float:
        return len(loop.instructions) * self.threads / (self.arguments["QUERIES"] * self.arguments["ROWS"])


def pretend(capability: int, multiprocessors: int = 132, *, records: bool = True) -> list[tuple]:
    """Make this process build for such a GPU, and launch nothing. The list gets the arguments of each launch."""
    launched: list[tuple] = []
    target, properties = GPUTarget("cuda", capability, 32), gpu.Properties(capability, multiprocessors)

    def record(*arguments: Any) -> None:
        launched.append(arguments)

    def ignore(*arguments: Any) -> None:
        pass

    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 1 << 20},
        load_binary=lambda name, binary, *_: (name, (name, hash(binary)), 0, 0, 1024),
        unload_module=lambda module: None,
    )
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=lambda source, metadata: record if records else ignore,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)
    gpu.describe = lambda device: properties
    backends.TABLE["triton"] = backends.TABLE["triton"]._replace(why_not=lambda *_: None)
    return launched


_built: dict[str, Code] = {}


def launches_of(call: Callable[[], object]) -> list[Launch]:
    """Build every kernel that a call on meta tensors would launch."""
    launches = []

    def build(kernel: Any, programs: int, device: object, **arguments: Any) -> None:
        compiled = kernel.warmup(**arguments, **gpu.COMPILER_OPTIONS, grid=(programs,))
        if compiled.hash not in _built:
            _built[compiled.hash] = Code(compiled)
        launches.append(Launch(compiled.name, programs, arguments, _built[compiled.hash]))

    with patch.object(gpu, "launch", build):
        call()
    return launches


def _instructions_and_loops(listing: str) -> tuple[list[str], dict[int, int]]:
    """A loop ends with a branch back to its label. Returns the instructions, and each loop's end by its start."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    spans: dict[int, int] = {}
    for line in listing.splitlines():
        if label := re.match(r"\s*(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif found := re.match(r"\s*/\*[0-9a-f]{4,}\*/\s+(@!?U?P\d+\s+)?([A-Z0-9_]+)(.*)", line):
            instructions.append(found[2])
            target = re.search(r"\.L_x_\d+", found[3])
            if found[2] == "BRA" and target and target[0] in labels:
                spans[labels[target[0]]] = len(instructions)
    return instructions, spans


def _nested(instructions: list[str], start: int, end: int, spans: dict[int, int]) -> Loop:
    loop, position = Loop([], []), start
    while position < end:
        inner_end = spans.get(position, end + 1)
        if inner_end <= end and (position, inner_end) != (start, end):
            loop.inner.append(_nested(instructions, position, inner_end, spans))
            position = inner_end
        else:
            loop.instructions.append(instructions[position])
            position += 1
    return loop
