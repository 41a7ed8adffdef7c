"""What a result was measured on."""

import platform
import re
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch


def describe_machine(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    versions: dict[str, str | None] = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("fslfast", "triton", "pykeops", "faiss-cpu", "easyfsl"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    if on_gpu:
        versions["cuda"] = torch.version.cuda
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else _processor(),
        "device_type": device.type,
        "processor": _processor(),
        "threads": torch.get_num_threads(),
        "driver": _driver() if on_gpu else None,
        "tf32": torch.backends.cuda.matmul.fp32_precision == "tf32" if on_gpu else None,
        "versions": versions,
    }


def _processor() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        match = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        if match:
            name = match[1]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def _driver() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        result = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
        return result.stdout.partition("\n")[0]
    return None
