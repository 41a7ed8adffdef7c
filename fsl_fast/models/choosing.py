"""Which method classifies on an encoder: a run's own, or another that needs no training there."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fsl_fast._utils.errors import InputError
from fsl_fast.encoders.network import Network
from fsl_fast.methods import MethodSource, build_method, method_class, method_name, option_names
from fsl_fast.methods.base import Info, Method, weights_to_train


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
