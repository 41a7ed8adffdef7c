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
from fsl_fast.methods import MethodSource, build_method, method_name
from fsl_fast.methods.base import Info, Method


@dataclass(frozen=True)
class Blueprint:
    method: str
    options: dict[str, Any]
    info: dict[str, int]
    backbone: str
    backbone_config: dict[str, Any] | None
    image_shape: list[int]

    @classmethod
    def of(cls, model: Method, image_shape: list[int]) -> "Blueprint":
        config = model.backbone.config if isinstance(model.backbone, LibraryModel) else None
        backbone = backbone_name(model.backbone)
        return cls(method_name(model), model.options, asdict(model.info), backbone, config, image_shape)

    def build(self, owner: Path, method: MethodSource | None, backbone: str | nn.Module | None) -> Method:
        """With fresh weights. `method` and `backbone` are the user's own parts, and `owner` is for messages."""
        if isinstance(method, Method):
            return method
        check_given("method", method, self.method, owner)
        with seeded_torch(0, torch.device("cpu")):
            network = self.build_backbone(owner, backbone)
            return build_method(self.method if method is None else method, network, Info(**self.info), self.options)

    def build_backbone(self, owner: Path, backbone: str | nn.Module | None) -> nn.Module:
        check_given("backbone", backbone, self.backbone, owner)
        source = self.backbone if backbone is None else backbone
        stored = self.backbone_config if source == self.backbone else None
        network = from_library(source, pretrained=False, config=stored)
        assert network is not None
        return build_backbone(network, self.image_shape)


def check_given(kind: str, given: object, name: str, owner: Path) -> None:
    if given is None and name.startswith("custom:"):
        raise InputError(f"{owner} has a {kind} of its own ({name}). In Python, pass it again as {kind}=.")


def stored_weights(model: Method) -> dict[str, Tensor]:
    return {key if key.startswith("backbone.") else f"head.{key}": value for key, value in model.state_dict().items()}


def load_weights(module: nn.Module, tensors: dict[str, Tensor], path: Path, *, backbone_only: bool = False) -> None:
    kept, dropped = (("backbone.",), "backbone.") if backbone_only else (("backbone.", "head."), "head.")
    try:
        module.load_state_dict({key.removeprefix(dropped): x for key, x in tensors.items() if key.startswith(kept)})
    except RuntimeError as error:
        raise InputError(f"{path} does not fit this method and backbone. {error}") from error
