"""A comparison of runs, encoders and methods on the same episodes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fsl_fast._utils.arguments import as_python, check_types
from fsl_fast._utils.errors import InputError, check_count
from fsl_fast._utils.files import check_destination, write_atomically
from fsl_fast.datasets.evaluation_sampler import DEFAULT_WAY
from fsl_fast.datasets.from_arrays import Arrays, is_pair
from fsl_fast.datasets.sources import is_split_file, stores_embeddings
from fsl_fast.encoders.backbones import DEFAULT_ENCODER, backbone_name
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.encoders.text import DEFAULT_TEXT_ENCODER
from fsl_fast.evaluation.class_vectors import are_names
from fsl_fast.evaluation.contenders import (
    ALL,
    Run,
    build_contenders,
    load_runs,
    method_requests,
    one_or_several,
    possible_heads,
)
from fsl_fast.evaluation.contest import Contest
from fsl_fast.evaluation.protocol import is_training_source
from fsl_fast.evaluation.report.comparison import SUFFIXES, as_file, as_html, as_line, as_text
from fsl_fast.evaluation.report.table import Row
from fsl_fast.evaluation.settings import SettingsRequest
from fsl_fast.evaluation.setup import EVERY, EvaluationSetup
from fsl_fast.evaluation.standings import check_row_names, standings
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.methods import check_takes_labels, method_class
from fsl_fast.methods.base import Method
from fsl_fast.methods.run_config import RunConfig
from fsl_fast.training.runs import runs_of_seeds

STORED = "stored embeddings"  # in a table, as the name of their encoder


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
        - "name": the row's name from `rename`, or None.
        - "features": what the method got of each image, such as "embedding".
        - "images", "queries", "is_all_way" and "has_names": the rest of the protocol.
        - "chosen" and "chosen_on": the value of each option that was a list, and the images that chose it.
        - "seconds": the time of scoring, without embedding.
        - "difference" and "difference_ci95": the mean difference, episode by episode, and half the width of its 95%
          interval. If the setting "has_baseline", it is from the row that "is_baseline". Otherwise it is from the best
          row, and for a transductive one from the best of those.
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
        write_atomically(path, as_file(self.rows, path))


class _Source(NamedTuple):
    data: Any  # None for a run's own, or the default
    test: Any  # None unless it has a separate test set
    groups: Any = None
    test_groups: Any = None


def compare(
    runs: Any = (),
    data: Any = None,
    *,
    backbone: Any = (),
    method: Any = (),
    way: Any = None,
    shot: Any = None,
    imbalance: Any = (),
    query: int | str | None = None,
    test: Any = None,
    groups: Any = None,
    classes: Any = None,
    episodes: int | None = None,
    own_features: bool = False,
    baseline: str | None = None,
    rename: Mapping[str, str] | None = None,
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
    data : str, Path, Dataset, (X, y) or list of them, optional
        The data sets to test on. `X` has embeddings, images or their paths, and `y` their labels. By default each run
        has its own data, and a backbone has every run's.
    backbone : str, torch.nn.Module or list of them, optional
        Encoders to test with no run, such as "pixels" or "timm:NAME". With no runs either, the default one is tested.
    method : str, type, tuple or list of them, optional
        A method is a name, a subclass of `Method`, or a pair of that and a dict of its options. "all" is every method
        that the encoder can take, but for the slow ones. By default a run has its own, and a backbone has all.
        An option that is a list is chosen among its values, in each setting, on images that are not tested.
    way : int, str, tuple or list of them, optional
        The classes in an episode. A tuple such as `(5, 20)`, or "5-20", is a range from which each episode draws.
        The default is 5, or fewer if the data or a run allows no more. "all" takes every class, and is the default
        with `test` or a split file of CoOp.
    shot : int, str, tuple or list of them, optional
        The support images of each class, or a range of them. The default is `[1, 5]`, or 0 for a zeroshot run.
        With all classes it is `[1, 2, 4, 8, 16]`. With `classes`, 0 tests the names alone.
    imbalance : float or list of float, optional
        Also test on episodes whose queries' classes follow a Dirichlet distribution of this concentration.
    query : int or "all", optional
        The queries of each class. The default is 15 or as many as there are, and with all classes or `test`, "all".
    test : str, Path, Dataset, (X, y) or list of them, optional
        The queries, as one test set for each data set. `data` then gives only the examples.
    groups : sequence or str, optional
        The part, patient or slide that each image shows. No group is then in both the support set and the queries of an
        episode. Text names a table's column or, with round brackets, is a regular expression that finds the group in a
        file's name, such as "(.+)_". With several sets, a sequence has a list for each `data`, and then one for each
        `test`. Test images of a group that their `data` has are left out.
    classes : "labels", list, dict, array or Path, optional
        Adds what the classes' names say to every method. "labels" takes each class's label as its name. Otherwise it
        is a name or a text embedding for each class: in a dict by label, or else in the order of the sorted labels.
    episodes : int, optional
        The episodes in each setting. The default is 1,000, or fewer if a method that is named asks for fewer.
        With all classes it is 3.
    own_features : bool, default=False
        Let a method take more of an encoder than the embedding that all get, as `lda` does in a classifier.
    baseline : str, optional
        The row that differences are taken from: a method, an encoder, or both as in "proto on pixels".
    rename : dict, optional
        New names for rows, methods, encoders and data sets, by their old ones.
    split : {"test", "val", "train", "trainval", "all"}, optional
        The classes to test on. The default is "test", or "all" for arrays and for data that has no splits.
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
    query, episodes, image_size, seed = map(as_python, (query, episodes, image_size, seed))
    requests = method_requests(method)
    named_methods: list[Any] = [request.method for request in requests if request.method != ALL]
    for name in named_methods:
        check_takes_labels(name)
    # By default there are as few episodes as any of the methods asks for.
    default_episodes = min([Method.test_episodes, *(method_class(name).test_episodes for name in named_methods)])
    if episodes is not None:
        check_count("episodes", episodes)
    loaded_runs = load_runs(one_or_several(runs), named_methods, device)
    request = SettingsRequest.of(way, shot, query, imbalance, _default_way(loaded_runs))
    load_options = LoadOptions.of(value_range, bands, path_column, label_column, encoding)
    sources = [_with_groups_of_runs(source, loaded_runs) for source in _sources(data, test, groups, load_options)]

    backbones = one_or_several(backbone)
    if not backbones and not loaded_runs:
        needs_text = classes is not None and are_names(classes) and not stores_embeddings(sources[0].data)
        backbones = [DEFAULT_TEXT_ENCODER if needs_text else None]  # None is the default encoder
    if image_size is not None and not backbones:
        raise InputError("--image-size is for a --backbone. A run has its own.")
    rename = {} if rename is None else rename
    heads, encoders = possible_heads(requests, loaded_runs), _possible_encoders(loaded_runs, backbones)
    check_row_names(baseline, rename, heads, encoders, _possible_datasets(loaded_runs, sources))

    def make_setup(model: Method | None, source: _Source, **overrides: Any) -> EvaluationSetup:
        has_test = source.test is not None or is_split_file(source.data)
        all_way = EVERY in request.ways or has_test
        options: dict[str, Any] = {"split": split, "skip_broken": skip_broken, "load_options": load_options}
        options |= {"groups": source.groups} | overrides
        if isinstance(source.data, Arrays) and model is None:
            options["split"] = options["split"] or "all"
        runtime: dict[str, Any] = {"seed": seed, "device": device, "backend": backend, "precision": precision}
        whole_test = all_way or request.query == EVERY
        return EvaluationSetup(model, source.data, whole_test=whole_test, all_way=all_way, **options, **runtime)

    plan = partial(
        Contest.plan,
        classes=classes,
        encoding=encoding,
        episodes=episodes,
        default_episodes=default_episodes,
        own_features=bool(own_features),
    )
    tests: list[Row] = []
    classes_by_dataset: dict[str, tuple] = {}
    for run, source, setup in _setups(make_setup, loaded_runs, backbones, sources, image_size):
        _check_same_classes(setup, classes_by_dataset)
        contenders = build_contenders(setup, requests, loaded_runs)
        contest = plan(setup, contenders, request, test=source.test, test_groups=source.test_groups)
        for row in contest.rows(progress):
            tests.append({"encoder": _encoder_name(run, row), **row, "run_seed": _run_seed(run, setup)})
    return Comparison(standings(tests, baseline, rename))


def _sources(data: Any, test: Any, groups: Any, load_options: LoadOptions) -> list[_Source]:
    """Return each data set with its test set. With no `data` there is one source, whose data is None."""

    def read(given: Any, name: str) -> list[Any]:
        entries = [given] if is_pair(given) else one_or_several(given)
        names = [name] if len(entries) == 1 else [f"{name} {number}" for number in range(1, len(entries) + 1)]
        return [
            Arrays(entry[0], entry[1], own_name, load_options) if is_pair(entry) else entry
            for entry, own_name in zip(entries, names, strict=True)
        ]

    datasets = read(data, "arrays") or [None]
    tests = read(test, "test arrays") or [None] * len(datasets)
    if len(tests) != len(datasets):
        raise InputError(
            f"Give one --test for each --data, in their order. There are {len(tests)} for {len(datasets)}."
        )
    count = len(datasets) + sum(each is not None for each in tests)
    if groups is None or isinstance(groups, str) or count == 1:
        groups = [groups] * count
    elif not isinstance(groups, list | tuple) or len(groups) != count:
        raise InputError(f"groups must be {count} lists: one for each data set, and then one for each test set.")
    test_groups = groups[len(datasets) :] or [None] * len(datasets)
    return list(map(_Source, datasets, tests, groups, test_groups))


def _with_groups_of_runs(source: _Source, runs: list[Run]) -> _Source:
    """Give a source with no groups those with which a run was trained on it, so that all get the same episodes."""
    configs = [getattr(run.model, "run_config", None) for run in runs]
    rules = [config.groups for config in configs if config and is_training_source(source.data, config)]
    if source.groups is not None or not any(rules):
        return source
    if source.data is None and len({config.dataset_identity for config in configs if config}) > 1:
        return source  # each run has its own data
    rule = next(filter(None, rules))
    return source._replace(groups=rule, test_groups=rule)


def _default_way(runs: list[Run]) -> int:
    """Return the usual way, or a lower one if a run takes no more."""
    # What is no model at all is refused later, by `EvaluationSetup`.
    limits = [getattr(run.model, "max_way", None) or DEFAULT_WAY for run in runs]
    return min([DEFAULT_WAY, *limits])


def _setups(
    make_setup: Callable[..., EvaluationSetup],
    runs: list[Run],
    backbones: list[Any],
    sources: list[_Source],
    image_size: int | None,
) -> Iterator[tuple[Run | None, _Source, EvaluationSetup]]:
    """Yield each encoder on each data set, with its run if it has one. Each is built only when its turn comes.

    Where no data is given, each run has its own, and a backbone has every run's.
    """
    # A backbone is tested on the same split as the runs.
    run_configs: dict[str, tuple[RunConfig, str]] = {}  # with that split, by the name of the data set
    like_runs: dict[int, dict[str, Any]] = {}  # keywords of `EvaluationSetup`, by the `id` of the source
    for source, run in product(sources, runs):
        setup = make_setup(run.model, source)
        yield run, source, setup
        if source.data is not None:
            like_runs[id(source)] = {"split": setup.split}
            if setup.config and setup.config.test_classes and is_training_source(source.data, setup.config):
                like_runs[id(source)]["class_splits"] = setup.config.class_splits
        elif setup.config:
            run_configs[setup.config.dataset] = setup.config, setup.split

    for (config, split), backbone in product(run_configs.values(), backbones):
        groups = config.groups if sources[0].groups is None else sources[0].groups
        source = sources[0]._replace(data=config.data_source(), groups=groups)
        setup = make_setup(None, source, backbone=backbone, image_size=image_size, split=split, **_data_options(config))
        setup.data = replace(setup.data, name=config.dataset)
        yield None, source, setup
    if run_configs:
        return

    for backbone in backbones:
        network = backbone
        for source in sources:
            overrides = like_runs.get(id(source), {})
            setup = make_setup(None, source, backbone=network, image_size=image_size, **overrides)
            yield None, source, setup
            if backbone is not None and isinstance(setup.network.backbone, LibraryModel):
                network = setup.network.backbone  # loading it takes seconds, so the next data set gets this one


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
    groups = None if setup.images.groups is None else setup.images.groups.tolist()
    classes = (setup.images.names, setup.images.counts)
    first_classes, first_groups = classes_by_dataset.setdefault(setup.data.name, (classes, groups))
    if (groups is None) != (first_groups is None) or (classes == first_classes and groups != first_groups):
        raise InputError(f"The contenders have different groups of {setup.data.name}. Give --groups.")
    if classes != first_classes:
        raise InputError(f"The contenders test on different classes of {setup.data.name}. Use --split all.")


def _possible_encoders(runs: list[Run], backbones: list[Any]) -> list[str]:
    """Return every name that a row's encoder may get."""
    names = []
    for source in [*(run.source for run in runs), *backbones]:
        if source is None:
            names += [DEFAULT_ENCODER, STORED]
        elif isinstance(source, nn.Module):
            name = backbone_name(source.backbone if isinstance(source, Method) else source)
            names.append(f"{name} #{names.count(name) + 1}" if name in names else name)
        else:
            names.append(str(source))
    return names


def _possible_datasets(runs: list[Run], sources: list[_Source]) -> list[str]:
    """Return every name that a row's data set may get."""
    configs = [getattr(run.model, "run_config", None) for run in runs]
    names = [config.dataset for config in configs if config]
    for data, *_ in sources:
        if isinstance(data, Arrays):
            names.append(data.name)
        elif isinstance(data, str | Path | None):
            names.append(str(data or "omniglot"))
        else:
            names.append(type(data).__name__)
    return names


def _encoder_name(run: Run | None, row: Row) -> str:
    if run is not None and isinstance(run.source, str | Path):
        return str(run.source)
    if row["backbone"] == "pixels" and not row["image_size"]:
        return STORED
    return row["backbone"]


def _run_seed(run: Run | None, setup: EvaluationSetup) -> int | None:
    """Return the seed that a run was trained with, if it comes from a folder of `train --seeds`."""
    if run is not None and isinstance(run.source, Path) and runs_of_seeds(run.source) and setup.config:
        return setup.config.seed
    return None
