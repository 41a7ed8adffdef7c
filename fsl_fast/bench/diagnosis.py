"""What `fslfast doctor` reports: the machine, its backend, where data lies, and whether results are right."""

import os
from importlib import metadata
from typing import Any

import torch

from fsl_fast._utils.devices import choose_precision
from fsl_fast.bench.machine import describe_machine
from fsl_fast.datasets import omniglot
from fsl_fast.io.download import is_offline
from fsl_kernels import backends, dispatch, parity
from fsl_kernels.cache import cache_dir
from fsl_kernels.native import library

WITHOUT_NATIVE = "an episode takes about ten times as long, and a large support set about twice"


def diagnose(device: torch.device, backend: str = "auto") -> dict[str, Any]:
    """Describe the machine and check its backend. The result is what `fslfast doctor --json` prints."""
    machine = describe_machine(device)
    machine["versions"] |= {name: metadata.version(name) for name in ("torchvision", "numpy")}
    kernel_failure = _check_kernels_again(device) if backend in ("auto", "triton") else None
    chosen = dispatch.resolve(backend, device)
    return machine | {
        "precision": choose_precision("auto", device),
        "backend": chosen,
        "backend_reason": kernel_failure or _backend_reason(device, backend, chosen),
        "kernel_failure": kernel_failure,
        "parity_failure": parity.disagreement(chosen, device),
        "data_variable": os.environ.get("FSLFAST_DATA") or None,
        "data_folders": [str(folder) for folder in omniglot.search_folders()],
        "omniglot": {part: _omniglot_path(part) for part in omniglot.CHARACTERS},
        "offline": is_offline(),
        "cache": str(cache_dir()),
    }


def _omniglot_path(part: str) -> str | None:
    path = omniglot.find_part(part)
    return str(path) if path else None


def _check_kernels_again(device: torch.device) -> str | None:
    """Return why the Triton kernels fail on this GPU, if they do.

    A remembered failure is not trusted, since it may have been mended, by installing a C compiler for instance.
    """
    if device.type != "cuda" or backends.why_not_triton(device):
        return None
    from fsl_kernels import first_use  # imports Triton, which may be absent

    return first_use.check(device)


def _backend_reason(device: torch.device, asked: str, chosen: str) -> str:
    if asked != "auto":
        return "--backend asked for it"
    if chosen == "triton":
        return "the kernels passed their check on this GPU"
    if device.type == "cuda":
        return str(backends.why_not_triton(device))
    failure = library.failure()
    if failure:
        cpu = f"the compiled backend is missing, since {failure}. Results are as exact, but {WITHOUT_NATIVE}"
    else:
        cpu = f"compiled for {library.instruction_sets()[0]}"
    if torch.cuda.is_available():
        return f"{cpu}. --device asked for the CPU, and the Triton kernels need an NVIDIA GPU"
    build = "" if torch.version.cuda else " (this build of it has no CUDA)"
    return f"{cpu}. The Triton kernels need an NVIDIA GPU, and PyTorch sees none{build}"
