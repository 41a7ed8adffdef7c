"""`timm:NAME` and `timm:FOLDER`: any of its models, as pooled features."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from fsl_fast._utils.errors import InputError
from fsl_fast.encoders.backbones.library import LibraryModel, preprocessing

# The fields of a pretrained configuration that are not stored: where the weights were, and the classes' names.
UNUSED_FIELDS = (
    "url",
    "file",
    "state_dict",
    "hf_hub_id",
    "hf_hub_filename",
    "source",
    "label_names",
    "label_descriptions",
)
# The arguments that steer timm's factory and not the network. With them, a stored file could have others read.
FACTORY_ARGUMENTS = (
    "model_name",
    "pretrained",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
    "checkpoint_path",
    "cache_dir",
    "scriptable",
    "exportable",
    "no_jit",
    "model_cls",
    "variant",
    "model_cfg",
    "feature_cfg",
    "pretrained_strict",
    "pretrained_filter_fn",
    "kwargs_filter",
    "pretrained_model_args",
    "pruned",
)
# The arguments that timm gives to an architecture only if it also loads the weights.
ARGUMENTS_IF_PRETRAINED = {"fbnetc_100": {"bn_eps": 1e-3}}


def load(name: str, pretrained: bool, config: dict[str, Any] | None) -> LibraryModel:
    """Return the model of this name, or the one that a stored `config` describes."""
    if config is None:
        source = _source(name)
        if pretrained and source.startswith("local-dir:"):
            network = _from_folder(source)
        else:
            network = _create(source, pretrained=pretrained, num_classes=0)
        config = _preprocessing_of(network)
        config["model"] = _describe(source, network, pretrained)
    elif "model" in config and not pretrained:
        network = _rebuild(name, config["model"])
    else:  # an older file holds only the name
        network = _create(name, pretrained=pretrained, num_classes=0)
    return LibraryModel(f"timm:{name}", network, config)


def _source(name: str) -> str:
    """Return what timm calls the model. It takes a folder only with a prefix."""
    if name and Path(name).is_dir() and not timm.is_model(name):
        return f"local-dir:{name}"
    try:
        timm.models.parse_model_name(name)
    except (ValueError, AssertionError) as error:
        raise InputError(
            f"timm cannot make {name!r}, which is no folder and none of its names. Give timm:NAME, "
            "timm:hf-hub:REPO, or timm:FOLDER for one that holds weights and their config.json."
        ) from error
    return name


def _from_folder(source: str) -> nn.Module:
    """Return a folder's network. timm passes over weights that do not fit it, so it is compared with a random twin."""
    with torch.random.fork_rng([]):
        twin = _create(source, pretrained=False, num_classes=0)
    network = _create(source, pretrained=True, num_classes=0)
    pairs = zip(network.parameters(), twin.parameters(), strict=True)
    is_random = [weight.equal(drawn) for weight, drawn in pairs if weight.ndim > 1]
    if 2 * sum(is_random) > len(is_random):
        raise InputError(
            f"The weights in {source.removeprefix('local-dir:')} are not those of the network in its config.json. "
            "Give the folder as timm writes it."
        )
    return network


def _create(name: str, **arguments: Any) -> nn.Module:
    try:
        return timm.create_model(name, **arguments)
    except RuntimeError as error:
        if not str(error).startswith(("Unknown model", "Invalid pretrained tag", "No pretrained weights")):
            raise OSError(str(error)) from error  # of a download, or of the file that it left
        raise InputError(f"timm cannot make {name!r}: {error} `timm.list_pretrained()` gives its names.") from error


def _preprocessing_of(network: nn.Module) -> dict[str, Any]:
    steps = timm.data.resolve_model_data_config(network)
    size = steps["input_size"][-1]
    resized = int(size / steps["crop_pct"])
    fit = "squash" if steps["crop_mode"] == "squash" else "crop"
    return preprocessing(size, resized, steps["interpolation"], steps["mean"], steps["std"], fit)


def _describe(name: str, network: Any, pretrained: bool) -> dict[str, Any]:
    """Return, as JSON values, all that `_rebuild` needs to make this network with no folder and no download."""
    source, place = timm.models.parse_model_name(name)
    if source == "local-dir":
        _, architecture, arguments = timm.models._hub.load_model_config_from_path(place)
    elif source == "hf-hub":
        _, architecture, arguments = timm.models.load_model_config_from_hf(place)
    else:
        architecture, _ = timm.models.split_model_name_tag(place)
        arguments = {}
    if pretrained:
        arguments = ARGUMENTS_IF_PRETRAINED.get(architecture, {}) | arguments
    description = {
        "architecture": architecture,
        "model_args": _network_arguments(arguments),
        "pretrained_cfg": _network_fields(network.pretrained_cfg),
    }
    return json.loads(json.dumps(description))


def _rebuild(name: str, description: dict[str, Any]) -> nn.Module:
    """Return the network that `_describe` described, with random weights."""
    architecture = description["architecture"]
    if not timm.is_model(architecture):
        raise InputError(f"timm {timm.__version__} has no {architecture!r}, which timm:{name} needs. Upgrade timm.")
    arguments = _network_arguments(description["model_args"]) | {"num_classes": 0}
    pretrained_cfg = {
        key: tuple(value) if isinstance(value, list) else value  # JSON has no tuples
        for key, value in _network_fields(description["pretrained_cfg"]).items()
    }
    return _create(architecture, pretrained=False, pretrained_cfg=pretrained_cfg, **arguments)


def _network_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key not in FACTORY_ARGUMENTS}


def _network_fields(pretrained_cfg: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that bear on the network, and that the installed timm knows."""
    names = {field.name for field in fields(timm.models.PretrainedCfg)} - set(UNUSED_FIELDS)
    return {key: value for key, value in pretrained_cfg.items() if key in names}
