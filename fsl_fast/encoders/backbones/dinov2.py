"""DINOv2 (Oquab et al., 2023), the default encoder, without transformers: importing that takes longer than most jobs.

It computes what transformers' `Dinov2Model` does, and its weights have the same names.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.tensors import in_float32
from fsl_fast.encoders.backbones import pooling
from fsl_fast.encoders.backbones.library import LibraryModel, processor_steps
from fsl_fast.encoders.backbones.linear_layers import faster_linear_layers, linear_gelu

IMPLEMENTATION = "fslfast"  # what a stored config calls this file's network

# Any other form of the network, or of its processor, is left to transformers.
REQUIRED_SETTINGS = {
    "model_type": "dinov2",
    "hidden_act": "gelu",
    "qkv_bias": True,
    "use_swiglu_ffn": False,
    "num_channels": 3,
}
UNSUPPORTED_SETTINGS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate", "quantization_config")
SIZE_SETTINGS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "mlp_ratio", "image_size", "patch_size")
PROCESSOR_KEYS = {"size", "crop_size", "do_center_crop", "do_normalize", "image_mean", "image_std", "resample"}
PROCESSOR_DEFAULTS = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255}

# The published weights, and what was saved under transformers 4, have the names on the left.
RENAMED_WEIGHTS = {
    "attention.attention.query.": "attention.q_proj.",
    "attention.attention.key.": "attention.k_proj.",
    "attention.attention.value.": "attention.v_proj.",
    "attention.output.dense.": "attention.o_proj.",
}


class Dinov2(LibraryModel):
    """DINOv2, which gives the pooled features of several layers as well as its class token."""

    num_features = len(pooling.PRIOR)

    def features(self, images: Tensor) -> Tensor:
        (tokens,) = self.network(images, (1.0,))
        return tokens[:, 0]

    def pooled_layers(self, images: Tensor) -> Tensor:
        patch_size = self.config["model"]["patch_size"]
        height, width = images.shape[2:]
        return pooling.pool(self.tokens(images), height // patch_size, width // patch_size)

    def tokens(self, images: Tensor) -> list[Tensor]:
        """Return the tokens of each layer that is pooled."""
        with faster_linear_layers(images):
            return self.network((images - self.mean) / self.std, pooling.DEPTHS)


def load(name: str, pretrained: bool, config: dict[str, Any] | None) -> Dinov2 | None:
    """Return the model, or None if transformers must run it or its files are not on this machine."""
    if pretrained:
        return _load_published(name)
    if config is None or not _was_run_here(config):
        return None
    return Dinov2(f"hf:{name}", _Network(config["model"]), config)  # the caller has the weights


def rename_weights(state: dict[str, Tensor]) -> None:
    """Give the published weights, in place, the names that this file and transformers 5 have for them."""
    for key in list(state):
        for old, new in RENAMED_WEIGHTS.items():
            if old in key:
                state[key.replace(old, new)] = state.pop(key)


def _was_run_here(config: dict[str, Any]) -> bool:
    """Return whether this file's network, and not that of transformers, is the one for a stored config.

    The two give the same class token, but other pooled features and other patches.
    """
    if "implementation" in config:
        return config["implementation"] == IMPLEMENTATION
    # Older files do not say. Only a processor that was measured through transformers left "floor" in the decoding.
    # The oldest have no "floor" although transformers ran them, but it gave them nothing beyond the class token.
    return "floor" not in config["decoding"] and is_supported_network(config["model"])


def _load_published(name: str) -> Dinov2 | None:
    try:
        settings = json.loads(_local_file(name, "config.json").read_bytes())
        processor = json.loads(_local_file(name, "preprocessor_config.json").read_bytes())
        weights_file = _local_file(name, "model.safetensors")
        if not (is_supported_network(settings) and _is_supported_processor(processor)):
            return None
        network = _Network(settings)
        network.load_state_dict(load_file(weights_file, backend="pread"), assign=True)
    except (OSError, ValueError, RuntimeError, SafetensorError):  # transformers may read it, or say what is wrong
        return None
    steps = processor_steps(processor)
    steps["decoding"]["floor"] = True  # as its processor places the crop
    config = steps | {"model": settings, "use_pooler": True, "implementation": IMPLEMENTATION}
    return Dinov2(f"hf:{name}", network.float(), config)


def _local_file(name: str, file: str) -> Path:
    """Return the path of a model's file, in its own folder or in Hugging Face's cache."""
    if Path(name).is_dir():
        return Path(name, file)
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(name, file)
    if not isinstance(path, str):
        raise FileNotFoundError(file)
    return Path(path)


def _is_supported_processor(processor: dict[str, Any]) -> bool:
    if not processor.keys() >= PROCESSOR_KEYS:
        return False
    has_defaults = all(processor.get(key, default) == default for key, default in PROCESSOR_DEFAULTS.items())
    is_cropped = processor["do_center_crop"] and list(processor["size"]) == ["shortest_edge"]
    return has_defaults and is_cropped and str(processor.get("image_processor_type")).startswith("BitImageProcessor")


def is_supported_network(settings: dict[str, Any]) -> bool:
    return (
        REQUIRED_SETTINGS.items() <= settings.items()
        and not any(settings.get(key) for key in UNSUPPORTED_SETTINGS)
        and all(isinstance(settings.get(key), int) for key in SIZE_SETTINGS)
        and "layer_norm_eps" in settings
        and settings.get("use_mask_token", True)
    )


class _Network(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        width = settings["hidden_size"]
        patch_size = settings["patch_size"]
        eps = settings["layer_norm_eps"]
        self.embeddings = _Embeddings(width, patch_size, settings["image_size"] // patch_size)
        self.layers = [
            _Layer(width, settings["num_attention_heads"], settings["mlp_ratio"], eps)
            for _ in range(settings["num_hidden_layers"])
        ]
        self.encoder = nn.ModuleDict({"layer": nn.ModuleList(self.layers)})
        self.layernorm = nn.LayerNorm(width, eps)

    def forward(self, images: Tensor, depths: tuple[float, ...]) -> list[Tensor]:
        """Return the tokens at these shares of the network's depth, each through the last norm."""
        wanted = [max(1, round(depth * len(self.layers))) for depth in depths]
        tokens = self.embeddings(images)
        outputs = {}
        for number, layer in enumerate(self.layers, 1):
            tokens = layer(tokens)
            if number in wanted:
                outputs[number] = self.layernorm(tokens)
        return [outputs[number] for number in wanted]

    def _load_from_state_dict(self, state: dict[str, Tensor], *args: Any) -> None:
        rename_weights(state)
        super()._load_from_state_dict(state, *args)


