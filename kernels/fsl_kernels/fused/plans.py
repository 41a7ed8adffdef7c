"""A plan is the launches of one pass, worked out once for a shape and then run on any tensors of that shape.

An episode is a few microseconds of work for a GPU, so its time is the host's. Running a plan only allocates and calls
the compiled kernels' launchers. It owns no memory, so any number of threads, streams and CUDA graphs may share it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime import driver

from fsl_kernels.fused import gpu

ALIGNMENT = 16  # bytes: kernels are compiled for tensors that start at a multiple of it
SPACING = 128  # bytes: buffers within one allocation start on a cache line
MAX_PLANS = 256  # for each kind of pass
SCRATCH = -1  # the last of a run's values

_caches: list[Any] = []


@dataclass(frozen=True)
class Buffer:
    """Stands for a tensor, or a part of one, until the plan is run."""

    slot: int  # among a run's values: what it is given, then its outputs, then its scratch memory
    dtype: torch.dtype
    offset: int = 0  # in bytes
    count: int | None = None  # None for all that follows

    def data_ptr(self) -> int:
        """Triton reads the alignment off this."""
        return self.offset

    def view(self, tensor: Tensor) -> Tensor:
        values = tensor.detach().view(-1).view(self.dtype)[self.offset // self.dtype.itemsize :]
        return values if self.count is None else values[: self.count]


@dataclass(frozen=True)
class Number:
    """Stands for a float that is given to each run."""

    slot: int
    offset: int = 0


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: dict[str, Any]


class _Compiled(NamedTuple):
    """Each launcher picks its arguments from the addresses of `pointers`, followed by `constants`."""

    pointers: list[tuple[int, int]]
    constants: list[Any]
    launchers: list[tuple[Callable[..., None], Callable[[list[Any]], tuple]]]


class Plan:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.launches: list[Launch] = []
        self._given = 0
        self._outputs: list[tuple[tuple[int, ...], torch.dtype]] = []
        self._scratch_bytes = 0
        self._is_direct = not gpu.INTERPRETED and device.type != "meta"
        self._index = device.index or 0
        self._compiled: _Compiled | None = None

    def given(self, dtype: torch.dtype | None) -> Buffer | None:
        """Declare the next argument of `run`: a tensor, or with no dtype one that the kernels do not see."""
        assert not self._outputs, "what is given comes before the outputs"
        self._given += 1
        return None if dtype is None else Buffer(self._given - 1, dtype)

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

    def run(self, *given: Tensor | float | None) -> list[Tensor]:
        """Launch everything on the current stream, and return the outputs."""
        device = self.device
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self._outputs]
        scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device) if self._scratch_bytes else None
        values = (*map(_dense, given), *outputs, scratch)
        if not self._is_direct:
            self._launch_on_views(values)
        elif driver.active.get_current_device() == self._index:
            self._launch_on_addresses(values)
        else:  # Triton builds for the current GPU and launches on it, though the tensors lie on another
            with torch.cuda.device(device):
                self._launch_on_addresses(values)
        return outputs

    def _launch_on_addresses(self, values: tuple[Any, ...]) -> None:
        if self._compiled is None:
            self._compiled = self._compile()
        pointers, constants, launchers = self._compiled
        starts: list[Any] = [value if value is None or type(value) is float else value.data_ptr() for value in values]
        arguments = [starts[slot] + offset for slot, offset in pointers] + constants
        stream = driver.active.get_current_stream(self._index)
        for launcher, pick in launchers:
            launcher(*pick(arguments), stream=stream)

    def _compile(self) -> _Compiled:
        places = (x for launch in self.launches for x in launch.arguments.values() if isinstance(x, Buffer | Number))
        pointers = {place: index for index, place in enumerate(dict.fromkeys((x.slot, x.offset) for x in places))}
        constants: list[Any] = []
        launchers: list[tuple[Callable[..., None], Callable[[list[Any]], tuple]]] = []
        for kernel, programs, arguments in self.launches:
            positions = []
            for name in kernel.arg_names:
                argument = arguments[name]
                if isinstance(argument, Buffer | Number):
                    positions.append(pointers[argument.slot, argument.offset])
                else:
                    positions.append(len(pointers) + len(constants))
                    constants.append(argument)
            examples = {name: 1.0 if isinstance(x, Number) else x for name, x in arguments.items()}
            launchers.append((gpu.compile_launcher(kernel, programs, **examples), itemgetter(*positions)))
        return _Compiled(list(pointers), constants, launchers)

    def _launch_on_views(self, values: tuple[Any, ...]) -> None:
        """For the interpreter and the meta device, which have no use for addresses."""

        def filled(argument: Any) -> Any:
            if isinstance(argument, Buffer):
                return argument.view(values[argument.slot])
            return values[argument.slot] if isinstance(argument, Number) else argument

        for kernel, programs, arguments in self.launches:
            gpu.launch(kernel, programs, self.device, **{name: filled(x) for name, x in arguments.items()})


def _dense(value: Any) -> Any:
    """A tensor as the kernels need it, contiguous and aligned: itself, or else a copy. Anything else stays as it is."""
    if value is None or type(value) is float:
        return value
    if value.is_contiguous() and not value.data_ptr() % ALIGNMENT and not value.is_neg():
        return value
    return value.clone(memory_format=torch.contiguous_format)


def spaced(size: int) -> int:
    """A size in bytes, rounded up to where the next buffer may start."""
    return (size + SPACING - 1) // SPACING * SPACING


def cached(make_plan: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the plans that were used last, by the arguments that they were made from."""
    _caches.append(lru_cache(maxsize=MAX_PLANS)(make_plan))
    return _caches[-1]


def forget() -> None:
    """Drop all plans, so that a change of tiles takes effect."""
    for cache in _caches:
        cache.cache_clear()
