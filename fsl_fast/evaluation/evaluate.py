"""Few-shot accuracy, with its interval and its protocol."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fsl_fast._utils.arguments import check_types
from fsl_fast._utils.errors import InputError, check_count
from fsl_fast.datasets.evaluation_sampler import Size
from fsl_fast.datasets.sources import DataSource
from fsl_fast.evaluation.result import Evaluation
from fsl_fast.evaluation.setup import EvaluationSetup
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.methods import MethodSource, merged_options, method_class
from fsl_fast.methods.base import Method
from fsl_fast.training.fine_tuning import FineTuning

FINE_TUNED_EPISODES = 200


def evaluate(
    model: Method | None = None,
    data: DataSource | None = None,
    *,
    backbone: str | nn.Module | None = None,
    split: str | None = None,
    way: Size | None = None,
    shot: Size | None = None,
    query: int | None = None,
    episodes: int | None = None,
    imbalance: float | None = None,
    rotations: bool | None = None,
    image_size: int | None = None,
    metadata: str | Path | None = None,
    method: MethodSource | None = None,
    finetune: bool = False,
    finetune_steps: int | None = None,
    finetune_lr: float | None = None,
    fit_scale: bool | None = None,
    open_set: bool = False,
    report: str | Path | None = None,
    skip_broken: bool = False,
    value_range: Any = None,
    bands: Any = None,
    path_column: str | int | None = None,
    label_column: str | int | None = None,
    encoding: str | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    backend: str = "auto",
    precision: str = "float32",
    distributed: bool = False,
    method_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Evaluation:
    """Score `model` on random episodes: by default 5-way 1-shot with 15 queries, from the test split of its own data.

    With no model, `backbone` is scored as it is. `method` and its options, such as `metric`, put another head on the
    encoder. `device` moves the model there; by default it computes where it is.
    """
    check_types(evaluate, locals())
    method_type = Method
    if method is not None:
        method_type = method_class(method)
    elif isinstance(model, Method):
        method_type = type(model)
    method_type.check_use(with_fine_tuning=finetune)
    if episodes is None:
        episodes = FINE_TUNED_EPISODES if finetune else method_type.test_episodes
    check_count("episodes", episodes)
    tuning = FineTuning.asked(finetune, finetune_steps, finetune_lr)
    options = merged_options(options, method_options)
    if finetune and (fit_scale or open_set or report):
        raise InputError(
            "--finetune gives each episode its own encoder. Leave out --fit-scale, --open-set and --report."
        )
    if fit_scale is None:
        fit_scale = model is None and not (finetune or method_type.validates_itself)
    subject = EvaluationSetup(
        model,
        data,
        backbone=backbone,
        split=split,
        rotations=rotations,
        image_size=image_size,
        metadata=metadata,
        skip_broken=skip_broken,
        load_options=LoadOptions.of(value_range, bands, path_column, label_column, encoding),
        seed=seed,
        device=device,
        backend=backend,
        precision=precision,
        distributed=distributed,
    )
    shape = {"way": way, "shot": shot, "query": query, "imbalance": imbalance}
    chosen = subject.method(method, options)
    return subject.test(chosen, episodes, fit_scale=fit_scale, open_set=open_set, tuning=tuning, report=report, **shape)
