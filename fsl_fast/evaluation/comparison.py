"""Runs, encoders and heads on the same episodes."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from fsl_fast._utils.arguments import check_types
from fsl_fast._utils.errors import InputError, check_count
from fsl_fast._utils.files import check_destination, write_atomically
from fsl_fast.datasets.evaluation_sampler import DEFAULT_WAY, EvaluationSampler
from fsl_fast.evaluation.metrics import ci95
from fsl_fast.evaluation.report import comparison
from fsl_fast.evaluation.result import Evaluation
from fsl_fast.evaluation.setup import EvaluationSetup
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.methods import METHODS, merged_options, method_class, method_name
from fsl_fast.methods.base import Method
from fsl_fast.training.runs import load_run_for, runs_of_seeds

ALL = "all"  # every method that the encoder can take, but for the slow ones
SHARED_BY_SEEDS = ("method", "options", "backbone", "dataset", "image_shape", "settings")


@dataclass(frozen=True)
class Comparison:
    """`rows` has what `fslfast eval --json` gives for each contender and setting, and the `difference` to the best."""

    rows: list[dict[str, Any]]

    def __str__(self) -> str:
        return comparison.as_text(self.rows)

    def save(self, path: str | Path) -> None:
        """By the name's ending: a table (.md, .tex, .csv), or accuracy against shots (.png, .pdf, .svg)."""
        check_destination(path := Path(path).expanduser(), "path", comparison.SUFFIXES, overwrite=True)
        write_atomically(path, comparison.as_file(self.rows, path.suffix.lower()))


def compare(
    runs: Any = (),
    data: Any = None,
    *,
    backbone: Any = (),
    method: Any = (),
    way: Any = None,
    shot: Any = None,
    imbalance: Any = (),
    query: int | None = None,
    episodes: int | None = None,
    split: str | None = None,
    image_size: int | None = None,
    skip_broken: bool = False,
    value_range: Any = None,
    bands: Any = None,
    path_column: str | int | None = None,
    label_column: str | int | None = None,
    encoding: str | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    backend: str = "auto",
    precision: str = "float32",
    progress: Callable[[str, int, int], None] | None = None,
) -> Comparison:
    """Each argument up to `imbalance` is one value or a list. Every encoder meets every method in every setting.

    A method is a name, a class, or a pair of that and its options. With none, a run has its own, and a backbone all.
    """
    check_types(compare, locals())
    heads: list[Any] = [
        x if _has_options(x) else (x, {}) for x in ([method] if _has_options(method) else _several(method))
    ]
    kinds = [method_class(head) for head, _ in heads if head != ALL]
    if episodes is None:
        episodes = min(kind.test_episodes for kind in [Method, *kinds])
    check_count("episodes", episodes)
    models, owners = _models(_several(runs), [head for head, _ in heads if head != ALL], device)
    backbones = _several(backbone) or [None] * (not models)
    if image_size is not None and not backbones:
        raise InputError("--image-size is for a --backbone. A run has its own.")
    default_way = min([DEFAULT_WAY, *(getattr(model, "max_way", None) or DEFAULT_WAY for _, model in models)])
    subject_of = partial(
        EvaluationSetup,
        split=split,
        skip_broken=skip_broken,
        seed=seed,
        device=device,
        backend=backend,
        precision=precision,
        load_options=LoadOptions.of(value_range, bands, path_column, label_column, encoding),
    )
    settings: dict[tuple, list[dict[str, Any]]] = defaultdict(list)
    classes: dict[str, tuple] = {}
    for run, subject in _subjects(subject_of, models, backbones, _several(data), image_size):
        if classes.setdefault(subject.data.name, own := (subject.images.names, subject.images.counts)) != own:
            raise InputError(f"The contenders test on different classes of {subject.data.name}. Use --split all.")
        shapes = list(_shapes(subject, way, shot, _several(imbalance), query, default_way))
        contenders = dict(_methods(subject, _heads_for(subject, heads, owners) or [(ALL if run is None else None, {})]))
        work = list(product(contenders.items(), shapes))
        for (head, chosen), (_, most_way) in work:  # before any of the slow part
            if chosen.max_way and chosen.max_way < most_way:
                raise InputError(f"{head} is at most {chosen.max_way}-way. Lower --way, or leave it out.")
        for done, ((head, chosen), (shape, _)) in enumerate(work, 1):
            subject.features(chosen)
            started = time.perf_counter()
            result = subject.test(chosen, episodes, **shape)
            row = {"encoder": str(run) if isinstance(run, str | Path) else _encoder_name(result), "head": head}
            row |= {"setting": _setting(result), **asdict(result), "seconds": time.perf_counter() - started}
            is_of_seeds = isinstance(run, Path) and runs_of_seeds(run)
            row["run_seed"] = subject.config.seed if is_of_seeds and subject.config else None
            settings[result.dataset, row["setting"], result.query].append(row)
            if progress:
                progress("Comparing", done, len(work))
    return Comparison([row for rows in settings.values() for row in _paired(_over_seeds(rows))])


def _models(runs: list[Any], heads: list[Any], device: str | torch.device) -> tuple[list[Any], set[type]]:
    """A folder of `train --seeds` gives several. Also those of the user's own heads that were named to open a run."""
    models: list[Any] = []
    for run in runs:
        if isinstance(run, str | Path):
            seeds = runs_of_seeds(Path(run))
            models += [(Path(run) if seeds else run, load_run_for(x, heads, device)) for x in seeds or [Path(run)]]
            configs = [model.run_config for _, model in models[len(models) - len(seeds) :]]
            if differing := [
                key for key in SHARED_BY_SEEDS if any(vars(x)[key] != vars(configs[0])[key] for x in configs)
            ]:
                raise InputError(f"The runs in {run} differ in more than their seed: {differing[0]}. Give them singly.")
        else:
            models.append((run, run))
    opened = (model for run, model in models if run is not model)
    return models, {type(model) for model in opened if method_name(model).startswith("custom:")}


