"""Few-shot accuracy, with its interval and its protocol."""

import logging
import math
from dataclasses import asdict, dataclass, field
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
from fsl_fast.datasets.images import Data, ImageSet
from fsl_fast.datasets.sources import DataSource, stores_embeddings
from fsl_fast.encoders.backbones import DEFAULT_ENCODER, backbone_name, from_library, warn_if_random
from fsl_fast.evaluation.measures import Examiner, with_strangers
from fsl_fast.evaluation.protocol import load_test_data, warn_if_seen
from fsl_fast.inference.episodes import DEFAULT_WAY, EmbeddedEpisodes, evaluation_sampler
from fsl_fast.methods import MethodSource, method_name
from fsl_fast.methods.base import Method
from fsl_fast.metrics import Prior
from fsl_fast.models.building import build_model
from fsl_fast.models.heads import with_head
from fsl_fast.report.episodes import episodes_page
from fsl_fast.training.fine_tuning import FineTuned
from fsl_kernels import backends

logger = logging.getLogger(__name__)

DEFAULT_EPISODES, FINE_TUNED_EPISODES = 1000, 200


@dataclass(frozen=True)
class Evaluation:
    """Mean accuracy over the episodes and half the width of its 95% interval, as fractions; then the protocol."""

    accuracy: float
    ci95: float
    calibration_error: float
    auroc: float | None  # of known against unknown classes, with `open_set`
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
    fit_scale: bool
    backbone: str
    image_size: int | None  # None for stored embeddings
    trained_on: str | None  # the split of `training_dataset`
    training_dataset: str | None
    accuracies: tuple[float, ...] = field(repr=False)  # of each episode

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "accuracies"}

    def __str__(self) -> str:
        dataset = "glyphs (generated, not Omniglot)" if self.dataset == "glyphs" else self.dataset
        details = [name if value is True else f"{name} {value}" for name, value in self.options.items()]
        details += ["fine-tuned"] * self.finetune
        head = self.method + (f" ({', '.join(details)})" if details else "")
        encoder = self.backbone + (f" at {self.image_size} px" if self.image_size else "")
        encoder = "stored embeddings" if encoder == "pixels" else encoder
        training = f"trained on {self.training_dataset} ({self.trained_on} split)" if self.trained_on else "no run"
        scale = "the scale fitted to each support set" if self.fit_scale else "the head's own scale"
        open_set = "" if self.auroc is None else f"; open-set AUROC {self.auroc:.3f}"
        return (
            f"{self.way}-way {self.shot}-shot accuracy on {dataset}, {self.split} split: "
            f"{self.accuracy:.2%} ± {self.ci95:.2%}\n"
            f"  {self.episodes:,} episodes, {self.query} queries a class, seed {self.seed}; "
            f"{head} on {encoder}, {training}\n"
            f"  calibration error {self.calibration_error:.2%} with {scale}{open_set}"
        )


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
    if finetune and (fit_scale or open_set or report):
        raise InputError(
            "--finetune gives each episode its own encoder. Leave out --fit-scale, --open-set and --report."
        )
    fit_scale = model is None and not finetune if fit_scale is None else fit_scale
    group, is_run = ProcessGroup.of(distributed), model is not None
    backbone = _check_subject(model, backbone, data, image_size)
    device = choose_device(device or (next(model.parameters(), torch.empty(0)).device if model else "auto"))
    backends.resolve(backend, device)
    config = model.run_config if model else None
    with seeded_torch(seed, device):
        encoder = model.backbone if model else from_library(backbone)
        whole = load_test_data(data, config, encoder, image_size, metadata, skip_broken)
        split = split or ("test" if whole.class_splits else "all")
        rotations = whole.rotations if rotations is None else rotations
        images = whole.split(split, rotations=rotations).to(device)
        model = model or build_model("proto", images, backbone=encoder, seed=seed, normalise=True)
        head = with_head(model, method, options).to(device)
        if bool(head.info.metadata_width) != (method_name(head) == "zeroshot") and head is not model:
            raise InputError("A zero-shot run's encoder is its --backbone. Score that with no run.")
        default_way = min(DEFAULT_WAY, head.max_way or DEFAULT_WAY)
        warn_if_seen(config, head.backbone, whole, split)
        tuned = _fine_tuned(head, whole, images, finetune_steps, finetune_lr, seed) if finetune else None
        rows = tuned.numbered if tuned else images
        sampler = evaluation_sampler(rows, way=way, shot=shot, query=query, seed=seed, default_way=default_way)
        strangers = with_strangers(sampler) if open_set else None
        prior = Prior.of(head, is_trained=is_run and head is model) if fit_scale else None
        previous, head.backend = head.backend, backend
        try:
            examiner = Examiner(EmbeddedEpisodes.of(tuned or head, sampler, group), prior, strangers)
            accuracies, reliability, aurocs = examiner.measure(episodes, group, singly=finetune)
            page = episodes_page(examiner, episodes, reliability) if report is not None and group.is_main else None
        finally:
            head.backend = previous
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
        method=method_name(head),
        options=dict(head.options),
        finetune=finetune,
        fit_scale=fit_scale,
        backbone=backbone_name(head.backbone),
        image_size=images.shape[-1] if len(images.shape) == 3 else None,
        trained_on=config.trained_on if config else None,
        training_dataset=config.dataset if config else None,
        accuracies=tuple(accuracies.tolist()),
    )
    if page and report is not None:
        page.summary = [*map(str.strip, str(result).splitlines()), *page.summary]
        page.write(Path(report))
    return result


def _fine_tuned(
    head: Method, data: Data, images: ImageSet, steps: int | None, lr: float | None, seed: int
) -> FineTuned:
    key, change = stream_key("finetune", seed), augment_photos if data.photos else partial(augment, mirror=False)
    return FineTuned(head, images, lambda views, step: change(views, key, step), steps, lr)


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
    if backbone is None and data is None:
        raise InputError("Say what to score: a run folder, or --data, or --backbone with pixels or a pretrained model.")
    if backbone is None and not stores_embeddings(data):
        logger.info("Encoder: %s (the default)", DEFAULT_ENCODER)
        return DEFAULT_ENCODER
    warn_if_random(backbone)
    return "pixels" if backbone is None else backbone
