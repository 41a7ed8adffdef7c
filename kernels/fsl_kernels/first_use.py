"""Tries the kernels before they are trusted on a GPU, and remembers the verdict for that GPU and those versions."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from triton.errors import TritonError

from fsl_kernels import gpu_records, parity
from fsl_kernels.backends import BackendError

_verdicts: dict[torch.device, str | None] = {}


def failure(device: torch.device) -> str | None:
    """Return why the kernels must not be used on this GPU, or None if they may."""
    if device not in _verdicts:
        try:
            _verdicts[device] = json.loads(_record(device).read_text())["failure"]
        except (OSError, ValueError, KeyError, TypeError):
            if torch.cuda.is_current_stream_capturing():
                return None  # comparing results would break the capture; the next call outside one does it
            return check(device)
    return _verdicts[device]


def check(device: torch.device) -> str | None:
    """Run the check now, whatever was remembered. Raise `BackendError` if that leaves the GPU unusable."""
    torch.cuda.synchronize(device)  # a fault of the caller's own shows here, and is not held against the kernels
    setting, record = _setting(device), _record(device)
    lasting, crashed = True, False
    try:
        # A thread of its own is free of the caller's autocast, default device, tracing and saved-tensor hooks.
        with ThreadPoolExecutor(1) as thread:
            fault = thread.submit(parity.disagreement, "triton", device).result()
    except torch.OutOfMemoryError:  # it says nothing about the kernels
        raise
    except Exception as error:  # Triton's compiler, ptxas, the C compiler and the driver each raise their own
        crashed = _is_lost(device)
        message = str(error).strip()  # a compiler ends with the cause, and the driver starts with it
        fault = f"{type(error).__name__}: " + (message.partition("\n")[0] if crashed else message[-500:])
        # A missing C compiler or a full disk may be mended by the next process.
        lasting = crashed or isinstance(error, TritonError)
    if fault is not None:
        fault = (
            f"the kernels failed their check on {setting}: {fault}\n"
            "`fslfast doctor` checks again. If it still fails, please report its output to the fslfast project."
        )
    _verdicts[device] = fault
    advice = "Start it again with --backend blocked"
    with suppress(OSError):  # with a read-only cache, each process checks for itself
        record.unlink(missing_ok=True)
        if lasting:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps({"setting": setting, "failure": fault}))
            advice = "Start it again, and it will take the blocked backend"
    if crashed:
        raise BackendError(f"This process can no longer use the GPU. {advice}, since {fault}")
    return fault


def _is_lost(device: torch.device) -> bool:
    """Return whether the process has lost the GPU, as after an illegal access. No error's class says that for sure."""
    try:
        torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


def _setting(device: torch.device) -> str:
    """Describe the card and the versions, and say if TF32 is on: it builds other kernels, with a looser check."""
    return gpu_records.setting(device) + (", in TF32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "")


def _record(device: torch.device) -> Path:
    return gpu_records.record_path("kernel-checks", _setting(device))
