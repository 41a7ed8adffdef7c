"""`hf:REPO`: an image encoder of Hugging Face's transformers, from its hub or from a folder."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.errors import InputError
from fsl_fast.encoders.backbones import dinov2
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.encoders.backbones.processors import measured_steps

IMPLEMENTATION = "transformers"  # what a stored config calls this file's networks
DOWNLOAD_SIZES = {"facebook/dinov2-small": " (88 MB)", "google/siglip-base-patch16-224": " (813 MB)"}
MIN_TOKENS = 8  # a tokenizer with no more than these is empty
# A setting with one of these in its name can name code on the hub.
CODE_SETTINGS = ("implementation", "auto_map", "remote_code", "kernel_config", "use_kernels")

logger = logging.getLogger(__name__)


class _Transformer(LibraryModel):
    def features(self, images: Tensor) -> Tensor:
        settings = self.config["model"]
        if settings.get("model_type") == "vit_mae":  # which would shuffle the patches at random
            num_patches = images.shape[2] * images.shape[3] // settings["patch_size"] ** 2
            in_order = torch.arange(num_patches, device=images.device).expand(images.shape[0], -1)
            outputs = self.network(pixel_values=images, noise=in_order)
        else:
            outputs = self.network(pixel_values=images)
        if self.config["use_pooler"] and getattr(outputs, "pooler_output", None) is not None:
            return outputs.pooler_output
        states = outputs.last_hidden_state
        return states[:, 0] if states.ndim == 3 else states.mean((2, 3))

    def _load_from_state_dict(self, state: dict[str, Tensor], *args: Any) -> None:
        # The file may have been saved under a version of transformers that had other names for DINOv2's weights.
        is_dinov2 = self.config["model"].get("model_type") == "dinov2"
        if is_dinov2 and any("attention.q_proj." in name for name, _ in self.network.named_parameters()):
            dinov2.rename_weights(state)
        super()._load_from_state_dict(state, *args)


def load(name: str, pretrained: bool, config: dict[str, Any] | None) -> LibraryModel:
    """Return the model of this name, or the one that a stored `config` describes."""
    try:
        if config is not None and not pretrained:
            model = _rebuild(name, config)
        else:
            model, config = _fetch(name, pretrained)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"transformers cannot make {name!r}: {str(error).splitlines()[0]}") from error
    image_tower = getattr(model, "vision_model", model)  # CLIP and its like have two towers
    return _Transformer(f"hf:{name}", image_tower.to(torch.float32), config)


@torch.no_grad()
def embed_texts(name: str, groups: Sequence[Sequence[str]]) -> Tensor | None:
    """Return a row for each group of texts, as long as the model's scale, or None if it has no tower for text."""
    model, _ = _fetch(name, pretrained=True)
    if not all(hasattr(model, part) for part in ("vision_model", "get_text_features", "logit_scale")):
        return None
    tokenizer = _fetch_tokenizer(name)
    length = model.config.text_config.max_position_embeddings
    group_means = []
    for group in groups:
        texts = [text.encode(errors="replace").decode() for text in group]
        # SigLIP learnt on lower case, which the tokenizer of SigLIP 2 may not make.
        if model.config.model_type.startswith("siglip"):
            texts = [text.lower() for text in texts]
        tokens = tokenizer(texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        output = model.float().get_text_features(**tokens)
        features = getattr(output, "pooler_output", output)
        group_means.append(functional.normalize(features).mean(0))
    embeddings = functional.normalize(torch.stack(group_means)) * model.logit_scale.exp()
    projection = getattr(model, "visual_projection", None)
    if projection is not None:  # CLIP's, which an image's embedding has not passed
        gain = projection.weight.norm() / projection.in_features**0.5
        embeddings = embeddings @ projection.weight / gain
    return embeddings


def _fetch_tokenizer(name: str) -> Any:
    with suppress(OSError, ValueError, TypeError):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, local_files_only=True)
        if len(tokenizer) > MIN_TOKENS:  # some versions make an empty one where its files are missing
            return tokenizer
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _rebuild(name: str, config: dict[str, Any]) -> Any:
    """Return the model that a stored config describes, with random weights."""
    implementation = config.get("implementation", IMPLEMENTATION)
    if implementation != IMPLEMENTATION:
        raise InputError(f"hf:{name} was run by {implementation!r}, which this fslfast does not have. Upgrade it.")
    with _without_warnings():
        return transformers.AutoModel.from_config(_model_config(name, config["model"]), trust_remote_code=False)


