"""The methods by name, and how one is put together."""

import inspect
import pkgutil
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor, nn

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
    "simpleshot": "fsl_fast.methods.simpleshot.SimpleShot",
    "logistic": "fsl_fast.methods.logistic.Logistic",
    "ridge": "fsl_fast.methods.ridge.Ridge",
    "tip-adapter": "fsl_fast.methods.tip_adapter.TipAdapter",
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
    if isinstance(method, Method):
        return type(method)
    if isinstance(method, type) and issubclass(method, Method):
        return method
    if method == "pixels":
        raise InputError("pixels has nothing to train. Score it with: fslfast eval --backbone pixels --method matching")
    if isinstance(method, str) and method in METHODS:
        return pkgutil.resolve_name(METHODS[method])
    if not (isinstance(method, str) and (":" in method or method.endswith(".py"))):
        check_choice("method", method, [*METHODS, *entry_points().names, "FILE.py:Class"])
    return own_method(method)


def stored_method(name: str, given: MethodSource | None, owner: object) -> type[Method]:
    """The one of that name in a file, unless the user has `given` it. A file's own word never imports code."""
    if given is not None:
        return method_class(given)
    if name not in METHODS:
        fix = f"Give --method FILE.py:{name.rpartition(':')[2]}, or in Python pass it again as method=."
        raise InputError(f"{owner} has a method of its own ({name}). {fix}")
    return method_class(name)


def own_keywords(method: MethodSource | None, given: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Takes from `given` those of these keywords that are options of the user's method, which come first."""
    if method is None or not method_name(method).startswith("custom:"):
        return {}
    taken = [name for name in names if name in option_names(method_class(method)) and given.get(name) is not None]
    return {name: given.pop(name) for name in taken}


def check_log_probs(method: Method, log_probs: Any, query: Tensor, num_classes: int) -> None:
    """Logits would train to nonsense in silence. Ours are tested, so only a user's own head is looked at."""
    if type(method).__module__.startswith("fsl_fast."):
        return
    name, shape = type(method).__name__, (*query.shape[:2], num_classes)
    if not isinstance(log_probs, Tensor) or log_probs.shape != shape:
        found = f"shape {tuple(log_probs.shape)}" if isinstance(log_probs, Tensor) else f"a {type(log_probs).__name__}"
        raise InputError(f"The head of {name} must give [episodes, queries, classes], here {shape}, and gave {found}.")
    totals = log_probs.detach().float().logsumexp(-1)
    if (totals[totals.isfinite()].abs() > 0.05).any():
        kind = (
            "probabilities. Take their .log()"
            if log_probs.min() >= 0 and (log_probs.sum(-1) - 1).abs().max() < 0.05
            else "logits. Add .log_softmax(-1)"
        )
        raise InputError(f"The head that {name}.condition returns must give log-probabilities, and gave {kind}.")


def method_name(method: MethodSource) -> str:
    """Its name in the table, or `custom:` and its class's name."""
    kind = method_class(method)
    path = f"{kind.__module__}.{kind.__qualname__}"
    return next((name for name, known in METHODS.items() if known == path), f"custom:{kind.__name__}")


def build_method(method: MethodSource, backbone: nn.Module, info: Info, options: Mapping[str, Any]) -> Method:
    """The method itself checks the options."""
    kind = method_class(method)
    if wrong := [key for key, value in options.items() if not is_json(value)]:
        raise InputError(f"The options do not suit {method_name(kind)}: {wrong[0]} is not a JSON value.")
    try:
        model = kind(backbone, info, **options)
    except TypeError as error:
        # Only a call can tell, since a method may pass its options up or keep them.
        cause = WRONG_ARGUMENT.search(str(error))
        if not cause or cause[1] not in [parent.__name__ for parent in kind.mro()]:
            raise
        fault = f"it {'has no' if cause[2] == 'got' else 'needs the'} option {cause[3]}"
        known = ", ".join(option_names(kind)) or "none"
        raise InputError(f"The options do not suit {method_name(kind)}: {fault}. Its options are: {known}.") from error
    model.options = {**options, **model.options}
    return model


def option_names(kind: type[Method]) -> list[str]:
    """Its own, and if it takes `**options`, those that its parents take only by keyword."""
    first, *parents = (
        inspect.signature(vars(x)["__init__"]).parameters.values() for x in kind.mro() if "__init__" in vars(x)
    )
    names = [x.name for x in list(first)[3:] if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
    passes_on = any(x.kind is x.VAR_KEYWORD for x in first)
    return names + [x.name for parent in parents for x in parent if passes_on and x.kind is x.KEYWORD_ONLY]


def merged_options(short_forms: Mapping[str, Any], method_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Options come as keywords or flags of their own, and as `method_options`."""
    method_options = {} if method_options is None else method_options
    if not isinstance(method_options, Mapping):
        raise InputError(f"method_options must be a dict, not a {type(method_options).__name__}.")
    for key in short_forms.keys() & method_options.keys():
        if short_forms[key] != method_options[key]:
            raise InputError(f"The option {key} is given as {short_forms[key]!r} and as {method_options[key]!r}.")
    given = {**short_forms, **method_options}  # a parameter grid gives NumPy's numbers
    return {key: value.item() if isinstance(value, np.generic) else value for key, value in given.items()}
