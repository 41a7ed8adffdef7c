"""A comparison of runs, encoders and methods on the same episodes."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fsl_fast._utils.arguments import check_types
from fsl_fast._utils.errors import InputError, check_count
from fsl_fast._utils.files import check_destination, write_atomically
from fsl_fast.datasets.evaluation_sampler import DEFAULT_WAY, EvaluationSampler, Size
from fsl_fast.evaluation.metrics import ci95
from fsl_fast.evaluation.report.comparison import SUFFIXES, Row, as_file, as_html, as_line, as_text
from fsl_fast.evaluation.result import Evaluation
from fsl_fast.evaluation.setup import EvaluationSetup
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.methods import METHODS, MethodSource, merged_options, method_class, method_name
from fsl_fast.methods.base import Method
from fsl_fast.methods.run_config import RunConfig
from fsl_fast.training.runs import load_run_for, runs_of_seeds

ALL = "all"  # every method that the encoder can take, but for the slow ones
# What the runs in a folder of `train --seeds` must have in common.
SHARED_BY_SEEDS = ("method", "options", "backbone", "dataset", "image_shape", "settings")


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Printing it gives a table for each setting, with the best contender first.

    A notebook shows it as one table, with a column for each setting.

    Parameters
    ----------
    rows : list of dict
        One row for each contender in each setting. It has the keys of `Evaluation.as_json`, and these:

        - "encoder", "head" and "setting": the names of the encoder, of the method with its options, and of the
          episodes' shape.
        - "seconds": the time of scoring, without embedding.
        - "difference" and "difference_ci95": the mean difference from the setting's best contender, episode by
          episode, and half the width of its 95% interval.
        - "seeds" and "seed_std": for a folder of `train --seeds`, the seeds and the standard deviation of their
          accuracies. Otherwise they are None.

    Examples
    --------
    >>> result = compare(data="glyphs", backbone="pixels", method=["proto", "knn"], shot=5, episodes=20)
    >>> [row["head"] for row in result.rows]
    ['proto', 'knn']
    """

    rows: list[dict[str, Any]]

    def __str__(self) -> str:
        return as_text(self.rows)

    def __repr__(self) -> str:
        return f"<Comparison of {as_line(self.rows)}>"

    def _repr_html_(self) -> str:
        return as_html(self.rows)

    def save(self, path: str | Path) -> None:
        """Write the comparison as a table or a plot.

        Parameters
        ----------
        path : str or Path
            The file, which is replaced if it exists. Its ending chooses a table (.md, .tex, .csv), or a plot of
            accuracy against shots (.png, .pdf, .svg).

        Examples
        --------
        >>> compare(data="glyphs", backbone="pixels", method=["proto", "knn"], episodes=20).save("table.md")
        """
        path = Path(path).expanduser()
        check_destination(path, "path", SUFFIXES, overwrite=True)
        write_atomically(path, as_file(self.rows, path.suffix.lower()))


class _MethodRequest(NamedTuple):
    method: MethodSource | None  # None is a run's own, and `ALL` stands for many
    options: Mapping[str, Any]


class _Run(NamedTuple):
    source: str | Path | Method  # as the user gave it; the runs of a folder of seeds all have that folder
    model: Method


