"""A model as JSON and tensors, from which it is built again with no download and no code from the file."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast.encoders.backbones import backbone_name, build_backbone, from_library
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.encoders.network import Network
from fsl_fast.methods import MethodSource, build_method, method_name, stored_method
from fsl_fast.methods.base import Info, Method
from fsl_fast.runs.config import RunConfig


@dataclass(frozen=True)
class Blueprint:
    method: str | None  # None for a backbone alone
    options: dict[str, Any]
    info: dict[str, int]
    backbone: str
    backbone_config: dict[str, Any] | None
    image_shape: list[int]

    @classmethod
    def of(cls, network: Network, image_shape: list[int]) -> "Blueprint":
        config = network.backbone.config if isinstance(network.backbone, LibraryModel) else None
        backbone = backbone_name(network.backbone), config, image_shape
        if not isinstance(network, Method):
            return cls(None, {}, {}, *backbone)
        return cls(method_name(network), network.options, asdict(network.info), *backbone)

    @classmethod
    def of_run(cls, run: RunConfig) -> "Blueprint":
        info = Info(run.width, run.num_classes, run.settings["way"], run.metadata_width)
        return cls(run.method, run.options, asdict(info), run.backbone, run.backbone_config, run.image_shape)

    def build(self, owner: Path, method: MethodSource | None, backbone: str | nn.Module | None) -> Network:
        """With fresh weights. `method` and `backbone` are the user's own parts, and `owner` is for messages."""
        if isinstance(method, Method):
            return method
        kind = self.method and stored_method(self.method, method, owner)
        with seeded_torch(0, torch.device("cpu")):
            built = self.build_backbone(owner, backbone)
            if not kind:
                return Network(built)
            return build_method(kind, built, Info(**self.info), self.options)

    def build_backbone(self, owner: Path, backbone: str | nn.Module | None) -> nn.Module:
        check_given("backbone", backbone, self.backbone, owner)
        source = self.backbone if backbone is None else backbone
        stored = self.backbone_config if source == self.backbone else None
        return build_backbone(from_library(source, pretrained=False, config=stored), self.image_shape)


def check_given(kind: str, given: object, name: str, owner: Path) -> None:
    if given is None and name.startswith("custom:"):
        raise InputError(f"{owner} has a {kind} of its own ({name}). In Python, pass it again as {kind}=.")


def stored_weights(model: Network) -> dict[str, Tensor]:
    return {key if key.startswith("backbone.") else f"head.{key}": value for key, value in model.state_dict().items()}


def load_weights(module: nn.Module, tensors: dict[str, Tensor], path: Path, *, backbone_only: bool = False) -> None:
    kept, dropped = (("backbone.",), "backbone.") if backbone_only else (("backbone.", "head."), "head.")
    try:
        module.load_state_dict({key.removeprefix(dropped): x for key, x in tensors.items() if key.startswith(kept)})
    except RuntimeError as error:
        raise InputError(f"{path} does not fit this method and backbone. {error}") from error
