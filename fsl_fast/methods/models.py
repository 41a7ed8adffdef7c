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
    """A model as JSON, from which it is built again with no download and no code from the file."""

    method: str | None  # None for a backbone alone
    options: dict[str, Any]
    info: dict[str, int]
    backbone: str
    backbone_config: dict[str, Any] | None
    image_shape: list[int]

    @classmethod
    def of(cls, network: Network, image_shape: list[int]) -> "ModelConfig":
        name = backbone_name(network.backbone)
        config = network.backbone.config if isinstance(network.backbone, LibraryModel) else None
        if not isinstance(network, Method):
            return cls(None, {}, {}, name, config, image_shape)
        return cls(method_name(network), network.options, asdict(network.info), name, config, image_shape)

    @classmethod
    def of_run(cls, run: RunConfig) -> "ModelConfig":
        info = Info(run.width, run.num_classes, run.settings["way"], run.metadata_width)
        return cls(run.method, run.options, asdict(info), run.backbone, run.backbone_config, run.image_shape)

    def build(self, owner: Path, method: MethodSource | None, backbone: str | nn.Module | None) -> Network:
        """Build the model with fresh weights. `method` and `backbone` are the user's own, and `owner` is the file."""
        if isinstance(method, Method):
            return method
        method_type = stored_method(self.method, method, owner) if self.method else None
        with seeded_torch(0, torch.device("cpu")):
            built = self.build_backbone(owner, backbone)
            if method_type is None:
                return Network(built)
            return build_method(method_type, built, Info(**self.info), self.options)

    def build_backbone(self, owner: Path, backbone: str | nn.Module | None) -> nn.Module:
        check_given("backbone", backbone, self.backbone, owner)
        source = self.backbone if backbone is None else backbone
        # A model's folder may have moved, and the stored configuration still says how that model is built.
        is_same_library = isinstance(source, str) and source.partition(":")[0] == self.backbone.partition(":")[0]
        config = self.backbone_config if is_same_library else None
        return build_backbone(from_library(source, pretrained=False, config=config), self.image_shape)


def check_given(part: str, given: object, name: str, owner: Path) -> None:
    """Refuse to build a part that was the user's own, unless they have given it again."""
    if given is None and name.startswith("custom:"):
        raise InputError(f"{owner} has a {part} of its own ({name}). In Python, pass it again as {part}=.")


def stored_weights(model: Network) -> dict[str, Tensor]:
    """Return a model's weights as files hold them, under `backbone.` and `head.`."""
    return {key if key.startswith("backbone.") else f"head.{key}": value for key, value in model.state_dict().items()}


def load_weights(module: nn.Module, tensors: dict[str, Tensor], path: Path, *, backbone_only: bool = False) -> None:
    """Load what `stored_weights` gave into a model or, with `backbone_only`, into a backbone."""
    prefixes = ("backbone.",) if backbone_only else ("backbone.", "head.")
    weights = {key.removeprefix(prefixes[-1]): value for key, value in tensors.items() if key.startswith(prefixes)}
    try:
        module.load_state_dict(weights)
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
    """Build a model for these images, on their device. Its weights are drawn on the CPU, and so the same anywhere."""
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
    metadata_width = 0 if images.metadata is None else images.metadata.shape[1]
    return network, Info(width, len(images.counts), way, metadata_width)


def choose_method(
    network: Network, info: Info, method: MethodSource | None, options: Mapping[str, Any], default: str
) -> Method:
    """Return the method that classifies on this network: a run's own, or another that shares its backbone."""
    if isinstance(method, Method):
        raise InputError("method must be a name or a Method's class. To score an instance, pass it as the model.")
    if not isinstance(network, Method):
        method_type = method_class(method or default)
        options = {**vars(method_type).get("untrained_options", {}), **options}
        return _usable(build_method(method_type, network.backbone, info, options), None)
    method_type = method_class(method or network)
    is_runs_own = method_type is type(network)
    if is_runs_own and options.items() <= network.options.items():
        return network
    if network.zero_shot:
        raise InputError("A zeroshot run has one method. Leave out --method and its options, or use its --backbone.")
    inherited = network.options if is_runs_own else method_type.options_from_run(network)
    for option in inherited:
        if not is_runs_own and option not in option_names(method_type):
            raise InputError(f"This run embeds with {option}, which {method_name(method_type)} cannot use.")
    return _usable(build_method(method_type, network.backbone, network.info, {**inherited, **options}), network)


def with_backend(method: Method, backend: str) -> Method:
    """Return a copy that takes this backend and shares the weights, since `method` may be the caller's own."""
    method = copy.copy(method)
    method.backend = backend
    return method


def _usable(method: Method, trained: Method | None) -> Method:
    """Give a method those weights of a trained one that suit it, and refuse it if it needs more."""
    taken = _matching_weights(method, trained) if trained else {}
    if taken:
        method.load_state_dict(taken, strict=False)
    lacks_weights = set(weights_to_train(method)) - taken.keys()
    if lacks_weights or (method.needs_training and type(method) is not type(trained)):
        name = method_name(method)
        message = f"This {name} method has weights of its own, so it must be trained: fslfast train"
        if name.startswith("custom:"):
            message += ". If it can do without, set its needs_training to False."
        raise InputError(message)
    return method


def _matching_weights(ours: nn.Module, theirs: nn.Module) -> dict[str, Tensor]:
    """Return their weights that have our names and shapes, in layers of the same type and settings.

    The settings count because a scale suits only its own metric.
    """
    our_tensors, their_tensors = _direct_tensors(ours), _direct_tensors(theirs)
    matching = {
        name: tensor
        for name, tensor in their_tensors.items()
        if name in our_tensors and our_tensors[name].shape == tensor.shape
    }
    for name, part in ours.named_children():
        other = getattr(theirs, name, None)
        if isinstance(other, type(part)) and other is not part and other.extra_repr() == part.extra_repr():
            matching |= {f"{name}.{key}": tensor for key, tensor in _matching_weights(part, other).items()}
    return matching


def _direct_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters(recurse=False)), **dict(module.named_buffers(recurse=False))}
