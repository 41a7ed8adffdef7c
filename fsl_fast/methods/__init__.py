"""The methods by name, and how one is put together."""

import inspect
import pkgutil
import re
from collections.abc import Mapping
from inspect import Parameter
from typing import Any, TypeAlias

from torch import nn

from fsl_fast._utils.arguments import as_python
from fsl_fast._utils.errors import InputError, check_choice
from fsl_fast.methods.base import Info, Method, is_json
from fsl_fast.methods.own import entry_points, own_method

MethodSource: TypeAlias = str | type[Method] | Method

# By name, so that only the one that is asked for is imported.
METHODS = {
    "proto": "fsl_fast.methods.proto.Proto",
    "matching": "fsl_fast.methods.matching.Matching",
    "nca": "fsl_fast.methods.nca.NCA",
    "knn": "fsl_fast.methods.knn.KNN",
    "whitened": "fsl_fast.methods.whitened.Whitened",
    "lda": "fsl_fast.methods.lda.LDA",
    "patches": "fsl_fast.methods.patches.PatchMatching",
    "segment": "fsl_fast.methods.segment.Segment",
    "simpleshot": "fsl_fast.methods.simpleshot.SimpleShot",
    "logistic": "fsl_fast.methods.logistic.Logistic",
    "ridge": "fsl_fast.methods.ridge.Ridge",
    "tip-adapter": "fsl_fast.methods.tip_adapter.TipAdapter",
    "gda": "fsl_fast.methods.gda.GDA",
    "proker": "fsl_fast.methods.proker.ProKeR",
    "soft-kmeans": "fsl_fast.methods.soft_kmeans.SoftKMeans",
    "bdcspn": "fsl_fast.methods.bdcspn.BDCSPN",
    "laplacianshot": "fsl_fast.methods.laplacianshot.LaplacianShot",
    "tim": "fsl_fast.methods.tim.TIM",
    "alpha-tim": "fsl_fast.methods.alpha_tim.AlphaTIM",
    "transductive-finetune": "fsl_fast.methods.transductive_finetune.TransductiveFinetune",
    "ptmap": "fsl_fast.methods.ptmap.PTMAP",
    "baseline++": "fsl_fast.methods.baseline_plus.BaselinePlus",
    "baseline": "fsl_fast.methods.baseline.Baseline",
    "relation": "fsl_fast.methods.relation.Relation",
    "feat": "fsl_fast.methods.feat.FEAT",
    "maml": "fsl_fast.methods.maml.MAML",
    "siamese": "fsl_fast.methods.siamese.Siamese",
    "mann": "fsl_fast.methods.mann.MANN",
    "zeroshot": "fsl_fast.methods.zeroshot.ZeroShot",
}
WRONG_ARGUMENT = re.compile(r"(\w+)\.__init__\(\) (got|missing) .*?argument.*?('\w+')")


def method_class(method: MethodSource) -> type[Method]:
    """Return the class of a method that is given by its name, by its file, or as a class or an instance."""
    if isinstance(method, Method):
        return type(method)
    if isinstance(method, type) and issubclass(method, Method):
        return method
    if method == "pixels":
        raise InputError("pixels has nothing to train. Score it with: fslfast eval --backbone pixels --method matching")
    if isinstance(method, str) and method in METHODS:
        return pkgutil.resolve_name(METHODS[method])
    names_a_file = isinstance(method, str) and (":" in method or method.endswith(".py"))
    if not names_a_file:
        check_choice("method", method, [*METHODS, *entry_points().names, "FILE.py:Class"])
    return own_method(method)


def check_takes_labels(method: MethodSource) -> None:
    """Refuse a method that learns from marks, where each photo has a label."""
    if method_class(method).takes_pixels:
        raise InputError("That method learns from marked photos, and not from labels. Use fit or predict with --masks.")


def stored_method(name: str, given: MethodSource | None, owner: object) -> type[Method]:
    """Return the method that a file names, unless the user has `given` it. A file's own word never imports code."""
    if given is not None:
        return method_class(given)
    if name not in METHODS:
        fix = f"Give --method FILE.py:{name.rpartition(':')[2]}, or in Python pass it again as method=."
        raise InputError(f"{owner} has a method of its own ({name}). {fix}")
    return method_class(name)


def method_name(method: MethodSource) -> str:
    """Return a method's name in the table, or `custom:` and its class's name."""
    method_type = method_class(method)
    path = f"{method_type.__module__}.{method_type.__qualname__}"
    return next((name for name, known in METHODS.items() if known == path), f"custom:{method_type.__name__}")


def build_method(method: MethodSource, backbone: nn.Module, info: Info, options: Mapping[str, Any]) -> Method:
    """Build a method on a backbone. It checks the values of its options itself."""
    method_type = method_class(method)
    name = method_name(method_type)
    for option, value in options.items():
        if not is_json(value):
            raise InputError(f"The options do not suit {name}: {option} is not a JSON value.")
    try:
        model = method_type(backbone, info, **options)
    except TypeError as error:
        # Only a call can tell a wrong name, since a method may pass its options up or keep them.
        cause = WRONG_ARGUMENT.search(str(error))
        if not cause or cause[1] not in [parent.__name__ for parent in method_type.mro()]:
            raise
        fault = f"it has no option {cause[3]}" if cause[2] == "got" else f"it needs the option {cause[3]}"
        known = ", ".join(option_names(method_type)) or "none"
        raise InputError(f"The options do not suit {name}: {fault}. Its options are: {known}.") from error
    model.options = {**options, **model.options}
    return model


def option_names(method_type: type[Method]) -> list[str]:
    """Return a method's own options and, if it takes `**options`, those that its parents take only by keyword."""
    initialisers = [vars(parent)["__init__"] for parent in method_type.mro() if "__init__" in vars(parent)]
    parameters, *of_parents = [list(inspect.signature(function).parameters.values()) for function in initialisers]
    by_keyword = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    names = [parameter.name for parameter in parameters[3:] if parameter.kind in by_keyword]
    if any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters):
        for inherited in of_parents:
            names += [parameter.name for parameter in inherited if parameter.kind is Parameter.KEYWORD_ONLY]
    return names


def merged_options(short_forms: Mapping[str, Any], method_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the options that came as keywords or flags of their own, together with those of `method_options`."""
    if method_options is None:
        method_options = {}
    if not isinstance(method_options, Mapping):
        raise InputError(f"method_options must be a dict, not a {type(method_options).__name__}.")
    for name in short_forms.keys() & method_options.keys():
        if short_forms[name] != method_options[name]:
            raise InputError(f"The option {name} is given as {short_forms[name]!r} and as {method_options[name]!r}.")
    options = {**short_forms, **method_options}
    # A parameter grid gives NumPy's numbers.
    return {name: as_python(value) for name, value in options.items()}
