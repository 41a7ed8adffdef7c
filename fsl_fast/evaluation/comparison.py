"""Runs, encoders and heads on the same episodes."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch

from fsl_fast._utils.errors import InputError, check_count
from fsl_fast._utils.files import check_destination, write_atomically
from fsl_fast.evaluation.evaluate import DEFAULT_EPISODES
from fsl_fast.evaluation.result import Evaluation
from fsl_fast.evaluation.subject import Subject
from fsl_fast.methods import METHODS, merged_options, method_class, method_name
from fsl_fast.methods.base import Method
from fsl_fast.metrics import ci95
from fsl_fast.models.loading import load_run
from fsl_fast.report import comparison

ALL = "all"  # every head that the encoder can take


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
    episodes: int = DEFAULT_EPISODES,
    split: str | None = None,
    image_size: int | None = None,
    skip_broken: bool = False,
    seed: int = 0,
    device: str | torch.device = "auto",
    backend: str = "auto",
    progress: Callable[[str, int, int], None] | None = None,
) -> Comparison:
    """Each argument up to `imbalance` is one value or a list. Every encoder meets every method in every setting.

    A method is a name, a class, or a pair of that and its options. With none, a run has its own, and a backbone all.
    """
    check_count("episodes", episodes)
    heads: list[tuple[Any, Any]] = [
        x if _has_options(x) else (x, {}) for x in ([method] if _has_options(method) else _several(method))
    ]
    for head, _ in heads:
        method_class("proto" if head == ALL else head)
    models = [(run, load_run(run, device=device) if isinstance(run, str | Path) else run) for run in _several(runs)]
    encoders = [(*x, None) for x in models] + [(None, None, x) for x in _several(backbone)] or [(None, None, None)]
    configs = [config for _, model in models if (config := getattr(model, "run_config", None))]
    sources = _several(data) or [*dict.fromkeys(config.data_source() for config in configs)] or [None]
    shapes = list(product(_several(way) or [None], _several(shot) or [1, 5], [None, *_several(imbalance)]))
    settings: dict[tuple, list[dict[str, Any]]] = defaultdict(list)
    classes: dict[str, tuple] = {}
    for source, (run, model, network) in product(sources, encoders):
        size = None if model else image_size
        subject = Subject(
            model,
            source,
            backbone=network,
            split=split,
            image_size=size,
            skip_broken=skip_broken,
            seed=seed,
            device=device,
            backend=backend,
        )
        if classes.setdefault(subject.data.name, own := (subject.images.names, subject.images.counts)) != own:
            raise InputError(f"The contenders test on different classes of {subject.data.name}. Use --split all.")
        contenders = list(_methods(subject, heads or [(None if model else ALL, {})]))
        for done, (chosen, (ways, shots, alpha)) in enumerate(work := list(product(contenders, shapes))):
            subject.embeddings(chosen[1])
            started = time.perf_counter()
            result = subject.test(chosen[1], episodes, way=ways, shot=shots, query=query, imbalance=alpha)
            row = {"encoder": str(run) if isinstance(run, str | Path) else _encoder_name(result), "head": chosen[0]}
            row |= {"setting": result.shape + (f", Dirichlet({alpha:g})" if alpha else ""), **asdict(result)}
            settings[result.dataset, row["setting"], result.query].append(
                row | {"seconds": time.perf_counter() - started}
            )
            if progress:
                progress("Comparing", done + 1, len(work))
    return Comparison([row for rows in settings.values() for row in _paired(rows)])


def _methods(subject: Subject, heads: list[tuple[Any, Mapping[str, Any]]]) -> Iterator[tuple[str, Method]]:
    for head, options in heads:
        for name in METHODS if head == ALL else [head]:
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


def _encoder_name(result: Evaluation) -> str:
    return "stored embeddings" if result.backbone == "pixels" and not result.image_size else result.backbone


def _has_options(method: Any) -> bool:
    return isinstance(method, tuple) and len(method) == 2 and isinstance(method[1], Mapping)


def _several(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
