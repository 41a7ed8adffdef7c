"""`hf:REPO`: an image encoder of Hugging Face's transformers, from its hub or from a folder."""

import json
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from fsl_fast.backbones.library import LibraryModel, preprocessing
from fsl_fast.errors import InputError


class _Transformer(LibraryModel):
    def features(self, images: Tensor) -> Tensor:
        outputs = self.network(pixel_values=images)
        if self.config["use_pooler"] and getattr(outputs, "pooler_output", None) is not None:
            return outputs.pooler_output
        states = outputs.last_hidden_state
        return states[:, 0] if states.ndim == 3 else states.mean((2, 3))


def load(name: str, pretrained: bool, config: dict[str, Any] | None) -> LibraryModel:
    try:
        import transformers
    except ImportError as error:
        raise InputError(f"hf:{name} needs transformers. Install it with: pip install transformers") from error
    options = {"trust_remote_code": False}
    try:
        if pretrained:
            whole, report = transformers.AutoModel.from_pretrained(name, output_loading_info=True, **options)
            missing = report["missing_keys"]
        else:
            if config is None:
                layout = transformers.AutoConfig.from_pretrained(name, **options)
            else:
                layout = transformers.AutoConfig.for_model(**config["model"])
            whole, missing = transformers.AutoModel.from_config(layout, **options), []
        network = getattr(whole, "vision_model", whole).to(torch.float32)  # CLIP and its like have two towers
        if config is None:
            if network is whole and network.main_input_name != "pixel_values":
                raise InputError(f"hf:{name} is not an image encoder.")
            config = _preprocessing(transformers.AutoImageProcessor.from_pretrained(name, **options))
            layout = json.loads(whole.config.to_json_string(use_diff=False))
            config["model"] = {key: value for key, value in layout.items() if key not in ("id2label", "label2id")}
            # A classifier's checkpoint may have no pooler, which then holds random weights.
            config["use_pooler"] = not any("pooler" in key for key in missing)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"transformers cannot make {name!r}: {str(error).splitlines()[0]}") from error
    return _Transformer(f"hf:{name}", network, config)


def _preprocessing(processor: Any) -> dict[str, Any]:
    steps = processor.to_dict()
    shorter, crop_share = steps["size"].get("shortest_edge"), steps.get("crop_pct")
    size = shorter or steps["size"]["height"]
    if steps.get("do_center_crop"):
        size, resized = steps["crop_size"]["height"], size
    elif crop_share:  # ConvNeXt's processor, which ResNet shares, squashes from 384 pixels
        resized = int(size / crop_share) if size < 384 else None
    else:
        resized = shorter
    mean, std = (steps["image_mean"], steps["image_std"]) if steps.get("do_normalize") else ([0.0] * 3, [1.0] * 3)
    return preprocessing(size, resized, Image.Resampling(int(steps["resample"])).name, mean, std)