def _heads_for(subject: EvaluationSetup, heads: list[Any], owners: set[type]) -> list[Any]:
    """A head that was named to open its run is not put on the others."""
    return [
        x for x in heads if x[0] == ALL or (kind := method_class(x[0])) not in owners or kind is type(subject.network)
    ]


def _over_seeds(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One row for the runs of a folder of seeds: each episode's mean, and the deviation of the runs' accuracies."""
    groups = defaultdict(list)
    for number, row in enumerate(rows):
        groups[number if row["run_seed"] is None else (row["encoder"], row["head"])].append(row)
    merged = []
    for own in groups.values():
        each = torch.tensor([row["accuracies"] for row in own], dtype=torch.float64)
        seeds = [seed for row in own if (seed := row.pop("run_seed")) is not None]
        means = {key: statistics.mean(row[key] for row in own) for key in ("accuracy", "calibration_error")}
        spread = {"seeds": seeds or None, "seed_std": each.mean(1).std().item() if len(own) > 1 else None}
        merged.append(own[0] | means | spread | {"accuracies": each.mean(0).tolist(), "ci95": ci95(each.mean(0))})
    return merged


def _subjects(
    subject_of: Callable[..., EvaluationSetup],
    models: list[Any],
    backbones: list[Any],
    sources: list[Any],
    size: int | None,
) -> Iterator[tuple[Any, EvaluationSetup]]:
    """With no `sources`, each run has its own data, and a backbone has every run's."""
    configs, splits = {}, {}
    for source, (run, model) in product(sources or [None], models):
        yield run, (subject := subject_of(model, source))
        splits[id(source)] = {"split": subject.split} if source is not None else {}
        if source is None and subject.config:
            configs[subject.config.dataset] = subject.config
    for source, backbone in product(sources or [None] * (not configs), backbones):
        yield None, subject_of(None, source, backbone=backbone, image_size=size, **splits.get(id(source), {}))
    for (name, config), backbone in product(configs.items(), backbones):
        more: dict[str, Any] = {"skip_broken": True} if config.skip_broken else {}
        more |= {"load_options": LoadOptions.of(**config.reading)} if config.reading else {}
        more |= {"class_splits": config.class_splits} if config.test_classes else {}
        subject = subject_of(None, config.data_source(), backbone=backbone, image_size=size, **more)
        subject.data = replace(subject.data, name=name)
        yield None, subject


def _shapes(
    subject: EvaluationSetup, way: Any, shot: Any, imbalances: list[float], query: int | None, default_way: int
) -> Iterator[tuple[dict[str, Any], int]]:
    """Each with its largest way. Even and uneven episodes get as many queries, or that would differ too."""
    default_shots = [1, 5] if subject.images.metadata is None else [0]
    alphas = [None, *dict.fromkeys(imbalances)]
    for ways, shots in product(_sizes(way) or [None], _sizes(shot) or default_shots):
        shape = {"way": ways, "shot": shots, "query": query}
        samplers = [EvaluationSampler(subject.images, imbalance=x, default_way=default_way, **shape) for x in alphas]
        shape |= {"way": ways or samplers[0].way, "query": min(sampler.query for sampler in samplers)}
        yield from ((shape | {"imbalance": alpha}, samplers[0].way) for alpha in alphas)


def _methods(subject: EvaluationSetup, heads: list[tuple[Any, Mapping[str, Any]]]) -> Iterator[tuple[str, Method]]:
    for head, options in heads:
        for name in [x for x in METHODS if not method_class(x).is_slow] if head == ALL else [head]:
            try:
                chosen = subject.method(name, merged_options({}, options))
            except InputError:
                if head == ALL and not options:
                    continue
                raise
            yield " ".join([method_name(chosen), *(f"{key}={value}" for key, value in options.items())]), chosen


def _paired(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Episode by episode, which cancels how hard each is and so gives a far narrower interval."""
    best, seen = (
        torch.tensor(max(rows, key=lambda row: row["accuracy"])["accuracies"], dtype=torch.float64),
        Counter[tuple](),
    )
    for row in rows:
        gaps = torch.tensor(row.pop("accuracies"), dtype=torch.float64) - best
        seen[name := (row["encoder"], row["head"])] += 1
        row["encoder"] += f" #{seen[name]}" * (seen[name] > 1)  # two models that have no names
        row |= {"difference": gaps.mean().item(), "difference_ci95": ci95(gaps)}
    return rows


def _setting(result: Evaluation) -> str:
    uneven = f", Dirichlet({result.imbalance:g})" if result.imbalance else ""
    return result.shape + uneven + " capped" * result.is_capped


def _encoder_name(result: Evaluation) -> str:
    return "stored embeddings" if result.backbone == "pixels" and not result.image_size else result.backbone


def _has_options(method: Any) -> bool:
    return isinstance(method, tuple) and len(method) == 2 and isinstance(method[1], Mapping)


def _sizes(given: Any) -> list[Any]:
    """A tuple is a range, as it is for `evaluate`."""
    sizes = [given] if isinstance(given, tuple) else _several(given)
    return [size for index, size in enumerate(sizes) if size not in sizes[:index]]


def _several(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
