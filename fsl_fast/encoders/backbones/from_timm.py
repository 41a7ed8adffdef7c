"""`timm:NAME`: any of its models, as pooled features."""

from typing import Any

import timm

from fsl_fast._utils.errors import InputError
from fsl_fast.encoders.backbones.library import LibraryModel, preprocessing


def load(name: str, pretrained: bool, config: dict[str, Any] | None) -> LibraryModel:
    try:
        network = timm.create_model(name, pretrained=pretrained, num_classes=0)
    except RuntimeError as error:
        if not str(error).startswith(("Unknown model", "Invalid pretrained tag", "No pretrained weights")):
            raise OSError(str(error)) from error  # of a download, or of the file that it left
        raise InputError(f"timm cannot make {name!r}: {error} `timm.list_pretrained()` gives its names.") from error
    if config is None:
        steps = timm.data.resolve_model_data_config(network)
        size = steps["input_size"][-1]
        resized, fit = int(size / steps["crop_pct"]), "squash" if steps["crop_mode"] == "squash" else "crop"
        config = preprocessing(size, resized, steps["interpolation"], steps["mean"], steps["std"], fit)
    return LibraryModel(f"timm:{name}", network, config)
