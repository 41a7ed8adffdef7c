"""Few-shot accuracy, with its interval and its protocol."""

import math
import warnings
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fsl_fast.backbones import backbone_name, from_library
from fsl_fast.data.augment import augment, augment_photos
from fsl_fast.data.sources import DataSource, stores_embeddings
from fsl_fast.errors import InputError, check_count
from fsl_fast.hardware import choose_device
from fsl_fast.methods import MethodSource, method_name
from fsl_fast.methods.base import Method
from fsl_fast.methods.fine_tuned import FineTuned
from fsl_fast.methods.heads import with_head
from fsl_fast.protocol import load_test_data, warn_if_seen
from fsl_fast.randomness import seeded_torch, stream_key
from fsl_fast.scoring import DEFAULT_WAY, evaluation_sampler, score_images
from fsl_fast.training.setup import build_model
from fsl_kernels import backends

DEFAULT_EPISODES, FINE_TUNED_EPISODES = 1000, 200


@dataclass(frozen=True)
class Evaluation:
    """Mean accuracy over the episodes and half the width of its 95% interval, as fractions; then the protocol."""

    accuracy: float
    ci95: float
    way: int
    shot: int
    query: int
    episodes: int
    seed: int
    dataset: str
    split: str
    rotations: bool
    method: str
    options: dict[str, Any]  # the method's
    finetune: bool
    backbone: str
    image_size: int | None  # None for stored embeddings
    trained_on: str | None  # the split of `training_dataset`
    training_dataset: str | None
    accuracies: tuple[float, ...] = field(repr=False)  # of each episode

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "accuracies"}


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
    seed: int = 0,
    device: str | torch.device | None = None,
    backend: str = "auto",
    **options: Any,
) -> Evaluation:
    """Score `model` on random episodes: by default 5-way 1-shot with 15 queries, from the test split of its own data.

    With no model, `backbone` is scored as it is. `method` and its options, such as `metric`, put another head on the
    encoder. `device` moves the model there; by default it computes where it is.
    """
    episodes = (FINE_TUNED_EPISODES if finetune else DEFAULT_EPISODES) if episodes is None else episodes
    check_count("episodes", episodes)
    if not finetune and (finetune_steps, finetune_lr) != (None, None):
        raise InputError("--finetune-steps and --finetune-lr need --finetune.")
    backbone = _check_subject(model, backbone, data, image_size)
    device = choose_device(device or (next(model.parameters(), torch.empty(0)).device if model else "auto"))
    backends.resolve(backend, device)
    config = model.run_config if model else None
    with seeded_torch(seed, device):
        encoder = model.backbone if model else from_library(backbone)
        whole = load_test_data(data, config, encoder, image_size, metadata)
        split = split or ("test" if whole.class_splits else "all")
        rotations = whole.rotations if rotations is None else rotations
        images = whole.split(split, rotations=rotations).to(device)
        model = model or build_model("proto", images, backbone=encoder, seed=seed, normalise=True)
        head = with_head(model, method, options).to(device)
        if bool(head.info.metadata_width) != (method_name(head) == "zeroshot") and head is not model:
            raise InputError("A zero-shot run's encoder is its --backbone. Score that with no run.")
        default_way = min(DEFAULT_WAY, head.most_way or DEFAULT_WAY)
        warn_if_seen(config, head.backbone, whole, split)
        scored, rows = head, images
        if finetune:
            key, change = (
                stream_key("finetune", seed),
                augment_photos if whole.photos else partial(augment, mirror=False),
            )
            scored = FineTuned(head, images, lambda views, step: change(views, key, step), finetune_steps, finetune_lr)
            rows = scored.numbered
        sampler = evaluation_sampler(rows, way=way, shot=shot, query=query, seed=seed, default_way=default_way)
        previous, head.backend = head.backend, backend
        try:
            accuracies = score_images(scored, sampler, episodes)
        finally:
            head.backend = previous
    return Evaluation(
        accuracy=accuracies.mean().item(),
        ci95=1.96 * accuracies.std(correction=0).item() / math.sqrt(episodes),
        way=sampler.way,
        shot=sampler.shot,
        query=sampler.query,
        episodes=episodes,
        seed=seed,
        dataset=whole.name,
        split=split,
        rotations=rotations,
        method=method_name(head),
        options=dict(head.options),
        finetune=finetune,
        backbone=backbone_name(head.backbone),
        image_size=images.shape[-1] if len(images.shape) == 3 else None,
        trained_on=config.trained_on if config else None,
        training_dataset=config.dataset if config else None,
        accuracies=tuple(accuracies.tolist()),
    )


def _check_subject(
    model: Method | None, backbone: str | nn.Module | None, data: DataSource | None, image_size: int | None
) -> str | nn.Module | None:
    """The backbone to score, if there is no model."""
    if model is not None:
        if not isinstance(model, Method):
            raise InputError(f"model must be what train or load_run returns, not a {type(model).__name__}.")
        if backbone is not None or image_size is not None:
            raise InputError("A run has its own backbone and image size. Leave out the run, or those flags.")
        return None
    if backbone is None and not stores_embeddings(data):
        raise InputError("Say what to score: a run folder, or --backbone with pixels or a pretrained model.")
    if backbone in ("conv4", "resnet12"):
        warnings.warn(f"With no run, {backbone} has random weights.", stacklevel=3)
    return "pixels" if backbone is None else backbone
