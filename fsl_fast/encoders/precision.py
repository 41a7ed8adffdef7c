"""In how many bits an encoder computes outside training."""

import warnings

import torch
from torch import nn

from fsl_fast._utils.devices import choose_precision
from fsl_fast._utils.errors import InputError, check_choice
from fsl_fast.encoders.backbones.dinov2 import Dinov2
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_kernels.native import library

PRECISIONS = ("auto", "float32", "bfloat16", "int8")


def resolve_precision(backbone: nn.Module, asked: str, device: torch.device) -> str:
    """Return the precision that will run. `"auto"` takes fewer bits only for DINOv2, where they have been measured."""
    check_choice("precision", asked, PRECISIONS)
    if asked == "auto":
        return fastest_precision(device) if isinstance(backbone, Dinov2) else "float32"
    if asked != "float32" and not isinstance(backbone, LibraryModel):
        raise InputError(f"--precision {asked} is for an hf:, timm: or torchvision: encoder. Leave it out.")
    if asked == "int8" and not _runs_int8(device):
        raise InputError("--precision int8 needs --device cpu and the native backend, which 'fslfast doctor' checks.")
    return asked


def precision_like(stored: str, device: torch.device) -> str:
    """Return the precision in which stored features were computed or, where that cannot run, float32."""
    if stored == "int8" and not _runs_int8(device):
        warnings.warn(
            "The examples were encoded in int8, which needs a CPU and the native backend. Here float32 is used, "
            "so scores may differ a little. Fit again to avoid that.",
            stacklevel=2,
        )
        return "float32"
    return stored


def fastest_precision(device: torch.device) -> str:
    """Return the fastest precision for DINOv2 on this device.

    On a CPU, an instruction does twice as many products in int8 as in bfloat16. But our int8 does not use AMX.
    """
    has_fast_int8 = _runs_int8(device) and library.instruction_sets()[0] != "portable"
    has_amx = torch.cpu.get_capabilities().get("amx_bf16", False)
    for_training = choose_precision("auto", device)
    if has_fast_int8 and not (has_amx and for_training == "bfloat16"):
        return "int8"
    return for_training


def _runs_int8(device: torch.device) -> bool:
    return device.type == "cpu" and not library.failure()
