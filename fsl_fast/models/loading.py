"""The model that a run folder holds."""

from pathlib import Path

import torch
from torch import nn

from fsl_fast._utils.devices import choose_device
from fsl_fast.methods import MethodSource
from fsl_fast.methods.base import Method
from fsl_fast.models.blueprint import Blueprint, load_weights
from fsl_fast.runs.config import RunConfig
from fsl_fast.runs.reading import read_run


def load_run(
    run: str | Path,
    *,
    method: MethodSource | None = None,
    backbone: str | nn.Module | None = None,
    device: str | torch.device = "auto",
) -> Method:
    """The trained model, in evaluation mode. Pass `method` or `backbone` again if they were your own."""
    device = choose_device(device)
    path, config, tensors = read_run(Path(run))
    model = Blueprint.of_run(config).build(Path(run), method, backbone)
    assert isinstance(model, Method)
    load_weights(model, tensors, path)
    model.run_config = config
    return model.to(device).eval()


def load_backbone(folder: Path, backbone: str | nn.Module | None = None) -> tuple[nn.Module, RunConfig]:
    """A run's trained encoder alone."""
    path, config, tensors = read_run(folder)
    network = Blueprint.of_run(config).build_backbone(folder, backbone)
    load_weights(network, tensors, path, backbone_only=True)
    return network, config