class _EpisodeShape(NamedTuple):
    way: Size
    shot: Size
    query: int
    imbalance: float | None
    max_way: int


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
    """Test runs, encoders and methods on the same episodes.

    Each argument up to `imbalance` is one value or a list. Every encoder meets every method in every setting.

    Parameters
    ----------
    runs : str, Path, Method or list of them, optional
        Folders that `train` wrote, or models. The runs of a folder of `train --seeds` are averaged into one row.
    data : str, Path, Dataset or list of them, optional
        The data sets to test on. By default each run has its own, and a backbone has every run's.
    backbone : str, torch.nn.Module or list of them, optional
        Encoders to test with no run, such as "pixels" or "timm:NAME". With no runs either, the default one is tested.
    method : str, type, tuple or list of them, optional
        A method is a name, a subclass of `Method`, or a pair of that and a dict of its options. "all" is every method
        that the encoder can take, but for the slow ones. By default a run has its own, and a backbone has all.
    way : int, str, tuple or list of them, optional
        The classes in an episode. A tuple such as `(5, 20)`, or "5-20", is a range from which each episode draws.
        The default is 5, or fewer if the data or a run allows no more.
    shot : int, str, tuple or list of them, optional
        The support images of each class, or a range of them. The default is `[1, 5]`, or 0 for a zeroshot run.
    imbalance : float or list of float, optional
        Also test on episodes whose queries' classes follow a Dirichlet distribution of this concentration.
    query : int, optional
        The queries of each class. The default is 15, or as many as there are.
    episodes : int, optional
        The episodes in each setting. The default is 1,000, or fewer if a method that is named asks for fewer.
    split : {"test", "val", "train", "trainval", "all"}, optional
        The classes to test on. The default is "test", or "all" for data that has no splits.
    image_size : int, optional
        The side of an image in pixels, for each `backbone`. A run has its own.
    skip_broken : bool, default=False
        Go on without the images that cannot be read.
    value_range : pair of float, optional
        The values that become black and white, in images of over 8 bits.
    bands : sequence of int, optional
        Up to three of an image's bands or pages, counted from 1.
    path_column, label_column : str or int, optional
        The columns of a table that hold the paths and the labels, by heading or by number from 1.
    encoding : str, optional
        The text encoding of a table, such as "gbk".
    seed : int, default=0
        Decides the episodes and every other random choice.
    device : str or torch.device, default="auto"
        Where to compute: "auto", "cpu", "cuda" or "cuda:N".
    backend : str, default="auto"
        The implementation of the kernels. "auto" is "triton" on a GPU and "native" on a CPU.
    precision : {"float32", "bfloat16", "int8", "auto"}, default="float32"
        The precision in which images are encoded.
    progress : callable, optional
        Is called after each test with the name of the stage, the tests done and their total, for each encoder on each
        data set.

    Returns
    -------
    Comparison
        A row for each contender in each setting, which can be printed or saved.

    Examples
    --------
    >>> methods = ["proto", ("knn", {"k": 1})]
    >>> result = compare(data="glyphs", backbone="pixels", method=methods, shot=[1, 5], episodes=20)
    >>> [(row["setting"], row["head"]) for row in result.rows[:2]]
    [('5-way 1-shot', 'proto'), ('5-way 1-shot', 'knn k=1')]
    """
    check_types(compare, locals())
    requests = _method_requests(method)
    named_methods = [request.method for request in requests if request.method != ALL]
    episodes = _episode_count(episodes, named_methods)
    loaded_runs = _load_runs(_as_list(runs), named_methods, device)
    custom_types = _custom_method_types(loaded_runs)
    default_way = _default_way(loaded_runs)

    backbones = _as_list(backbone)
    if not backbones and not loaded_runs:
        backbones = [None]  # the default encoder
    if image_size is not None and not backbones:
        raise InputError("--image-size is for a --backbone. A run has its own.")

    make_setup = partial(
        EvaluationSetup,
        split=split,
        skip_broken=skip_broken,
        seed=seed,
        device=device,
        backend=backend,
        precision=precision,
        load_options=LoadOptions.of(value_range, bands, path_column, label_column, encoding),
    )
    rows_by_setting: dict[tuple, list[Row]] = defaultdict(list)
    classes_by_dataset: dict[str, tuple] = {}
    for run, setup in _setups(make_setup, loaded_runs, backbones, _as_list(data), image_size):
        _check_same_classes(setup, classes_by_dataset)
        shapes = _episode_shapes(setup, way, shot, _as_list(imbalance), query, default_way)
        methods = _build_methods(setup, _requests_for(run, setup, requests, custom_types))
        _check_ways(methods, shapes)  # before any of the slow part
        for row in _test_methods(run, setup, methods, shapes, episodes, progress):
            rows_by_setting[row["dataset"], row["setting"], row["query"]].append(row)

    rows = []
    for setting_rows in rows_by_setting.values():
        rows += _with_differences(_merge_seeds(setting_rows))
    return Comparison(rows)


