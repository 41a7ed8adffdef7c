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

AUXILIARY_HEADS = {"inception_v3": ("AuxLogits",), "googlenet": ("aux1", "aux2")}


class MNASNet(models.MNASNet):
    """torchvision's own refuses weights that come without a version, and safetensors stores none.

    The name must stay the same, since a network's `repr` is part of an encoder's identity.
    """

    _load_from_state_dict = nn.Module._load_from_state_dict


def load(name: str, pretrained: bool, config: dict[str, Any] | None) -> LibraryModel:
    """Return the model of this name, with the settings of a stored `config` if there is one."""
    _check_name(name)
    weights = models.get_model_weights(name).DEFAULT
    network = _with_weights(name, weights) if pretrained else _without_weights(name, config)
    if config is None:
        steps = weights.transforms()
        config = preprocessing(
            steps.crop_size[0], steps.resize_size[0], steps.interpolation.value, steps.mean, steps.std
        )
        config["transform_input"] = getattr(network, "transform_input", False)
    if name in AUXILIARY_HEADS:
        network.aux_logits = False
        network.transform_input = config["transform_input"]
        for head in AUXILIARY_HEADS[name]:
            setattr(network, head, None)
    if type(network) is models.MNASNet:
        network.__class__ = MNASNet
    _remove_last_layer(network)
    return LibraryModel(f"torchvision:{name}", network, config)


def _check_name(name: str) -> None:
    names = models.list_models(models)
    if name not in names:
        similar = [other for other in names if other.startswith(name[:3].lower())]
        raise InputError(f"torchvision has no model {name!r}. It has: {listed(similar or names, 20)}.")


def _with_weights(name: str, weights: Any) -> Any:
    file_name = weights.url.rpartition("/")[2]
    is_downloaded = Path(hub.get_dir(), "checkpoints", file_name).exists()
    is_offline = os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    if is_offline and not is_downloaded:
        raise OSError("HF_HUB_OFFLINE forbids the download.")
    with redirect_stdout(sys.stderr):  # where it announces a download
        return models.get_model(name, weights=weights)


def _without_weights(name: str, config: dict[str, Any] | None) -> Any:
    if name in AUXILIARY_HEADS:
        return models.get_model(name, init_weights=False)
    if name.startswith("vit_") and config is not None and config.get("pretrained"):
        # Published weights set the number of positions, and those of vit_h_14 are not for the default size.
        return models.get_model(name, image_size=config["decoding"]["size"])
    return models.get_model(name)


def _remove_last_layer(network: nn.Module) -> None:
    linear_layers = [path for path, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    if linear_layers:
        network.set_submodule(linear_layers[-1], nn.Identity())
    else:  # SqueezeNet ends in a convolution
        network.classifier = nn.AdaptiveAvgPool2d(1)
