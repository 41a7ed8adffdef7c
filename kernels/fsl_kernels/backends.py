"""The table of backends, and what each one needs in order to run."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fsl_kernels import blocked, native
from fsl_kernels.problem import Gradients, Needs, Prepared, Problem, Prototypes, Saved, Task

MIN_CAPABILITY = (7, 5)


class BackendError(RuntimeError):
    """A backend was asked for by name, and cannot run."""


class OneCall(Protocol):
    """A backend that runs a whole task, with its centre and means, in one call a pass, on the caller's own tensors."""

    def accepts(self, task: Task, /) -> bool: ...
    def forward(
        self, query: Tensor, support: Tensor, scale: float | Tensor, task: Task, centre: Tensor | None, save: bool, /
    ) -> tuple[Tensor, Tensor | None, bool]:
        """Return the result, what is saved for the backward pass, and whether a label may be out of range."""

    def backward(
        self,
        query: Tensor,
        support: Tensor,
        scale: float | Tensor,
        task: Task,
        centre: Tensor | None,
        saved: Tensor,
        upstream: Tensor,
        needs: Sequence[bool],
        /,
    ) -> Gradients: ...

    def nearest(
        self, query: Tensor, support: Tensor, task: Task, centre: Tensor | None, order: Tensor | None, k: int, /
    ) -> tuple[Tensor, Tensor]:
        """Return the k best scores and their rows. Squared distances must be given a centre."""


class Kernels(Protocol):
    """The functions that a backend's package defines. Their tensors have an axis of episodes, and no axis is empty."""

    def centre(self, support: Tensor, labels: Tensor, /) -> Tensor: ...
    def solve(self, problem: Problem, reduction: str, /) -> tuple[Tensor, Saved]: ...
    def gradients(self, problem: Problem, saved: Saved, upstream: Tensor, needs: Needs, /) -> Gradients: ...
    def prototypes(self, support: Tensor, labels: Tensor, num_classes: int, origin: Tensor | None, /) -> Prototypes: ...
    def prototypes_gradient(
        self, upstream: Tensor, labels: Tensor, counts: Tensor, dtype: torch.dtype, /
    ) -> Tensor: ...
    def nearest(self, problem: Problem, order: Tensor | None, k: int, /) -> tuple[Tensor, Tensor]: ...
    def prepare(
        self, support: Tensor, labels: Tensor, classes: int, metric: str, centre: Tensor | None, /
    ) -> Prepared: ...


class Backend(NamedTuple):
    kernels: Callable[[], Kernels]
    why_not: Callable[[torch.device, torch.dtype], str | None] = lambda device, dtype: None
    is_reference: bool = False  # plain autograd over reference.py; its kernels only prepare a support set
    one_call: Callable[[], OneCall] | None = None
    kept_size: Callable[[Problem], int] | None = None  # the length of `Saved.kept`, if it keeps anything there
    centres_in_own_dtype: bool = False  # its centre has the rows' dtype, and not the result's
    unit_prototypes: Callable[[Tensor, Tensor, int], Tensor] | None = None  # means of normalised rows, with no copy


def _fused() -> Any:
    from fsl_kernels import fused  # imports Triton, which may be absent

    return fused


@cache  # an import statement would cost a microsecond a call
def _fused_calls() -> OneCall:
    return _fused().calls


def why_not_triton(device: torch.device, dtype: torch.dtype = torch.float32) -> str | None:
    """Return what rules the kernels out before they have been tried, or None if nothing does."""
    if dtype == torch.float64:
        return "the kernels take float32, float16 and bfloat16; float64 needs the blocked or the reference backend"
    if _import_failure():
        return f"Triton cannot be imported ({_import_failure()}); it is made for Linux only"
    if _is_traced():
        return "torch.jit.trace and make_fx cannot see inside the kernels"
    return _unsuitable_device(device)


TABLE = {
    "triton": Backend(
        _fused,
        why_not_triton,
        one_call=_fused_calls,
        kept_size=lambda problem: _fused().kept_size(problem),
        centres_in_own_dtype=True,
    ),
    "native": Backend(
        lambda: native, native.why_not, one_call=lambda: native.calls, unit_prototypes=native.unit_prototypes
    ),
    "blocked": Backend(lambda: blocked),
    "reference": Backend(lambda: blocked, is_reference=True),
}
FALLBACK = "blocked"


def module(backend: str) -> Kernels:
    return TABLE[backend].kernels()


def is_interpreted() -> bool:
    from fsl_kernels.fused.gpu import INTERPRETED

    return INTERPRETED


def _is_traced() -> bool:
    """Return whether a tracer would record the kernels' empty outputs. A compiler gets custom operators instead."""
    if torch._C._len_torch_dispatch_stack() and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
        return not torch.compiler.is_compiling()
    return torch._C._is_tracing()


@cache
def _import_failure() -> str | None:
    try:
        _fused()
    except ImportError as error:
        return str(error)
    return None


@cache
def _unsuitable_device(device: torch.device) -> str | None:
    if device.type != "cuda":
        if device.type == "cpu" and is_interpreted():
            return None
        return (
            f"the tensors are on {device}, and the kernels need an NVIDIA GPU. To run them slowly on a CPU, "
            "set TRITON_INTERPRET=1 before Python starts"
        )
    if torch.version.hip or torch.cuda.get_device_capability(device) < MIN_CAPABILITY:
        name = torch.cuda.get_device_name(device)
        return f"the kernels need an NVIDIA GPU of compute capability 7.5 or more, not {name}"
    return None