def _method_requests(method: Any) -> list[_MethodRequest]:
    """Return the `method` argument of `compare` as a list of methods with their options."""
    entries = [method] if _has_options(method) else _as_list(method)
    return [_MethodRequest(*entry) if _has_options(entry) else _MethodRequest(entry, {}) for entry in entries]


def _episode_count(episodes: int | None, methods: list[Any]) -> int:
    """Return the number of episodes. By default it is the fewest that any of the methods asks for."""
    defaults = [method_class(method).test_episodes for method in methods]
    if episodes is None:
        episodes = min([Method.test_episodes, *defaults])
    check_count("episodes", episodes)
    return episodes


def _load_runs(sources: list[Any], methods: list[Any], device: str | torch.device) -> list[_Run]:
    """Load the runs that are given as folders. A folder of `train --seeds` gives a run for each seed."""
    runs = []
    for source in sources:
        if not isinstance(source, str | Path):
            runs.append(_Run(source, source))
            continue
        seed_folders = runs_of_seeds(Path(source))
        if seed_folders:
            models = [load_run_for(folder, methods, device) for folder in seed_folders]
            _check_only_seeds_differ(source, models)
            runs += [_Run(Path(source), model) for model in models]
        else:
            runs.append(_Run(source, load_run_for(Path(source), methods, device)))
    return runs


def _check_only_seeds_differ(folder: str | Path, models: list[Method]) -> None:
    for key in SHARED_BY_SEEDS:
        values = [getattr(model.run_config, key) for model in models]
        if any(value != values[0] for value in values):
            raise InputError(f"The runs in {folder} differ in more than their seed: {key}. Give them singly.")


def _custom_method_types(runs: list[_Run]) -> set[type]:
    """Return the user's own methods that were named in order to load a run."""
    loaded_models = [run.model for run in runs if run.source is not run.model]
    return {type(model) for model in loaded_models if method_name(model).startswith("custom:")}


def _default_way(runs: list[_Run]) -> int:
    """Return the usual way, or a lower one if a run takes no more."""
    # What is no model at all is refused later, by `EvaluationSetup`.
    limits = [getattr(run.model, "max_way", None) or DEFAULT_WAY for run in runs]
    return min([DEFAULT_WAY, *limits])


def _setups(
    make_setup: Callable[..., EvaluationSetup],
    runs: list[_Run],
    backbones: list[Any],
    datasets: list[Any],
    image_size: int | None,
) -> Iterator[tuple[_Run | None, EvaluationSetup]]:
    """Yield each encoder on each data set, with its run if it has one. Each is built only when its turn comes.

    With no `datasets`, each run has its own data, and a backbone has every run's.
    """
    run_configs: dict[str, RunConfig] = {}  # by the name of the data set
    run_splits: dict[int, str] = {}  # by the `id` of the data set; a backbone is tested on the same split as the runs
    for dataset, run in product(datasets or [None], runs):
        setup = make_setup(run.model, dataset)
        yield run, setup
        if dataset is not None:
            run_splits[id(dataset)] = setup.split
        elif setup.config:
            run_configs[setup.config.dataset] = setup.config

    if not datasets and not run_configs:
        datasets = [None]  # the default data set
    for dataset, backbone in product(datasets, backbones):
        overrides = {"split": run_splits[id(dataset)]} if id(dataset) in run_splits else {}
        yield None, make_setup(None, dataset, backbone=backbone, image_size=image_size, **overrides)

    for config, backbone in product(run_configs.values(), backbones):
        setup = make_setup(
            None, config.data_source(), backbone=backbone, image_size=image_size, **_data_options(config)
        )
        setup.data = replace(setup.data, name=config.dataset)
        yield None, setup


