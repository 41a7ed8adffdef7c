"""The model that a run folder holds."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError
from fsl_fast.methods import MethodSource, method_name
from fsl_fast.methods.base import Method
from fsl_fast.models.blueprint import Blueprint, load_weights, stored_weights
from fsl_fast.runs.config import RunConfig, is_of_method
from fsl_fast.runs.reading import read_metrics, read_run
from fsl_fast.runs.writing import RunWriter, claiming

REPORTS = "_reports"  # where a model keeps the lines of its metrics.jsonl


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
    model.run_config, vars(model)[REPORTS] = config, read_metrics(Path(run))
    return model.to(device).eval()


def load_run_for(run: str | Path, methods: Iterable[MethodSource | None], device: str | torch.device) -> Method:
    """Of the `methods` that the user has named as heads, one may be the run's own."""
    own = (x for x in methods if x and not isinstance(x, Method) and is_of_method(Path(run), method_name(x)))
    return load_run(run, method=next(own, None), device=device)


def save_run(model: Method, out: str | Path, *, overwrite: bool = False) -> None:
    """Writes a run folder for a model that `train` or `load_run` returned, with the weights that it has now."""
    if not isinstance(model, Method) or model.run_config is None:
        raise InputError("model must be what train or load_run returns.")
    reports = vars(model).get(REPORTS, [])
    with claiming(folder := Path(out).expanduser(), overwrite=overwrite, resume=False):
        writer = RunWriter(folder, model.run_config, None)
        for report in reports:
            writer.report(report)
        writer.finish(stored_weights(model), reports[-1] if reports else None)


def load_backbone(folder: Path, backbone: str | nn.Module | None = None) -> tuple[nn.Module, RunConfig]:
    """A run's trained encoder alone."""
    path, config, tensors = read_run(folder)
    network = Blueprint.of_run(config).build_backbone(folder, backbone)
    load_weights(network, tensors, path, backbone_only=True)
    return network, config