def _fetch(name: str, pretrained: bool) -> tuple[Any, dict[str, Any]]:
    """Return the published model, and the config to store for it.

    What is on this machine is taken without asking the hub, which is faster and works with no network.
    """
    try:
        with _without_progress_bars():
            return _load_published(name, pretrained, local_files_only=True, trust_remote_code=False)
    except OSError:
        if Path(name).exists():
            raise
    logger.info("Downloading %s%s from Hugging Face, once", name, DOWNLOAD_SIZES.get(name, ""))
    return _load_published(name, pretrained, trust_remote_code=False)


def _load_published(name: str, pretrained: bool, **options: Any) -> tuple[Any, dict[str, Any]]:
    with _without_warnings():
        model_config = _model_config(name, _as_settings(transformers.AutoConfig.from_pretrained(name, **options)))
    if pretrained:
        # By default it swaps layers for native code from the hub. Older versions do not, and refuse the keyword.
        no_kernels = {"use_kernels": False} if hasattr(transformers.PreTrainedModel, "use_kernels") else {}
        model, report = transformers.AutoModel.from_pretrained(
            name, config=model_config, output_loading_info=True, **no_kernels, **options
        )
        missing_keys = report["missing_keys"]
        if 2 * len(missing_keys) > len(model.state_dict()):  # transformers would go on with random ones
            raise InputError(
                f"The weights of hf:{name} are not those of the network in its config.json. Give the folder as "
                "save_pretrained writes it."
            )
    else:
        model = transformers.AutoModel.from_config(model_config, trust_remote_code=False)
        missing_keys = []
    if not hasattr(model, "vision_model") and model.main_input_name != "pixel_values":
        raise InputError(f"hf:{name} is not an image encoder.")
    config = measured_steps(name, transformers.AutoImageProcessor.from_pretrained(name, **options))
    config["model"] = _as_settings(model.config)
    # A classifier's checkpoint may have no pooler, which then holds random weights.
    config["use_pooler"] = not any("pooler" in key for key in missing_keys)
    config["implementation"] = IMPLEMENTATION
    return model, config


def _as_settings(model_config: Any) -> dict[str, Any]:
    """Return transformers' configuration as JSON values, without the classes' names."""
    settings = json.loads(model_config.to_json_string(use_diff=False))
    return {key: value for key, value in settings.items() if key not in ("id2label", "label2id")}


def _model_config(name: str, settings: dict[str, Any]) -> Any:
    """Return transformers' configuration for these settings, unless its network would fetch code.

    Quantised networks do, and so do some for text as they are built.
    """
    if _is_quantised(settings):
        raise InputError(f"hf:{name} is quantised, and fslfast computes in float32. Use the model it was made from.")
    settings = _without_code(settings)
    if settings.get("model_type") == "vit_mae":  # it masks outside training too
        settings["mask_ratio"] = 0.0
    model_config = transformers.AutoConfig.for_model(**settings)
    model_class = transformers.MODEL_MAPPING.get(type(model_config), None)
    if not hasattr(model_config, "vision_config") and getattr(model_class, "main_input_name", None) != "pixel_values":
        raise InputError(f"hf:{name} is not an image encoder.")
    return model_config


def _is_quantised(settings: dict[str, Any]) -> bool:
    if settings.get("quantization_config"):
        return True
    parts = [value for value in settings.values() if isinstance(value, dict)]  # such as one tower of two
    return any(_is_quantised(part) for part in parts)


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a copy without the settings that can name code: neither a repository nor a stored file may run any."""
    kept = {}
    for key, value in settings.items():
        if not any(word in key for word in CODE_SETTINGS):
            kept[key] = _without_code(value) if isinstance(value, dict) else value
    return kept


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Hide transformers' warnings, such as that on the token ids of SigLIP's defaults, which no user can mend."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    had_bars = transformers.logging.is_progress_bar_enabled()
    if had_bars:
        transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()
