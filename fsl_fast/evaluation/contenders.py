"""Who takes part in a comparison: the runs, and the methods on each encoder."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fsl_fast._utils.arguments import as_python
from fsl_fast._utils.errors import InputError
from fsl_fast.evaluation.setup import EvaluationSetup
from fsl_fast.methods import METHODS, MethodSource, merged_options, method_class, method_name
from fsl_fast.methods.base import Method
from fsl_fast.training.runs import load_run_for, runs_of_seeds

ALL = "all"  # every method that the encoder can take, but for the slow ones
# What the runs in a folder of `train --seeds` must have in common.
SHARED_BY_SEEDS = ("method", "options", "backbone", "dataset", "image_shape", "settings")


class MethodRequest(NamedTuple):
    method: MethodSource | None  # None is a run's own, and `ALL` stands for many
    options: Mapping[str, Any]  # a list holds the values to choose from


class Run(NamedTuple):
    source: str | Path | Method  # as the user gave it; the runs of a folder of seeds all have that folder
    model: Method


class Candidate(NamedTuple):
    method: Method
    chosen: dict[str, Any]  # its value of each option that was given as a list


def method_requests(method: Any) -> list[MethodRequest]:
    """Return the `method` argument of `compare` as a list of methods with their options."""
    entries = [method] if _has_options(method) else one_or_several(method)
    return [MethodRequest(*entry) if _has_options(entry) else MethodRequest(entry, {}) for entry in entries]


def load_runs(sources: list[Any], methods: list[Any], device: str | torch.device) -> list[Run]:
    """Load the runs that are given as folders. A folder of `train --seeds` gives a run for each seed."""
    runs = []
    for source in sources:
        if not isinstance(source, str | Path):
            runs.append(Run(source, source))
            continue
        path = Path(source).expanduser()
        seed_folders = runs_of_seeds(path)
        if seed_folders:
            models = [load_run_for(folder, methods, device) for folder in seed_folders]
            _check_only_seeds_differ(source, models)
            runs += [Run(path, model) for model in models]
        else:
            runs.append(Run(source, load_run_for(path, methods, device)))
    return runs


def build_contenders(
    setup: EvaluationSetup, requests: list[MethodRequest], runs: list[Run]
) -> dict[str, list[Candidate]]:
    """Build the methods on the encoder, and return them by their names in the table, such as "knn k=5".

    One whose options hold lists has a candidate for each combination of their values.
    """
    contenders = {}
    for source, options in _requests_for(setup, requests, runs):
        sources = [source]
        if source == ALL:
            sources = [name for name in METHODS if not method_class(name).is_slow]
        for method in sources:
            try:
                candidates = [
                    Candidate(setup.method(method, merged_options({}, {**options, **chosen})), chosen)
                    for chosen in _combinations(options)
                ]
            except InputError:
                if source == ALL and not options:  # this encoder cannot take it
                    continue
                raise
            contenders[_head_name(method_name(candidates[0].method), options)] = candidates
    return contenders


def possible_heads(requests: list[MethodRequest], runs: list[Run]) -> list[str]:
    """Return every name that a row's method may get, with its options and without. No encoder is built for it."""
    own_methods = [method_name(run.model) for run in runs if isinstance(run.model, Method)]
    heads = list(own_methods)
    for source, options in requests or [MethodRequest(ALL, {})]:
        if source is None:
            names = own_methods
        elif source == ALL:
            names = list(METHODS)
        else:
            names = [method_name(source)]
        heads += [*names, *(_head_name(name, options) for name in names)]
    return list(dict.fromkeys(heads))


def one_or_several(given: Any) -> list[Any]:
    """Return an argument that is one value or several as a list."""
    if given is None:
        return []
    if isinstance(given, list | tuple):
        return [as_python(value) for value in given]
    return [as_python(given)]


def _head_name(method: str, options: Mapping[str, Any]) -> str:
    words = [method]
    for key, value in options.items():
        text = f"[{','.join(map(str, value))}]" if isinstance(value, list) else value
        words.append(f"{key}={text}")
    return " ".join(words)


def _combinations(options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return each way to take one value from every option that is a list."""
    lists = {key: values for key, values in options.items() if isinstance(values, list)}
    for key, values in lists.items():
        if not values:
            raise InputError(f"The option {key} is an empty list. Give the values to choose from.")
    return [merged_options({}, dict(zip(lists, values, strict=True))) for values in product(*lists.values())]


def _requests_for(setup: EvaluationSetup, requests: list[MethodRequest], runs: list[Run]) -> list[MethodRequest]:
    """Return the methods to test on one encoder. One that was named to load its run is not put on the others."""
    loaded_models = [run.model for run in runs if run.source is not run.model]
    custom_types = {type(model) for model in loaded_models if method_name(model).startswith("custom:")}
    of_other_runs = custom_types - {type(setup.network)}
    kept = []
    for request in requests:
        if request.method is None or request.method == ALL or method_class(request.method) not in of_other_runs:
            kept.append(request)
    if kept:
        return kept
    return [MethodRequest(None if isinstance(setup.network, Method) else ALL, {})]


def _check_only_seeds_differ(folder: str | Path, models: list[Method]) -> None:
    for key in SHARED_BY_SEEDS:
        values = [getattr(model.run_config, key) for model in models]
        if any(value != values[0] for value in values):
            raise InputError(f"The runs in {folder} differ in more than their seed: {key}. Give them singly.")


def _has_options(method: Any) -> bool:
    """Return whether it is a pair of a method and its options."""
    return isinstance(method, tuple) and len(method) == 2 and isinstance(method[1], Mapping)