def _data_options(config: RunConfig) -> dict[str, Any]:
    """Return the keywords of `EvaluationSetup` that read and split a data set as this run did."""
    options: dict[str, Any] = {}
    if config.skip_broken:
        options["skip_broken"] = True
    if config.reading:
        options["load_options"] = LoadOptions.of(**config.reading)
    if config.test_classes:
        options["class_splits"] = config.class_splits
    return options


def _check_same_classes(setup: EvaluationSetup, classes_by_dataset: dict[str, tuple]) -> None:
    """Refuse classes that differ from those of the first contender on the data set, which are recorded here."""
    classes = (setup.images.names, setup.images.counts)
    first_classes = classes_by_dataset.setdefault(setup.data.name, classes)
    if classes != first_classes:
        raise InputError(f"The contenders test on different classes of {setup.data.name}. Use --split all.")


def _episode_shapes(
    setup: EvaluationSetup, ways: Any, shots: Any, imbalances: list[float], query: int | None, default_way: int
) -> list[_EpisodeShape]:
    """Return the shape of the episodes in each setting."""
    default_shots = [1, 5] if setup.images.metadata is None else [0]
    concentrations = [None, *dict.fromkeys(imbalances)]
    shapes = []
    for way, shot in product(_distinct_sizes(ways) or [None], _distinct_sizes(shots) or default_shots):
        samplers = [
            EvaluationSampler(setup.images, way=way, shot=shot, query=query, imbalance=alpha, default_way=default_way)
            for alpha in concentrations
        ]
        max_way = samplers[0].way
        # Even and uneven episodes get as many queries, or they would differ in that too.
        shared_query = min(sampler.query for sampler in samplers)
        shapes += [_EpisodeShape(way or max_way, shot, shared_query, alpha, max_way) for alpha in concentrations]
    return shapes


def _requests_for(
    run: _Run | None, setup: EvaluationSetup, requests: list[_MethodRequest], custom_types: set[type]
) -> list[_MethodRequest]:
    """Return the methods to test on one encoder. One that was named to load its run is not put on the others."""
    of_other_runs = custom_types - {type(setup.network)}
    kept = []
    for request in requests:
        if request.method is None or request.method == ALL or method_class(request.method) not in of_other_runs:
            kept.append(request)
    if kept:
        return kept
    return [_MethodRequest(ALL if run is None else None, {})]


def _build_methods(setup: EvaluationSetup, requests: list[_MethodRequest]) -> dict[str, Method]:
    """Build the methods on the encoder, and return them by their names in the table, such as "knn k=5"."""
    methods = {}
    for source, options in requests:
        sources = [source]
        if source == ALL:
            sources = [name for name in METHODS if not method_class(name).is_slow]
        for candidate in sources:
            try:
                method = setup.method(candidate, merged_options({}, options))
            except InputError:
                if source == ALL and not options:  # this encoder cannot take it
                    continue
                raise
            option_texts = [f"{key}={value}" for key, value in options.items()]
            methods[" ".join([method_name(method), *option_texts])] = method
    return methods


def _check_ways(methods: dict[str, Method], shapes: list[_EpisodeShape]) -> None:
    for (name, method), shape in product(methods.items(), shapes):
        if method.max_way and method.max_way < shape.max_way:
            raise InputError(f"{name} is at most {method.max_way}-way. Lower --way, or leave it out.")


