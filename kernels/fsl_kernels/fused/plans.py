"""A plan is the launches of one pass, worked out once for a shape and then run on any tensors of that shape.

An episode is a few microseconds of work for a GPU, so its time is the host's. Running a plan only allocates and calls
the compiled kernels' launchers. It owns no memory, so any number of threads, streams and CUDA graphs may share it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from triton.runtime import OutOfResources, driver

from fsl_kernels import tunings
from fsl_kernels.fused import gpu

ALIGNMENT = 16  # bytes: kernels are compiled for tensors that start at a multiple of it
SPACING = 128  # bytes: buffers within one allocation start on a cache line
MAX_PLANS = 256  # for each kind of pass
SCRATCH = -1  # the last of a run's values

_caches: list[Any] = []
_dry_runs: list[list["Launch"]] = []


@dataclass(frozen=True)
class Buffer:
    """A placeholder for a tensor, or for a part of one, until the plan is run."""

    slot: int  # among a run's values: what it is given, then its outputs, then its scratch memory
    dtype: torch.dtype
    offset: int = 0  # in bytes
    count: int | None = None  # None for all that follows

    def data_ptr(self) -> int:
        """Return the offset as if it were an address, from which Triton reads the alignment."""
        return self.offset

    def view(self, tensor: Tensor) -> Tensor:
        values = tensor.detach().view(-1).view(self.dtype)[self.offset // self.dtype.itemsize :]
        return values if self.count is None else values[: self.count]


@dataclass(frozen=True)
class Number:
    """A placeholder for a float that is given to each run."""

    slot: int
    offset: int = 0


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: dict[str, Any]

    def compile(self) -> tuple[Callable[..., None], list[Any]]:
        """Build the kernel for the current GPU, and return its launcher and that one's arguments in order."""
        examples = {name: 1.0 if isinstance(x, Number) else x for name, x in self.arguments.items()}
        launcher, leading = gpu.compile_launcher(self.kernel, self.programs, **examples)
        return launcher, [*leading, *(self.arguments[name] for name in self.kernel.arg_names)]

    def variant(self) -> tuple:
        """Return a key that is equal for launches that, as a rule, one compilation serves."""
        compiled_in = [x for name, x in self.arguments.items() if name.isupper() or name.startswith("num_")]
        return self.kernel, *compiled_in, *(getattr(x, "dtype", None) for x in self.arguments.values())


class _Compiled(NamedTuple):
    """A plan's launchers. Each picks its arguments from the addresses of `pointers`, the stream and `constants`."""

    pointers: list[tuple[int, int]]
    constants: list[Any]
    launchers: list[tuple[Callable[..., None], Callable[[list[Any]], tuple]]]
    current_device: Callable[[], int]
    current_stream: Callable[[int], int]


