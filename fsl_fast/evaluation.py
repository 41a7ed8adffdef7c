"""Few-shot accuracy: embed each image once, then score many episodes a call."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast.backbones import backbone_name
from fsl_fast.data.episodes import EpisodeSampler, episode_labels, fitting_way
from fsl_fast.data.images import SPLITS, Data, ImageSet, as_float
from fsl_fast.data.sources import DATA_SETS, DataSource, load_data
from fsl_fast.errors import DivergedError, InputError, check_count
from fsl_fast.hardware import choose_device
from fsl_fast.methods import MethodSource, build_method, method_class, method_name
from fsl_fast.methods.base import Method, Role, evaluating
from fsl_fast.randomness import seeded_torch
from fsl_kernels import backends

DEFAULT_WAY, DEFAULT_QUERY = 5, 15

# How many values to take at a time. A CPU is fastest while they stay in its cache; a GPU needs many to be full.
PIXELS_PER_CALL = {"cpu": 2**16, "cuda": 2**21}
VALUES_PER_CALL = {"cpu": 2**22, "cuda": 2**26}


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
    backbone: str
    image_size: int
    trained_on: str | None  # the split of `training_dataset`
    training_dataset: str | None


def evaluate(
    model: Method,
    data: DataSource | None = None,
    *,
    split: str | None = None,
    way: int | None = None,
    shot: int = 1,
    query: int | None = None,
    episodes: int = 1000,
    rotations: bool | None = None,
    method: MethodSource | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    backend: str = "auto",
    **options: Any,
) -> Evaluation:
    """Score `model` on random episodes: by default 5-way with 15 queries, from the test split of its own data.

    `method` and its options, such as `metric`, put another head on the model's backbone.
    `device` moves the model there; by default it computes where it is.
    """
    if not isinstance(model, Method):
        raise InputError(f"model must be what train or load_run returns, not a {type(model).__name__}.")
    check_count("episodes", episodes)
    device = choose_device(next(model.parameters(), torch.empty(0)).device if device is None else device)
    backends.resolve(backend, device)
    with seeded_torch(seed, device):
        head = _choose_head(model, method, options).to(device)
        whole = _load_data_for(model, data)
        split = split or ("test" if whole.class_splits else "all")
        rotations = whole.drawings if rotations is None else rotations
        images = whole.split(split, rotations=rotations).to(device)
        sampler = evaluation_sampler(images, way=way, shot=shot, query=query, seed=seed)
        _warn_if_seen(model, whole, split)
        previous, head.backend = head.backend, backend
        try:
            accuracies = score_images(head, sampler, episodes)
        finally:
            head.backend = previous
    return Evaluation(
        accuracy=accuracies.mean().item(),
        ci95=1.96 * accuracies.std(correction=0).item() / math.sqrt(episodes),
        way=sampler.way,
        shot=shot,
        query=sampler.query,
        episodes=episodes,
        seed=seed,
        dataset=whole.name,
        split=split,
        rotations=rotations,
        method=method_name(head),
        backbone=backbone_name(head.backbone),
        image_size=images.shape[-1],
        trained_on=model.run_config.trained_on if model.run_config else None,
        training_dataset=model.run_config.dataset if model.run_config else None,
    )


def evaluation_sampler(
    images: ImageSet,
    *,
    way: int | None = None,
    shot: int = 1,
    query: int | None = None,
    seed: int = 0,
    default_way: int = DEFAULT_WAY,
) -> EpisodeSampler:
    """A `way` or `query` that is not given shrinks to what the classes allow."""
    check_count("shot", shot)
    if query is None:
        query = min(DEFAULT_QUERY, min((count - shot for count in images.counts if count > shot), default=1))
    if way is None:
        way = fitting_way(images.counts, default_way, shot + query)
    return EpisodeSampler(images, way, shot, query, seed=seed)


def score_images(model: Method, sampler: EpisodeSampler, episodes: int) -> Tensor:
    """The accuracy of each of the sampler's first `episodes` episodes."""
    support = embed_images(model, sampler.data.images, "support")
    query = support if model.has_one_encoder else embed_images(model, sampler.data.images, "query")
    return score_features(model, sampler, episodes, support, query)


def embed_images(model: Method, images: Tensor, role: Role = "support") -> Tensor:
    """`[N, D]` embeddings. They are computed in float32, whatever precision trained the model."""
    batch = max(16, PIXELS_PER_CALL[images.device.type] // images.shape[-2:].numel() if images.ndim > 2 else 1024)
    with evaluating(model):
        features = torch.cat([model.embed(as_float(part), role) for part in images.split(batch)])
    if not features.isfinite().all():
        raise DivergedError("The model's embeddings are not finite. Train it again with a lower --lr.")
    return features


def score_features(model: Method, sampler: EpisodeSampler, episodes: int, support: Tensor, query: Tensor) -> Tensor:
    """As `score_images`, from `[N, D]` embeddings of the sampler's images in each role."""
    way, shot, device = sampler.way, sampler.shot, sampler.device
    labels, targets = episode_labels(way, shot, device), episode_labels(way, sampler.query, device)
    values = sampler.draws + (len(labels) + len(targets)) * (support.shape[1] + way)
    correct = []
    with evaluating(model):
        for numbers in torch.arange(episodes, device=device).split(max(1, VALUES_PER_CALL[device.type] // values)):
            rows, _ = sampler.indices(numbers)
            classifier = model.condition(functional.embedding(rows[..., :shot].flatten(1), support), labels, way)
            log_probs = classifier(functional.embedding(rows[..., shot:].flatten(1), query))
            correct.append((log_probs.argmax(-1) == targets).sum(-1))
    return torch.cat(correct).cpu().double() / len(targets)


def _choose_head(model: Method, method: MethodSource | None, options: dict[str, Any]) -> Method:
    if isinstance(method, Method):
        raise InputError("method must be a name or a Method's class. To score an instance, pass it as the model.")
    if method is None or method_class(method) is type(model):
        if options.items() <= model.options.items():
            return model  # with what its head has learned
        method, options = type(model), model.options | options
    return build_method(method, model.backbone, model.info, options)


def _load_data_for(model: Method, data: DataSource | None) -> Data:
    config = model.run_config
    if data is None:
        if config is None or config.dataset_identity not in DATA_SETS:
            raise InputError("This model was not trained on a named data set. Say which data to evaluate on.")
        data = config.dataset
    if config is None:
        return load_data(data)
    # A named data set is decoded at the run's size; a Dataset is resized only if the training one was.
    whole = load_data(data, config.image_shape[-1] if isinstance(data, str) else config.image_size)
    if whole.images.shape[0] != config.image_shape[0]:
        raise InputError(
            f"The model takes images of shape {tuple(config.image_shape)}, and {whole.name} has {whole.images.shape}."
        )
    return whole


def _warn_if_seen(model: Method, data: Data, split: str) -> None:
    config = model.run_config
    if config and config.dataset_identity == data.identity and SPLITS[config.trained_on] & SPLITS[split]:
        warnings.warn(
            f"This is not a few-shot test: the model was trained on these classes of {data.name} "
            f"(trained on {config.trained_on!r}, evaluated on {split!r}).",
            stacklevel=3,
        )
