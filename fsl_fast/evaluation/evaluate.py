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
from fsl_fast.io.load_options import KEYWORDS, LoadOptions
from fsl_fast.methods import MethodSource, merged_options, method_class, own_keywords
from fsl_fast.methods.base import Method
from fsl_fast.training.fine_tuning import FineTuning

DEFAULT_EPISODES, FINE_TUNED_EPISODES, PATCH_EPISODES = 1000, 200, 100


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
    given = dict(locals())
    options = options | own_keywords(method, given, KEYWORDS)
    check_types(evaluate, given)
    takes_patches = method is not None and method_class(method).takes_patches
    if episodes is None:
        episodes = FINE_TUNED_EPISODES if finetune else PATCH_EPISODES if takes_patches else DEFAULT_EPISODES
    if finetune and takes_patches:
        raise InputError("patches uses the encoder as it is. Leave out --finetune.")
    check_count("episodes", episodes)
    tuning, options = FineTuning.asked(finetune, finetune_steps, finetune_lr), merged_options(options, method_options)
    if finetune and (fit_scale or open_set or report):
        raise InputError(
            "--finetune gives each episode its own encoder. Leave out --fit-scale, --open-set and --report."
        )
    fit_scale = model is None and not (finetune or takes_patches) if fit_scale is None else fit_scale
    subject = EvaluationSetup(
        model,
        data,
        backbone=backbone,
        split=split,
        rotations=rotations,
        image_size=image_size,
        metadata=metadata,
        skip_broken=skip_broken,
        load_options=LoadOptions.of(*map(given.get, KEYWORDS)),
        seed=seed,
        device=device,
        backend=backend,
        precision=precision,
        distributed=distributed,
    )
    shape = {"way": way, "shot": shot, "query": query, "imbalance": imbalance}
    chosen = subject.method(method, options)
    return subject.test(chosen, episodes, fit_scale=fit_scale, open_set=open_set, tuning=tuning, report=report, **shape)
