"""`timm:NAME`: any of its models, as pooled features."""

from typing import Any

import timm

from fsl_fast._utils.errors import InputError
from fsl_fast.encoders.backbones.library import LibraryModel, preprocessing


def load(name: str, pretrained: bool, config: dict[str, Any] | None) -> LibraryModel:
    try:
        network = timm.create_model(name, pretrained=pretrained, num_classes=0)
    except RuntimeError as error:
        raise InputError(f"timm cannot make {name!r}: {error} `timm.list_pretrained()` gives its names.") from error
    if config is None:
        steps = timm.data.resolve_model_data_config(network)
        size = steps["input_size"][-1]
        resized = None if steps["crop_mode"] == "squash" else int(size / steps["crop_pct"])
        config = preprocessing(size, resized, steps["interpolation"], steps["mean"], steps["std"])
    return LibraryModel(f"timm:{name}", network, config)
