"""A model is a method on a backbone. This builds one from names, from a stored configuration, or on a trained run."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast._utils.tensors import evaluating
from fsl_fast.datasets.images import ImageSet, as_float
from fsl_fast.encoders.backbones import backbone_name, build_backbone, from_library
from fsl_fast.encoders.backbones.library import LibraryModel, naming_a_bad_size
from fsl_fast.encoders.network import Network
from fsl_fast.methods import MethodSource, build_method, method_class, method_name, option_names, stored_method
from fsl_fast.methods.base import Info, Method, weights_to_train
from fsl_fast.methods.run_config import RunConfig


@dataclass(frozen=True)
class ModelConfig:
    method: str | None  # None for a backbone alone
    options: dict[str, Any]
    info: dict[str, int]
    backbone: str
    backbone_config: dict[str, Any] | None
    image_shape: list[int]

    @classmethod
    def of(cls, network: Network, image_shape: list[int]) -> "ModelConfig":
        config = network.backbone.config if isinstance(network.backbone, LibraryModel) else None
        backbone = backbone_name(network.backbone), config, image_shape
        if not isinstance(network, Method):
            return cls(None, {}, {}, *backbone)
        return cls(method_name(network), network.options, asdict(network.info), *backbone)

    @classmethod
    def of_run(cls, run: RunConfig) -> "ModelConfig":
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


def build_model(
    method: MethodSource,
    images: ImageSet,
    *,
    backbone: str | nn.Module | None = None,
    seed: int = 0,
    way: int = 0,
    options: Mapping[str, Any] | None = None,
) -> Method:
    """A model for `images`, on their device. Its first weights are drawn on the CPU, so they are the same anywhere."""
    device = images.images.device
    if isinstance(method, Method):
        if backbone is not None or options:
            raise InputError("A Method instance has its backbone and options already. Pass its class instead.")
        return method.to(device)
    with seeded_torch(seed, torch.device("cpu")):
        network, info = build_network("conv4" if backbone is None else backbone, images, way)
        return build_method(method, network.backbone, info, options or {}).to(device)


def build_network(backbone: str | nn.Module, images: ImageSet, way: int = 0) -> tuple[Network, Info]:
    network = Network(build_backbone(backbone, images.shape)).to(images.images.device)
    sample = as_float(next(iter(images.images.split(2))))
    with naming_a_bad_size(network.backbone, sample), evaluating(network):
        width = network.backbone(sample)[0].numel()
    return network, Info(width, len(images.counts), way, 0 if images.metadata is None else images.metadata.shape[1])


def choose_method(
    network: Network, info: Info, method: MethodSource | None, options: Mapping[str, Any], default: str
) -> Method:
    """A trained `network` is itself the result, unless another head is asked for. That shares its backbone."""
    if isinstance(method, Method):
        raise InputError("method must be a name or a Method's class. To score an instance, pass it as the model.")
    if not isinstance(network, Method):
        kind = method_class(method or default)
        options = {**vars(kind).get("untrained_options", {}), **options}
        return _usable(build_method(kind, network.backbone, info, options), None)
    kind = method_class(method or network)
    if kind is type(network) and options.items() <= network.options.items():
        return network
    if network.zero_shot:
        raise InputError("A zeroshot run has one head. Leave out --method and its options, or use its --backbone.")
    inherited = network.options if kind is type(network) else network._encoder_options()
    if kind is not type(network) and (unknown := [key for key in inherited if key not in option_names(kind)]):
        raise InputError(f"This run embeds with {unknown[0]}, which {method_name(kind)} cannot use.")
    return _usable(build_method(kind, network.backbone, network.info, {**inherited, **options}), network)


def with_backend(method: Method, backend: str) -> Method:
    """A copy that shares the weights, since `method` may be the caller's own."""
    method = copy.copy(method)
    method.backend = backend
    return method


def _usable(method: Method, trained: Method | None) -> Method:
    taken = _matching_weights(method, trained) if trained else {}
    method.load_state_dict(taken, strict=False)
    if set(weights_to_train(method)) - taken.keys() or (method.needs_training and type(method) is not type(trained)):
        raise InputError(
            f"This {method_name(method)} head has weights of its own, so it must be trained: fslfast train"
            + ". If it can do without, set its needs_training to False." * method_name(method).startswith("custom:")
        )
    return method


def _matching_weights(ours: nn.Module, theirs: nn.Module) -> dict[str, Tensor]:
    """Those of the same name and shape, in layers of the same type and settings: a scale suits only its metric."""
    own = dict(ours.named_parameters(recurse=False)) | dict(ours.named_buffers(recurse=False))
    others = dict(theirs.named_parameters(recurse=False)) | dict(theirs.named_buffers(recurse=False))
    found = {name: others[name] for name, x in own.items() if name in others and others[name].shape == x.shape}
    for name, part in ours.named_children():
        other = getattr(theirs, name, None)
        if isinstance(other, type(part)) and other is not part and other.extra_repr() == part.extra_repr():
            found |= {f"{name}.{key}": x for key, x in _matching_weights(part, other).items()}
    return found
