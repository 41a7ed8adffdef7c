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

# Any other form of the network, or of its processor, is left to transformers.
USUAL = {"model_type": "dinov2", "hidden_act": "gelu", "qkv_bias": True, "use_swiglu_ffn": False, "num_channels": 3}
ABSENT = ("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate", "quantization_config")
SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "mlp_ratio", "image_size", "patch_size")
STEPS = ("size", "crop_size", "do_center_crop", "do_normalize", "image_mean", "image_std", "resample")
FILES = ("config.json", "preprocessor_config.json", "model.safetensors")
# The published weights, and what was saved under transformers 4, have the names on the left.
RENAMED = {f"attention.attention.{x}.": f"attention.{x[0]}_proj." for x in ("query", "key", "value")}
RENAMED["attention.output.dense."] = "attention.o_proj."


class Dinov2(LibraryModel):
    num_features = len(pooling.PRIOR)

    def features(self, images: Tensor) -> Tensor:
        return self.network(images, (1.0,))[0][:, 0]

    def pooled_layers(self, images: Tensor) -> Tensor:
        cells = (side // self.config["model"]["patch_size"] for side in images.shape[2:])
        return pooling.pool(self.tokens(images), *cells)

    def tokens(self, images: Tensor) -> list[Tensor]:
        """Of the layers that are pooled."""
        with faster_linear_layers(images):
            return self.network((images - self.mean) / self.std, pooling.DEPTHS)


def load(name: str, pretrained: bool, config: dict[str, Any] | None) -> Dinov2 | None:
    """None if it is another network, or if its files are not on this machine."""
    if not pretrained:  # with a `config`, the caller has the weights
        return Dinov2(f"hf:{name}", _Network(config["model"]), config) if config and _suits(config["model"]) else None
    try:
        layout, steps, weights = (_local_file(name, file) for file in FILES)
        settings, processor = json.loads(layout.read_bytes()), json.loads(steps.read_bytes())
        if not (_suits(settings) and processor.keys() >= set(STEPS) and _is_usual(processor)):
            return None
        network = _Network(settings)
        network.load_state_dict(load_file(weights, backend="pread"), assign=True)
    except (OSError, ValueError, RuntimeError, SafetensorError):  # transformers may read it, or say what is wrong
        return None
    return Dinov2(f"hf:{name}", network.float(), processor_steps(processor) | {"model": settings, "use_pooler": True})


def _local_file(name: str, file: str) -> Path:
    if Path(name).is_dir():
        return Path(name, file)
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(path := try_to_load_from_cache(name, file), str):
        raise FileNotFoundError(file)
    return Path(path)


def _is_usual(processor: dict[str, Any]) -> bool:
    scaling = [
        processor.get(key, usual) == usual
        for key, usual in (("do_resize", True), ("do_rescale", True), ("rescale_factor", 1 / 255))
    ]
    is_cropped = processor["do_center_crop"] and list(processor["size"]) == ["shortest_edge"]
    return all(scaling) and is_cropped and str(processor.get("image_processor_type")).startswith("BitImageProcessor")


def _suits(settings: dict[str, Any]) -> bool:
    is_usual = USUAL.items() <= settings.items() and not any(map(settings.get, ABSENT))
    has_sizes = all(isinstance(settings.get(key), int) for key in SIZES) and "layer_norm_eps" in settings
    return is_usual and has_sizes and settings.get("use_mask_token", True)


class _Network(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        width, depth, heads, ratio, size, patch = (settings[key] for key in SIZES)
        eps = settings["layer_norm_eps"]
        self.embeddings = _Embeddings(width, patch, size // patch)
        self.layers = [_Layer(width, heads, ratio, eps) for _ in range(depth)]
        self.encoder = nn.ModuleDict({"layer": nn.ModuleList(self.layers)})
        self.layernorm = nn.LayerNorm(width, eps)

    def forward(self, images: Tensor, depths: tuple[float, ...]) -> list[Tensor]:
        """The tokens at these shares of its depth, each through the last norm."""
        tokens, found = self.embeddings(images), {}
        wanted = [max(1, round(depth * len(self.layers))) for depth in depths]
        for number, layer in enumerate(self.layers, 1):
            tokens = layer(tokens)
            if number in wanted:
                found[number] = self.layernorm(tokens)
        return [found[number] for number in wanted]

    def _load_from_state_dict(self, state: dict[str, Tensor], *given: Any) -> None:
        for key in list(state):
            for old, new in RENAMED.items():
                if old in key:
                    state[key.replace(old, new)] = state.pop(key)
        super()._load_from_state_dict(state, *given)


class _Embeddings(nn.Module):
    def __init__(self, width: int, patch: int, side: int) -> None:
        super().__init__()
        self.patch, self.side = patch, side
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.mask_token = nn.Parameter(torch.zeros(1, width))  # unused, but part of the weights' identity
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + side * side, width))
        self.patch_embeddings = nn.ModuleDict({"projection": nn.Conv2d(3, width, patch, patch)})

    def forward(self, images: Tensor) -> Tensor:
        project = self.patch_embeddings["projection"]
        with in_float32(images):
            # A CPU's convolution rounds by the size of the batch, and int8 would magnify the difference.
            is_plain = images.is_cpu and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
            patches = torch.cat([project(x) for x in images.contiguous().split(1)]) if is_plain else project(images)
            own, grid = (
                self.position_embeddings[:, :1],
                self.position_embeddings[:, 1:].mT.unflatten(2, (self.side, -1)),
            )
            if patches.shape[2:] != grid.shape[2:]:
                grid = functional.interpolate(grid, patches.shape[2:], mode="bicubic")
        return torch.cat([(self.cls_token + own).expand(images.shape[0], -1, -1), (patches + grid).flatten(2).mT], 1)


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, ratio: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        # In transformers' order, by which a checkpoint holds the optimiser's state.
        self.norm1 = nn.LayerNorm(width, eps)
        self.attention = nn.ModuleDict({f"{x}_proj": _Linear(width, width) for x in "qkvo"})
        self.layer_scale1 = nn.ParameterDict({"lambda1": torch.ones(width)})
        self.norm2 = nn.LayerNorm(width, eps)
        self.mlp = nn.ModuleDict({"fc1": _Linear(width, ratio * width), "fc2": _Linear(ratio * width, width)})
        self.layer_scale2 = nn.ParameterDict({"lambda1": torch.ones(width)})

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm1(tokens)
        q, k, v = (self.attention[f"{x}_proj"](normed).unflatten(2, (self.heads, -1)).transpose(1, 2) for x in "qkv")
        mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        tokens = tokens.addcmul(self.attention["o_proj"](mixed), self.layer_scale1["lambda1"])
        hidden = linear_gelu(self.norm2(tokens), self.mlp["fc1"].weight, self.mlp["fc1"].bias)
        return tokens.addcmul(self.mlp["fc2"](hidden), self.layer_scale2["lambda1"])


class _Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Its weights are always loaded, and drawing them would take as long."""