class Plan:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.launches: list[Launch] = []
        self._given = 0
        self._given_tensors: list[int] = []  # their slots
        self._outputs: list[tuple[tuple[int, ...], torch.dtype]] = []
        self._scratch_bytes = 0
        self._index = device.index or 0
        self._compiled: _Compiled | None = None

    def given(self, dtype: torch.dtype | None) -> Buffer | None:
        """Declare the next argument of `run`: a tensor, or with no dtype one that the kernels do not see."""
        assert not self._outputs, "what is given comes before the outputs"
        self._given += 1
        if dtype is None:
            return None
        self._given_tensors.append(self._given - 1)
        return Buffer(self._given - 1, dtype)

    def given_number(self) -> Number:
        self.given(None)
        return Number(self._given - 1)

    def output(self, *shape: int, dtype: torch.dtype = torch.float32) -> Buffer:
        """Declare the next tensor that `run` returns."""
        self._outputs.append((shape, dtype))
        return Buffer(self._given + len(self._outputs) - 1, dtype)

    def scratch(self, count: int, dtype: torch.dtype = torch.float32) -> Buffer:
        """Declare memory that is needed only during a run."""
        buffer = Buffer(SCRATCH, dtype, self._scratch_bytes, count)
        self._scratch_bytes += spaced(count * dtype.itemsize)
        return buffer

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        self.launches.append(Launch(kernel, programs, arguments))

    def build(self) -> Self:
        """Compile the kernels, once all launches have been declared."""
        if _dry_runs:
            _dry_runs[-1].extend(self.launches)
            self.launches = []
        elif not gpu.INTERPRETED and self.device.type != "meta":
            is_current = driver.active.get_current_device() == self._index
            with nullcontext() if is_current else torch.cuda.device(self.device):
                self._compiled = self._compile()
        return self

    def run(self, *given: Any) -> list[Tensor]:
        """Launch everything on the current stream, and return the outputs. It is given tensors, floats and Nones."""
        compiled = self._compiled
        if compiled is not None and compiled.current_device() != self._index:
            with torch.cuda.device(self.device):  # Triton launches on the current GPU, wherever the tensors lie
                return self.run(*given)
        addresses = list(given)
        for slot in self._given_tensors:
            tensor = given[slot]
            if tensor is not None:
                addresses[slot] = address = tensor.data_ptr()
                if address % ALIGNMENT or not tensor.is_contiguous() or tensor.is_neg():
                    copy = tensor.clone(memory_format=torch.contiguous_format)
                    return self.run(*[copy if other is tensor else other for other in given])
        device, outputs = self.device, []
        for size, dtype in self._outputs:
            output = torch.empty(size=size, dtype=dtype, device=device)
            outputs.append(output)
            addresses.append(output.data_ptr())
        scratch = None
        if self._scratch_bytes:
            scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device)
            addresses.append(scratch.data_ptr())

        if compiled is None:
            self._launch_on_views((*given, *outputs, scratch))
            return outputs
        pointers, constants, launchers, _, current_stream = compiled
        arguments = [addresses[slot] + offset for slot, offset in pointers]
        arguments.append(current_stream(self._index))
        arguments += constants
        for launcher, pick in launchers:
            launcher(*pick(arguments))
        return outputs

    def _compile(self) -> _Compiled:
        places = (x for launch in self.launches for x in launch.arguments.values() if isinstance(x, Buffer | Number))
        pointers = {place: index for index, place in enumerate(dict.fromkeys((x.slot, x.offset) for x in places))}
        constants: list[Any] = []

        def position(argument: Any) -> int:
            if isinstance(argument, Buffer | Number):
                return pointers[argument.slot, argument.offset]
            if argument is gpu.STREAM:
                return len(pointers)
            constants.append(argument)
            return len(pointers) + len(constants)

        launchers: list[tuple[Callable[..., None], Callable[[list[Any]], tuple]]] = []
        for launch in self.launches:
            launcher, in_order = launch.compile()
            launchers.append((launcher, itemgetter(*map(position, in_order))))
        return _Compiled(
            list(pointers), constants, launchers, driver.active.get_current_device, driver.active.get_current_stream
        )

    def _launch_on_views(self, values: tuple[Any, ...]) -> None:
        """Launch on tensors, for the interpreter and the meta device, which have no use for addresses."""

        def filled(argument: Any) -> Any:
            if isinstance(argument, Buffer):
                return argument.view(values[argument.slot])
            return values[argument.slot] if isinstance(argument, Number) else argument

        for kernel, programs, arguments in self.launches:
            gpu.launch(kernel, programs, self.device, **{name: filled(x) for name, x in arguments.items()})


def spaced(size: int) -> int:
    """Round a size in bytes up to where the next buffer may start."""
    return (size + SPACING - 1) // SPACING * SPACING


AnyPlan = TypeVar("AnyPlan", bound=Plan)


def cached(make_plan: Callable[..., AnyPlan]) -> Callable[..., AnyPlan]:
    """Build the plans that a function makes, and keep those that were used last."""

    @lru_cache(maxsize=MAX_PLANS)
    def built(*key: Any) -> AnyPlan:
        try:
            return make_plan(*key).build()
        except OutOfResources:  # a tile was tuned on one metric and width, and another may need more shared memory
            if tunings.is_on_trial():
                raise
            with tunings.trying(tunings.NONE):
                return make_plan(*key).build()

    _caches.append(built)
    return built


@contextmanager
def dry_run() -> Iterator[list[Launch]]:
    """Collect the launches that calls would make, and make none. The calls' results are then garbage."""
    forget()
    _dry_runs.append([])
    try:
        yield _dry_runs[-1]
    finally:
        _dry_runs.pop()
        forget()


def forget() -> None:
    """Drop all plans, so that a change of tiles takes effect."""
    for cache in _caches:
        cache.cache_clear()
