"""Tries the kernels before they are trusted on a card, and remembers the verdict for that card and those versions."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
import triton
from triton.errors import TritonError

from fsl_kernels import parity
from fsl_kernels.cache import cache_dir

_verdicts: dict[torch.device, str | None] = {}


def failure(device: torch.device) -> str | None:
    """Why the kernels must not be used on this card, or None."""
    if device not in _verdicts:
        try:
            _verdicts[device] = json.loads(_record(device).read_text())["failure"]
        except (OSError, ValueError, KeyError, TypeError):
            if torch.cuda.is_current_stream_capturing():
                return None  # comparing results would break the capture; the next call outside one does it
            return check(device)
    return _verdicts[device]


def check(device: torch.device) -> str | None:
    """Runs the check now, whatever was remembered."""
    _verdicts[device] = None  # so that the operations under test reach the kernels
    lasting = True
    try:
        # A thread of its own is free of the caller's autocast, default device, tracing and saved-tensor hooks.
        with ThreadPoolExecutor(1) as thread:
            fault = thread.submit(parity.disagreement, "triton", device).result()
    except (torch.OutOfMemoryError, KeyboardInterrupt):  # these say nothing about the kernels
        del _verdicts[device]
        raise
    except Exception as error:  # Triton's compiler, ptxas, the C compiler and the driver each raise their own
        fault = f"{type(error).__name__}: {str(error).strip()[-500:]}"
        # A missing C compiler or a full disk may be mended by the next process.
        lasting = isinstance(error, TritonError)
    if fault is not None:
        _verdicts[device] = (
            f"the kernels failed their check on {_setting(device)}: {fault}\n"
            "`fslfast doctor` checks again. If it still fails, please report its output to the fslfast project."
        )
    with suppress(OSError):  # with a read-only cache, each process checks for itself
        record = _record(device)
        record.unlink(missing_ok=True)
        if lasting:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps({"setting": _setting(device), "failure": _verdicts[device]}))
    return _verdicts[device]


def _setting(device: torch.device) -> str:
    return f"{torch.cuda.get_device_name(device)} with torch {torch.__version__} and Triton {triton.__version__}"


def _record(device: torch.device) -> Path:
    """The kernels' source stands for fslfast's version, so that an edited kernel is checked too."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return cache_dir() / "kernel-checks" / f"{hashlib.sha256(_setting(device).encode() + source).hexdigest()[:20]}.json"
