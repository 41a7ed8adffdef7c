"""Which device to compute on, and in which precision."""

import torch

from fsl_fast.errors import InputError, check_choice


def choose_device(device: str | torch.device = "auto") -> torch.device:
    """`"auto"` is the current CUDA card if there is one, and the CPU otherwise."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise InputError(f"Unknown device {str(device)!r}. Choose from: auto, cpu, cuda, cuda:N.")
    if kind == "cpu":
        return torch.device("cpu")
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= cards:
        raise InputError(
            f"Device {str(device)!r} is not available: PyTorch sees {cards} CUDA cards. Use --device auto."
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def choose_precision(precision: str, device: torch.device) -> str:
    """`"auto"` is bfloat16 only where the hardware has it: emulated, it is many times slower than float32."""
    check_choice("precision", precision, ("auto", "float32", "bfloat16"))
    if precision != "auto":
        return precision
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return "bfloat16" if native else "float32"
