"""How exactly an encoder works outside training."""

import torch
from torch import nn

from fsl_fast._utils.devices import choose_precision
from fsl_fast._utils.errors import InputError, check_choice
from fsl_fast.encoders.backbones.dinov2 import Dinov2
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.encoders.backbones.linear_layers import Precision
from fsl_kernels.native import library

PRECISIONS = ("auto", "float32", "bfloat16", "int8")


def precision_for(backbone: nn.Module, asked: str, device: torch.device) -> Precision:
    """`"auto"` takes fewer bits only for DINOv2, on which their effect has been measured."""
    check_choice("precision", asked, PRECISIONS)
    if asked == "auto":
        return Precision(fastest_precision(device) if isinstance(backbone, Dinov2) else "float32")
    if asked != "float32" and not isinstance(backbone, LibraryModel):
        raise InputError(f"--precision {asked} is for an hf:, timm: or torchvision: encoder. Leave it out.")
    if asked == "int8" and (device.type != "cpu" or library.failure()):
        raise InputError("--precision int8 needs --device cpu and the native backend, which 'fslfast doctor' checks.")
    return Precision(asked)


def fastest_precision(device: torch.device) -> str:
    """On a CPU, an instruction does twice as many products in int8 as in bfloat16. But our int8 does not use AMX."""
    has_int8 = device.type == "cpu" and library.instruction_sets()[0] != "portable" and not library.failure()
    has_amx = torch.cpu.get_capabilities().get("amx_bf16", False)
    chosen = choose_precision("auto", device)
    return "int8" if has_int8 and not (has_amx and chosen == "bfloat16") else chosen