class _Embeddings(nn.Module):
    """The first tokens: the class token and the projected patches, each with its position added."""

    def __init__(self, width: int, patch: int, side: int) -> None:
        super().__init__()
        self.patch = patch
        self.side = side
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.mask_token = nn.Parameter(torch.zeros(1, width))  # unused, but part of the weights' identity
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + side * side, width))
        self.patch_embeddings = nn.ModuleDict({"projection": nn.Conv2d(3, width, patch, patch)})

    def forward(self, images: Tensor) -> Tensor:
        with in_float32(images):
            patches = self._project(images)
            class_position = self.position_embeddings[:, :1]
            patch_positions = self.position_embeddings[:, 1:].mT.unflatten(2, (self.side, -1))
            if patches.shape[2:] != patch_positions.shape[2:]:
                patch_positions = functional.interpolate(patch_positions, patches.shape[2:], mode="bicubic")
        class_tokens = (self.cls_token + class_position).expand(images.shape[0], -1, -1)
        patch_tokens = (patches + patch_positions).flatten(2).mT
        return torch.cat([class_tokens, patch_tokens], 1)

    def _project(self, images: Tensor) -> Tensor:
        projection = self.patch_embeddings["projection"]
        if not images.is_cpu or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return projection(images)
        # A CPU's convolution rounds by the size of the batch, and int8 would magnify the difference.
        return torch.cat([projection(image) for image in images.contiguous().split(1)])


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, mlp_ratio: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        # These are in transformers' order, by which a checkpoint holds the optimiser's state.
        self.norm1 = nn.LayerNorm(width, eps)
        self.attention = nn.ModuleDict(
            {name: _Linear(width, width) for name in ("q_proj", "k_proj", "v_proj", "o_proj")}
        )
        self.layer_scale1 = nn.ParameterDict({"lambda1": torch.ones(width)})
        self.norm2 = nn.LayerNorm(width, eps)
        self.mlp = nn.ModuleDict({"fc1": _Linear(width, mlp_ratio * width), "fc2": _Linear(mlp_ratio * width, width)})
        self.layer_scale2 = nn.ParameterDict({"lambda1": torch.ones(width)})

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm1(tokens)
        queries = self._split_heads(self.attention["q_proj"](normed))
        keys = self._split_heads(self.attention["k_proj"](normed))
        values = self._split_heads(self.attention["v_proj"](normed))
        attended = functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
        tokens = tokens.addcmul(self.attention["o_proj"](attended), self.layer_scale1["lambda1"])
        hidden = linear_gelu(self.norm2(tokens), self.mlp["fc1"].weight, self.mlp["fc1"].bias)
        return tokens.addcmul(self.mlp["fc2"](hidden), self.layer_scale2["lambda1"])

    def _split_heads(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(2, (self.heads, -1)).transpose(1, 2)


class _Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Do nothing. The weights are always loaded, and drawing them would take as long as that."""