def _test_methods(
    run: _Run | None,
    setup: EvaluationSetup,
    methods: dict[str, Method],
    shapes: list[_EpisodeShape],
    episodes: int,
    progress: Callable[[str, int, int], None] | None,
) -> list[Row]:
    """Test each method on episodes of each shape, and return a row for each test."""
    rows = []
    for (name, method), shape in product(methods.items(), shapes):
        setup.features(method)  # embedding is not timed
        started = time.perf_counter()
        result = setup.test(
            method, episodes, way=shape.way, shot=shape.shot, query=shape.query, imbalance=shape.imbalance
        )
        seconds = time.perf_counter() - started
        rows.append(
            {
                "encoder": _encoder_name(run, result),
                "head": name,
                "setting": _setting_name(result),
                **asdict(result),
                "seconds": seconds,
                "run_seed": _run_seed(run, setup),
            }
        )
        if progress:
            progress("Comparing", len(rows), len(methods) * len(shapes))
    return rows


def _encoder_name(run: _Run | None, result: Evaluation) -> str:
    if run is not None and isinstance(run.source, str | Path):
        return str(run.source)
    if result.backbone == "pixels" and not result.image_size:
        return "stored embeddings"
    return result.backbone


def _setting_name(result: Evaluation) -> str:
    name = result.shape
    if result.imbalance:
        name += f", Dirichlet({result.imbalance:g})"
    if result.is_capped:
        name += " capped"
    return name


def _run_seed(run: _Run | None, setup: EvaluationSetup) -> int | None:
    """Return the seed that a run was trained with, if it comes from a folder of `train --seeds`."""
    if run is not None and isinstance(run.source, Path) and runs_of_seeds(run.source) and setup.config:
        return setup.config.seed
    return None


def _merge_seeds(rows: list[Row]) -> list[Row]:
    """Merge the rows of a folder of seeds into one, with each episode's mean and the deviation of the accuracies."""
    groups: dict[int | tuple[str, str], list[Row]] = defaultdict(list)
    for index, row in enumerate(rows):
        key = index if row["run_seed"] is None else (row["encoder"], row["head"])
        groups[key].append(row)

    merged_rows = []
    for group in groups.values():
        accuracies = torch.tensor([row["accuracies"] for row in group], dtype=torch.float64)  # [runs, episodes]
        episode_means = accuracies.mean(0)
        seeds = [row["run_seed"] for row in group if row["run_seed"] is not None]
        merged = group[0] | {
            "accuracy": statistics.mean(row["accuracy"] for row in group),
            "calibration_error": statistics.mean(row["calibration_error"] for row in group),
            "seeds": seeds or None,
            "seed_std": accuracies.mean(1).std().item() if len(group) > 1 else None,
            "accuracies": episode_means.tolist(),
            "ci95": ci95(episode_means),
        }
        del merged["run_seed"]
        merged_rows.append(merged)
    return merged_rows


def _with_differences(rows: list[Row]) -> list[Row]:
    """Replace the episodes' accuracies in each row by their mean difference from those of the best row.

    Taking it episode by episode cancels how hard each is, and so gives a far narrower interval.
    """
    best_row = max(rows, key=lambda row: row["accuracy"])
    best_accuracies = torch.tensor(best_row["accuracies"], dtype=torch.float64)
    times_seen: Counter[tuple[str, str]] = Counter()
    for row in rows:
        contender = (row["encoder"], row["head"])
        times_seen[contender] += 1
        if times_seen[contender] > 1:  # two models that have no names
            row["encoder"] += f" #{times_seen[contender]}"
        differences = torch.tensor(row.pop("accuracies"), dtype=torch.float64) - best_accuracies
        row["difference"] = differences.mean().item()
        row["difference_ci95"] = ci95(differences)
    return rows


def _has_options(method: Any) -> bool:
    """Return whether it is a pair of a method and its options."""
    return isinstance(method, tuple) and len(method) == 2 and isinstance(method[1], Mapping)


def _distinct_sizes(given: Any) -> list[Any]:
    """Return the ways or the shots as a list without repeats. A tuple is one range, as it is for `evaluate`."""
    sizes = [given] if isinstance(given, tuple) else _as_list(given)
    return [size for index, size in enumerate(sizes) if size not in sizes[:index]]


def _as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    if isinstance(given, list | tuple):
        return list(given)
    return [given]
