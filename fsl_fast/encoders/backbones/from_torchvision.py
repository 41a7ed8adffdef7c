"""`torchvision:NAME`: any of its classification models, without the last layer."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from torch import hub, nn
from torchvision import models

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.encoders.backbones.library import LibraryModel, preprocessing

WITH_AUXILIARY_HEADS = {"inception_v3": ("AuxLogits",), "googlenet": ("aux1", "aux2")}


def load(name: str, pretrained: bool, config: dict[str, Any] | None) -> LibraryModel:
    known = models.list_models(models)
    if name not in known:
        alike = [other for other in known if other.startswith(name[:3].lower())]
        raise InputError(f"torchvision has no model {name!r}. It has: {listed(alike or known, 20)}.")
    weights = models.get_model_weights(name).DEFAULT
    options: dict[str, Any] = {"init_weights": False} if name in WITH_AUXILIARY_HEADS else {}
    if pretrained:
        is_there = Path(hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2]).exists()
        if not is_there and os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
            raise OSError("HF_HUB_OFFLINE forbids the download.")
        with redirect_stdout(sys.stderr):  # where it announces a download
            network = models.get_model(name, weights=weights)
    else:
        network = models.get_model(name, **options)
    if config is None:
        steps = weights.transforms()
        config = preprocessing(
            steps.crop_size[0], steps.resize_size[0], steps.interpolation.value, steps.mean, steps.std
        )
        config["transform_input"] = getattr(network, "transform_input", False)
    if name in WITH_AUXILIARY_HEADS:
        network.aux_logits, network.transform_input = False, config["transform_input"]
        for head in WITH_AUXILIARY_HEADS[name]:
            setattr(network, head, None)
    layers = [path for path, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    if layers:
        network.set_submodule(layers[-1], nn.Identity())
    else:  # SqueezeNet ends in a convolution
        network.classifier = nn.AdaptiveAvgPool2d(1)
    return LibraryModel(f"torchvision:{name}", network, config)
