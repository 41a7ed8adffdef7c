"""The accuracy of episodes: embed each image once, then score many episodes a call."""

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast.data.episodes import EpisodeSampler, episode_labels, fitting_way
from fsl_fast.data.images import ImageSet, as_float
from fsl_fast.data.mapped import MappedImages
from fsl_fast.errors import DivergedError, InputError, check_count
from fsl_fast.methods.base import Method, Role, evaluating

DEFAULT_WAY, DEFAULT_QUERY = 5, 15

# How many values to take at a time. A CPU is fastest while they stay in its cache; a GPU needs many to be full.
PIXELS_PER_CALL = {"cpu": 2**16, "cuda": 2**21}
VALUES_PER_CALL = {"cpu": 2**22, "cuda": 2**26}
COPIED_VALUES = 2**13  # the least that is assumed for a query's own copy of the support set


def evaluation_sampler(
    images: ImageSet,
    *,
    way: int | None = None,
    shot: int | None = None,
    query: int | None = None,
    seed: int = 0,
    default_way: int = DEFAULT_WAY,
) -> EpisodeSampler:
    """A `way` or `query` that is not given shrinks to what the classes allow."""
    is_zero_shot = images.metadata is not None
    shot = int(not is_zero_shot) if shot is None else shot
    check_count("shot", shot, minimum=int(not is_zero_shot))
    if is_zero_shot and shot:
        raise InputError("A zero-shot model takes no support images. Leave --shot out.")
    if query is None:
        query = min(DEFAULT_QUERY, min((count - shot for count in images.counts if count > shot), default=1))
    if way is None:
        way = fitting_way(images.counts, default_way, shot + query)
    return EpisodeSampler(images, way, shot, query, seed=seed)


def score_images(model: Method, sampler: EpisodeSampler, episodes: int) -> Tensor:
    """The accuracy of each of the sampler's first `episodes` episodes."""
    data = sampler.data
    support = embed_images(model, data.images if data.metadata is None else data.metadata, "support")
    query = support if model.has_one_encoder else embed_images(model, data.images, "query")
    return score_features(model, sampler, episodes, support, query)


def embed_images(model: Method, images: Tensor | MappedImages, role: Role = "support") -> Tensor:
    """`[N, D]` embeddings. They are computed in float32, whatever precision trained the model."""
    batch = max(16, PIXELS_PER_CALL[images.device.type] // images.shape[-2:].numel() if len(images.shape) > 2 else 1024)
    with evaluating(model):
        features = torch.cat([model.embed(as_float(part), role) for part in images.split(batch)])
    if not features.isfinite().all():
        raise DivergedError("The model's embeddings are not finite. Train it again with a lower --lr.")
    return features


def score_features(model: Method, sampler: EpisodeSampler, episodes: int, support: Tensor, query: Tensor) -> Tensor:
    """As `score_images`, from `[N, D]` embeddings in each role. At zero shots, `support` has a row a class."""
    way, shot, device = sampler.way, sampler.shot, sampler.device
    labels, targets = episode_labels(way, max(shot, 1), device), episode_labels(way, sampler.query, device)
    values = sampler.draws + (len(labels) + len(targets)) * (support.shape[1] + way)
    if model.copies_support:
        values += len(targets) * max(len(labels) * support.shape[1], COPIED_VALUES)
    correct = []
    with evaluating(model):
        for numbers in torch.arange(episodes, device=device).split(max(1, VALUES_PER_CALL[device.type] // values)):
            rows, classes = sampler.indices(numbers)
            support_rows = rows[..., :shot].flatten(1) if shot else classes
            classifier = model.condition(functional.embedding(support_rows, support), labels, way)
            log_probs = classifier(functional.embedding(rows[..., shot:].flatten(1), query))
            correct.append((log_probs.argmax(-1) == targets).sum(-1))
    return torch.cat(correct).cpu().double() / len(targets)
