"""The methods by name, and how one is put together."""

import inspect
import json
from typing import Any, TypeAlias

from torch import nn

from fsl_fast._utils.errors import InputError, check_choice
from fsl_fast.methods.base import Info, Method
from fsl_fast.methods.baseline import Baseline
from fsl_fast.methods.knn import KNN
from fsl_fast.methods.mann import MANN
from fsl_fast.methods.matching import Matching
from fsl_fast.methods.metric import MetricMethod
from fsl_fast.methods.nca import NCA
from fsl_fast.methods.proto import Proto
from fsl_fast.methods.siamese import Siamese
from fsl_fast.methods.whitened import Whitened
from fsl_fast.methods.zeroshot import ZeroShot

MethodSource: TypeAlias = str | type[Method] | Method

METHODS: dict[str, type[Method]] = {
    "proto": Proto,
    "matching": Matching,
    "nca": NCA,
    "knn": KNN,
    "whitened": Whitened,
    "baseline": Baseline,
    "siamese": Siamese,
    "mann": MANN,
    "zeroshot": ZeroShot,
}


def method_class(method: MethodSource) -> type[Method]:
    if isinstance(method, Method):
        return type(method)
    if isinstance(method, type) and issubclass(method, Method):
        return method
    if method == "pixels":
        raise InputError("pixels has nothing to train. Score it with: fslfast eval --backbone pixels --method matching")
    check_choice("method", method, METHODS)
    return METHODS[method]


def method_name(method: MethodSource) -> str:
    """Its name in the table, or `custom:` and its class's name."""
    kind = method_class(method)
    return next((name for name, known in METHODS.items() if known is kind), f"custom:{kind.__name__}")


def build_method(method: MethodSource, backbone: nn.Module, info: Info, options: dict[str, Any]) -> Method:
    kind = method_class(method)
    try:
        named = inspect.signature(kind).bind(backbone, info, **options).arguments
        if issubclass(kind, MetricMethod):
            inspect.signature(MetricMethod).bind(backbone, info, None, **named.get("context", {}))
        json.dumps(options)
    except TypeError as error:
        raise InputError(f"The options do not suit {method_name(method)}: {error}.") from error
    model = kind(backbone, info, **options)
    model.options = options | model.options  # a subclass need not pass its own options up
    return model
