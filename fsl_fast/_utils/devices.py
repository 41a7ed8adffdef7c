"""Which device to compute on, and in which precision."""

import threading
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch

from fsl_fast._utils.errors import InputError, check_choice


def choose_device(device: str | torch.device = "auto") -> torch.device:
    """Return the device of that name. `"auto"` is the current CUDA GPU if there is one, and the CPU otherwise."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise InputError(f"Unknown device {str(device)!r}. Choose from: auto, cpu, cuda, cuda:N.")
    if kind == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= gpus:
        raise InputError(f"Device {str(device)!r} is not available: PyTorch sees {gpus} CUDA GPUs. Use --device auto.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def choose_precision(precision: str, device: torch.device) -> str:
    """Return `"float32"` or `"bfloat16"`.

    `"auto"` is bfloat16 only where the hardware has it: emulated, it is many times slower than float32.
    """
    check_choice("precision", precision, ("auto", "float32", "bfloat16"))
    if precision != "auto":
        return precision
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_native = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return "bfloat16" if is_native else "float32"


def without_tf32(device: torch.device) -> AbstractContextManager:
    """Return a context that keeps cuDNN's convolutions and LSTMs in float32, which by default it rounds to TF32.

    A user who has allowed TF32 to matrix products gets it here too, as in `ops`.
    """
    if device.type != "cuda" or torch.backends.cuda.matmul.fp32_precision == "tf32":
        return nullcontext()
    return _EXACT_CUDNN


class _ExactCudnn(AbstractContextManager):
    """A context in which cuDNN's TF32 is off.

    The switches belong to the process, so the first thread to enter sets them and the last to leave resets them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._changes = ExitStack()  # closing it undoes them

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._turn_off_tf32()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._changes.close()

    def _turn_off_tf32(self) -> None:
        cudnn: Any = torch.backends.cudnn
        # The older switch comes first, or reading it, as `cudnn.flags` in a network does, would raise from here on.
        with suppress(RuntimeError):  # it raises already where the user has set the newer ones
            if cudnn.allow_tf32:
                cudnn.allow_tf32 = False
                self._changes.callback(setattr, cudnn, "allow_tf32", True)
        operations = (cudnn.conv, cudnn.rnn)
        # An operation's default follows this switch, and cannot be had back once its own switch has been set.
        if any(operation.fp32_precision == "tf32" for operation in operations):
            is_inherited = cudnn.fp32_precision == torch.backends.fp32_precision  # type: ignore[attr-defined]
            self._set_ieee(cudnn, afterwards="none" if is_inherited else cudnn.fp32_precision)
        for operation in operations:
            if operation.fp32_precision == "tf32":
                self._set_ieee(operation, afterwards="tf32")

    def _set_ieee(self, switch: Any, afterwards: str) -> None:
        switch.fp32_precision = "ieee"
        self._changes.callback(setattr, switch, "fp32_precision", afterwards)


_EXACT_CUDNN = _ExactCudnn()
