"""Few-shot accuracy, with its interval and its protocol."""

import logging
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError, check_count
from fsl_fast._utils.process_group import ProcessGroup
from fsl_fast._utils.randomness import seeded_torch, stream_key
from fsl_fast.datasets.augment import augment, augment_photos
from fsl_fast.datasets.images import Data
from fsl_fast.datasets.sources import DataSource, stores_embeddings
from fsl_fast.encoders.backbones import DEFAULT_ENCODER, backbone_name, from_library, warn_if_random
from fsl_fast.evaluation.episodes import Evaluator, with_unknown_classes
from fsl_fast.evaluation.fine_tuned import Augmenter, FineTuned
from fsl_fast.evaluation.pages import episodes_page
from fsl_fast.evaluation.protocol import load_test_data, warn_if_seen
from fsl_fast.evaluation.result import Evaluation
from fsl_fast.inference.calibration import Prior
from fsl_fast.inference.episodes import DEFAULT_WAY, EmbeddedEpisodes, evaluation_sampler
from fsl_fast.methods import MethodSource, merged_options, method_name
from fsl_fast.methods.base import Method, check_way
from fsl_fast.models.building import build_network
from fsl_fast.models.choosing import choose_method, with_backend
from fsl_fast.training.fine_tuning import FineTuning
from fsl_kernels import dispatch

logger = logging.getLogger(__name__)

DEFAULT_EPISODES, FINE_TUNED_EPISODES = 1000, 200


def evaluate(
    model: Method | None = None,
    data: DataSource | None = None,
    *,
    backbone: str | nn.Module | None = None,
    split: str | None = None,
    way: int | None = None,
    shot: int | None = None,
    query: int | None = None,
    episodes: int | None = None,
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
    seed: int = 0,
    device: str | torch.device | None = None,
    backend: str = "auto",
    distributed: bool = False,
    method_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Evaluation:
    """Score `model` on random episodes: by default 5-way 1-shot with 15 queries, from the test split of its own data.

    With no model, `backbone` is scored as it is. `method` and its options, such as `metric`, put another head on the
    encoder. `device` moves the model there; by default it computes where it is.
    """
    episodes = (FINE_TUNED_EPISODES if finetune else DEFAULT_EPISODES) if episodes is None else episodes
    check_count("episodes", episodes)
    tuning, options = FineTuning.asked(finetune, finetune_steps, finetune_lr), merged_options(options, method_options)
    if finetune and (fit_scale or open_set or report):
        raise InputError(
            "--finetune gives each episode its own encoder. Leave out --fit-scale, --open-set and --report."
        )
    fit_scale = model is None and not finetune if fit_scale is None else fit_scale
    group, source = ProcessGroup.of(distributed), _backbone_to_score(model, backbone, data, image_size)
    device = choose_device(device or (next(model.parameters(), torch.empty(0)).device if model else "auto"))
    dispatch.resolve(backend, device)
    config = model.run_config if model else None
    with seeded_torch(seed, device):
        source = from_library(source)
        whole = load_test_data(data, config, source, image_size, metadata, skip_broken)
        split = split or ("test" if whole.class_splits else "all")
        rotations = whole.rotations if rotations is None else rotations
        images = whole.split(split, rotations=rotations).to(device)
        with seeded_torch(seed, torch.device("cpu")):
            network, info = (model, model.info) if model else build_network(source, images)
        chosen = choose_method(network, info, method, options, default="proto").to(device)
        prior = Prior.of(chosen, is_trained=chosen is model) if fit_scale else None
        chosen = with_backend(chosen, backend)
        warn_if_seen(config, chosen.backbone, whole, split)
        tuned = FineTuned(chosen, images, _augmenter(whole, seed), tuning) if tuning else None
        default_way = min(DEFAULT_WAY, chosen.max_way or DEFAULT_WAY)
        rows = tuned.numbered if tuned else images
        sampler = evaluation_sampler(rows, way=way, shot=shot, query=query, seed=seed, default_way=default_way)
        check_way(chosen, sampler.way)
        unknown = with_unknown_classes(sampler) if open_set else None
        evaluator = Evaluator(EmbeddedEpisodes.of(tuned or chosen, sampler, group), prior, unknown)
        accuracies, reliability, aurocs = evaluator.measure(episodes, group, singly=finetune)
    result = Evaluation(
        accuracy=accuracies.mean().item(),
        ci95=1.96 * accuracies.std(correction=0).item() / math.sqrt(episodes),
        calibration_error=reliability.error,
        auroc=aurocs.mean().item() if open_set else None,
        way=sampler.way,
        shot=sampler.shot,
        query=sampler.query,
        episodes=episodes,
        seed=seed,
        dataset=whole.name,
        split=split,
        rotations=rotations,
        method=method_name(chosen),
        options=dict(chosen.options),
        finetune=finetune,
        fit_scale=fit_scale,
        backbone=backbone_name(chosen.backbone),
        image_size=images.shape[-1] if len(images.shape) == 3 else None,
        trained_on=config.trained_on if config else None,
        training_dataset=config.dataset if config else None,
        accuracies=tuple(accuracies.tolist()),
    )
    if report is not None and group.is_main:
        with seeded_torch(seed, device):
            page = episodes_page(evaluator, episodes, reliability, [*map(str.strip, str(result).splitlines())])
        page.write(Path(report))
    return result


def _augmenter(data: Data, seed: int) -> Augmenter:
    key, change = stream_key("finetune", seed), augment_photos if data.photos else partial(augment, mirror=False)
    return lambda views, step: change(views, key, step)


def _backbone_to_score(
    model: Method | None, backbone: str | nn.Module | None, data: DataSource | None, image_size: int | None
) -> str | nn.Module:
    if model is not None:
        if not isinstance(model, Method):
            raise InputError(f"model must be what train or load_run returns, not a {type(model).__name__}.")
        if backbone is not None or image_size is not None:
            raise InputError("A run has its own backbone and image size. Leave out the run, or those flags.")
        return model.backbone
    if backbone is None and data is None:
        raise InputError("Say what to score: a run folder, or --data, or --backbone with pixels or a pretrained model.")
    if backbone is None and not stores_embeddings(data):
        logger.info("Encoder: %s (the default)", DEFAULT_ENCODER)
        return DEFAULT_ENCODER
    warn_if_random(backbone)
    return "pixels" if backbone is None else backbone
