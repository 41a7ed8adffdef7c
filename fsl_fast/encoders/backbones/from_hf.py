"""`hf:REPO`: an image encoder of Hugging Face's transformers, from its hub or from a folder."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.errors import InputError
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.encoders.backbones.processors import measured_steps

DOWNLOAD_SIZES = {"facebook/dinov2-small": " (88 MB)", "google/siglip-base-patch16-224": " (813 MB)"}
MIN_TOKENS = 8

logger = logging.getLogger(__name__)


class _Transformer(LibraryModel):
    def features(self, images: Tensor) -> Tensor:
        more = {}
        if self.config["model"].get("model_type") == "vit_mae":  # which would shuffle the patches at random
            patches = images.shape[2] * images.shape[3] // self.config["model"]["patch_size"] ** 2
            more["noise"] = torch.arange(patches, device=images.device).expand(images.shape[0], -1)
        outputs = self.network(pixel_values=images, **more)
        if self.config["use_pooler"] and getattr(outputs, "pooler_output", None) is not None:
            return outputs.pooler_output
        states = outputs.last_hidden_state
        return states[:, 0] if states.ndim == 3 else states.mean((2, 3))


def load(name: str, pretrained: bool, config: dict[str, Any] | None) -> LibraryModel:
    try:
        if config is not None and not pretrained:
            with _without_notes():
                whole = transformers.AutoModel.from_config(_layout(name, config["model"]), trust_remote_code=False)
        else:
            whole, config = _fetch(name, pretrained)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"transformers cannot make {name!r}: {str(error).splitlines()[0]}") from error
    # CLIP and its like have two towers.
    return _Transformer(f"hf:{name}", getattr(whole, "vision_model", whole).to(torch.float32), config)


@torch.no_grad()
def embed_texts(name: str, groups: Sequence[Sequence[str]]) -> Tensor | None:
    """A row for each group of texts, as long as the model's scale. None if it has no tower for text."""
    whole, _ = _fetch(name, pretrained=True)
    if not all(hasattr(whole, part) for part in ("vision_model", "get_text_features", "logit_scale")):
        return None
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, local_files_only=True)
        is_whole = len(tokenizer) > MIN_TOKENS  # some versions make an empty one where its files are missing
    except (OSError, ValueError, TypeError):
        is_whole = False
    if not is_whole:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    length, rows = whole.config.text_config.max_position_embeddings, []
    for texts in groups:
        texts = [text.encode(errors="replace").decode() for text in texts]
        tokens = tokenizer(texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        output = whole.float().get_text_features(**tokens)
        rows.append(functional.normalize(getattr(output, "pooler_output", output)).mean(0))
    found = functional.normalize(torch.stack(rows)) * whole.logit_scale.exp()
    if projection := getattr(whole, "visual_projection", None):  # CLIP's, which an image's embedding has not passed
        found = found @ projection.weight / (projection.weight.norm() / projection.in_features**0.5)
    return found


def _fetch(name: str, pretrained: bool) -> tuple[Any, dict[str, Any]]:
    """What is on this machine is taken without asking the hub, which is faster and works with no network."""
    try:
        with _without_bars():
            return _published(name, pretrained, local_files_only=True, trust_remote_code=False)
    except OSError:
        if Path(name).exists():
            raise
    logger.info("Downloading %s%s from Hugging Face, once", name, DOWNLOAD_SIZES.get(name, ""))
    return _published(name, pretrained, trust_remote_code=False)


def _published(name: str, pretrained: bool, **options: Any) -> tuple[Any, dict[str, Any]]:
    with _without_notes():
        layout = _layout(name, _settings(transformers.AutoConfig.from_pretrained(name, **options)))
    if pretrained:
        # By default it swaps layers for native code from the hub. Older versions do not, and refuse the keyword.
        own_layers = {"use_kernels": False} if hasattr(transformers.PreTrainedModel, "use_kernels") else {}
        whole, report = transformers.AutoModel.from_pretrained(
            name, config=layout, output_loading_info=True, **own_layers, **options
        )
        missing = report["missing_keys"]
    else:
        whole, missing = transformers.AutoModel.from_config(layout, trust_remote_code=False), []
    if not hasattr(whole, "vision_model") and whole.main_input_name != "pixel_values":
        raise InputError(f"hf:{name} is not an image encoder.")
    config = measured_steps(name, transformers.AutoImageProcessor.from_pretrained(name, **options))
    config["model"] = _settings(whole.config)
    # A classifier's checkpoint may have no pooler, which then holds random weights.
    config["use_pooler"] = not any("pooler" in key for key in missing)
    return whole, config


def _settings(layout: Any) -> dict[str, Any]:
    settings = json.loads(layout.to_json_string(use_diff=False))
    return {key: value for key, value in settings.items() if key not in ("id2label", "label2id")}


def _layout(name: str, settings: dict[str, Any]) -> Any:
    """The configuration of a network that fetches no code. Quantised ones do, and some for text as they are built."""
    if _is_quantised(settings):
        raise InputError(f"hf:{name} is quantised, and fslfast computes in float32. Use the model it was made from.")
    unmasked = {"mask_ratio": 0.0} if settings.get("model_type") == "vit_mae" else {}  # it masks outside training too
    layout = transformers.AutoConfig.for_model(**_without_code(settings) | unmasked)
    network = transformers.MODEL_MAPPING.get(type(layout), None)
    if not hasattr(layout, "vision_config") and getattr(network, "main_input_name", None) != "pixel_values":
        raise InputError(f"hf:{name} is not an image encoder.")
    return layout


def _is_quantised(settings: dict[str, Any]) -> bool:
    parts = (value for value in settings.values() if isinstance(value, dict))  # such as one tower of two
    return bool(settings.get("quantization_config")) or any(map(_is_quantised, parts))


def _without_code(layout: dict[str, Any]) -> dict[str, Any]:
    """These settings can name code on the hub, and neither a repository nor a stored file may run any."""
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in layout.items()
        if not any(
            word in key for word in ("implementation", "auto_map", "remote_code", "kernel_config", "use_kernels")
        )
    }


@contextmanager
def _without_notes() -> Iterator[None]:
    """Such as on the token ids of SigLIP's default configuration, which no user can mend."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)


@contextmanager
def _without_bars() -> Iterator[None]:
    had_bars = transformers.logging.is_progress_bar_enabled()
    if had_bars:
        transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()
