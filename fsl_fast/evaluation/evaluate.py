"""Few-shot accuracy, with its interval and its protocol."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fsl_fast._utils.arguments import as_python, check_types
from fsl_fast._utils.errors import InputError, check_count
from fsl_fast.datasets.evaluation_sampler import Size
from fsl_fast.datasets.sources import DataSource
from fsl_fast.evaluation.result import Evaluation
from fsl_fast.evaluation.setup import EvaluationSetup
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.methods import MethodSource, check_takes_labels, merged_options, method_class
from fsl_fast.methods.base import Method
from fsl_fast.training.fine_tuning import FineTuning

FINE_TUNED_EPISODES = 200  # the default with `finetune`, which is slow


def evaluate(
    model: Method | None = None,
    data: DataSource | None = None,
    *,
    backbone: str | nn.Module | None = None,
    split: str | None = None,
    groups: Any = None,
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
    """Score a model or an encoder on random episodes.

    By default they are 5-way 1-shot with 15 queries a class, from the test split of the model's own data.

    Parameters
    ----------
    model : Method, optional
        What `train` or `load_run` returns. With none, `backbone` is scored as it is.
    data : str, Path or Dataset, optional
        The name of a built-in data set, a folder, a zip or a file of embeddings. The default is the model's own data,
        or "omniglot".
    backbone : str or torch.nn.Module, optional
        The encoder to score with no model: "pixels", "torchvision:NAME", "timm:NAME", "hf:REPO" or a network. With only
        `data`, the default encoder is scored.
    split : {"test", "val", "train", "trainval", "all"}, optional
        The classes to test on. The default is "test", or "all" for data that has no splits.
    groups : sequence or str, optional
        The part, patient or slide that each image shows. No group is then in both the support set and the queries of an
        episode. Text names a table's column or, with round brackets, is a regular expression that finds the group in a
        file's name, such as "(.+)_". On its own data, a model has those of its training.
    way : int, str, range or tuple, optional
        The classes in an episode, or a range such as `(5, 20)` or "5-20" from which each episode draws. The default is
        5, or fewer if the data or the method allows no more.
    shot : int, str, range or tuple, optional
        The support images of each class, or a range of them. The default is 1, or 0 for a zeroshot run.
    query : int, optional
        The queries of each class. The default is 15, or as many as there are.
    episodes : int, optional
        How many episodes to score. The default is 1,000, or fewer for a slow method or with `finetune`.
    imbalance : float, optional
        Draw the sizes of the queries' classes from a Dirichlet distribution of this concentration, such as 2.
    rotations : bool, optional
        Add the quarter turns of each class as new classes. By default it is on for Omniglot.
    image_size : int, optional
        The side of an image in pixels, for a `backbone`. A model has its own.
    metadata : str or Path, optional
        For a zeroshot run, a file with a vector for each class.
    method : str or type, optional
        The method to use on the encoder: a name, "FILE.py:Class" or a subclass of `Method`. The default is the model's
        own, or "proto".
    finetune : bool, default=False
        Adapt a copy of the encoder to the support set of each episode.
    finetune_steps : int, optional
        The steps of fine-tuning in each episode. The default is 10.
    finetune_lr : float, optional
        The learning rate of fine-tuning. The default is 1e-4.
    fit_scale : bool, optional
        Fit the scale of the probabilities to each support set, as a classifier does. By default it is on with no
        model, unless `finetune` is on or the method sets its own scale.
    open_set : bool, default=False
        Also measure the AUROC of the episode's classes against as many unknown ones.
    report : str or Path, optional
        An HTML file to write, which shows the queries of the first episodes.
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
    device : str or torch.device, optional
        Where to move the model and compute. By default a model computes where it is, and a backbone on a GPU if there
        is one.
    backend : str, default="auto"
        The implementation of the kernels. "auto" is "triton" on a GPU and "native" on a CPU.
    precision : {"float32", "bfloat16", "int8", "auto"}, default="float32"
        The precision in which images are encoded.
    distributed : bool, default=False
        Share the work among the processes of `torchrun`.
    method_options : dict, optional
        The options of the method.
    **options
        The options of the method as keywords, such as `metric="cosine"`.

    Returns
    -------
    Evaluation
        The accuracy, its 95% interval and the protocol.

    Examples
    --------
    >>> result = evaluate(data="glyphs", backbone="pixels", method="knn", k=1, shot=5, episodes=20)
    >>> result.shape
    '5-way 5-shot'
    """
    check_types(evaluate, locals())
    way, shot, query, imbalance = map(as_python, (way, shot, query, imbalance))
    episodes, image_size, seed = map(as_python, (episodes, image_size, seed))
    method_type = Method
    if method is not None:
        method_type = method_class(method)
    elif isinstance(model, Method):
        method_type = type(model)
    check_takes_labels(method_type)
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
    setup = EvaluationSetup(
        model,
        data,
        backbone=backbone,
        split=split,
        groups=groups,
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
    return setup.test(
        setup.method(method, options),
        episodes,
        way=way,
        shot=shot,
        query=query,
        imbalance=imbalance,
        fit_scale=fit_scale,
        open_set=open_set,
        tuning=tuning,
        report=report,
    )
