"""Training settings: the defaults of each method, and the schedules and optimisers that they name."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from statistics import median_low
from typing import Any

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, check_choice, check_count, check_rate
from fsl_fast.datasets.episodes import fitting_way
from fsl_fast.datasets.images import Data
from fsl_fast.datasets.sources import DataSource, is_built_in
from fsl_fast.methods import METHODS, MethodSource, method_class, method_name
from fsl_fast.methods.base import Method

DEFAULT_RECIPE = "fast"
WARM_UP = 0.15  # the share of a run over which the one-cycle rate rises


def one_cycle(step: Tensor, steps: int) -> Tensor:
    """Rise linearly during the warm-up, and then fall linearly to zero."""
    progress = (step + 0.5) / steps
    return torch.minimum(progress / WARM_UP, (1 - progress) / (1 - WARM_UP)).clamp(min=0)


def halving(step: Tensor, steps: int) -> Tensor:
    """Halve the rate after each tenth of the steps."""
    return torch.exp2(-(step * 10 // steps).float())


# Each gives the share of the peak rate at a step, in tensor operations, so that a CUDA graph does not freeze it.
SCHEDULES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "one-cycle": one_cycle,
    "halving": halving,
    "constant": lambda step, steps: torch.ones_like(step, dtype=torch.float32),
}

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
}


@dataclass(frozen=True)
class Recipe:
    """The settings of a training. The defaults are those of the fast recipe."""

    way: int = 60
    shot: int = 1
    query: int = 3
    episodes: int = 3000
    optimizer: str = "adamw"
    lr: float = 0.005
    weight_decay: float = 0.05
    schedule: str = "one-cycle"
    augment: bool = True
    mirror: bool = True  # count mirrored drawings as further classes
    rotations: bool = True
    train_on: str = "train"
    batch: int = 1  # episodes in a step
    photos: bool = False  # augment by crops, flips and colour, and not by affine warps
    freeze: bool = False

    def __post_init__(self) -> None:
        check_count("way", self.way, minimum=2)
        check_count("shot", self.shot, minimum=0)
        for name in ("query", "episodes", "batch"):
            check_count(name, getattr(self, name))
        check_rate("lr", self.lr)
        check_rate("weight_decay", self.weight_decay)
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        check_choice("schedule", self.schedule, SCHEDULES)
        check_choice("split to train on", self.train_on, ("train", "trainval", "all"))

    @property
    def images_a_step(self) -> int:
        return self.batch * self.way * (self.shot + self.query)


# Snell, Swersky and Zemel's settings for Omniglot.
PAPER = Recipe(
    way=60,
    shot=1,
    query=5,
    episodes=20_000,
    optimizer="adam",
    lr=0.001,
    weight_decay=0.0,
    schedule="halving",
    augment=False,
    mirror=False,
    train_on="trainval",
)
# Their episodes for miniImageNet.
PAPER_PHOTO_WAY_AT_ONE_SHOT = 30
PAPER_PHOTO_WAY_AT_MORE_SHOTS = 20
PAPER_PHOTO_QUERY = 15

# A pretrained encoder needs little change.
PRETRAINED: dict[str, Any] = {"way": 10, "episodes": 500, "lr": 1e-4}
# A method's `recipe` may hold these too. They are needed before the data is read.
ENCODER_DEFAULTS: dict[str, Any] = {"backbone": "conv4", "backbone_on_embeddings": "linear", "image_size": None}
# How the best recipe differs from the fast one. A method's own `recipe` replaces these in turn.
BEST = {"way": 128, "query": 1, "episodes": 3900, "lr": 0.01, "train_on": "trainval", "backbone": "resnet9"}
BEST_DRAWING_SIZE = 40  # for the built-in data sets; others keep their own size


def default_settings(name: str, kind: type[Method], source: DataSource | None = None) -> dict[str, Any]:
    """Return the encoder's settings, and those in which the recipe and the method depart from `Recipe`'s defaults."""
    check_choice("recipe", name, ("fast", "best", "paper"))
    known_settings = [*ENCODER_DEFAULTS, *(setting.name for setting in fields(Recipe))]
    for key in kind.recipe:
        check_choice(f"setting in {kind.__name__}.recipe:", key, known_settings)
    if name != "best" or kind.zero_shot:
        return {**ENCODER_DEFAULTS, **kind.recipe}
    image_size = BEST_DRAWING_SIZE if source is None or is_built_in(source) else None
    return {**ENCODER_DEFAULTS, **BEST, "image_size": image_size, **kind.recipe}


def choose_recipe(
    name: str, method: MethodSource, data: Data, *, pretrained: bool = False, linear: bool = False, **given: Any
) -> Recipe:
    """Return the named recipe, suited to the data. Each given setting that is not None replaces the recipe's.

    A `linear` map on stored embeddings starts as the identity, and so as the pretrained encoder that made them.
    """
    given = {key: value for key, value in given.items() if value is not None}
    recipe = _named_recipe(name, method_class(method), data, given.get("shot", 1))
    recipe = _suited_to_data(recipe, data)
    if given.get("freeze", recipe.freeze):
        recipe = replace(recipe, augment=False)  # so that each image is embedded once
    elif pretrained and name != "paper":
        recipe = replace(recipe, **PRETRAINED)
    elif linear and name != "paper":
        # The built-in methods' recipes are for a new encoder, but a user's own may be meant for embeddings.
        own = {} if method_name(method) in METHODS else method_class(method).recipe
        recipe = replace(recipe, **{key: own.get(key, value) for key, value in PRETRAINED.items()})
    recipe = replace(recipe, **given)
    recipe = replace(recipe, mirror=recipe.mirror and recipe.augment and recipe.rotations)
    if (recipe.shot == 0) != (data.images.metadata is not None):
        raise InputError("shot must be 0 for zeroshot, whose support is --metadata, and at least 1 otherwise.")
    if recipe.augment and len(data.images.shape) != 3:
        raise InputError(f"Augmentation needs [channels, height, width] images, not shape {data.images.shape}.")

    # A default query or way shrinks to what the data has.
    counts = [data.images.counts[index] for index in data.classes_in(recipe.train_on)] or [0]
    if "query" not in given:
        spare_images = median_low(counts) - recipe.shot
        recipe = replace(recipe, query=max(1, min(recipe.query, spare_images)))
    if "way" not in given:
        if recipe.train_on != "train":  # a class that two splits hold counts once
            counts = list(data.split(recipe.train_on, rotations=False).counts)
        if recipe.rotations:
            counts = counts * 4
        recipe = replace(recipe, way=fitting_way(counts, recipe.way, recipe.shot + recipe.query))
    return recipe


def _named_recipe(name: str, kind: type[Method], data: Data, shot: int) -> Recipe:
    if name != "paper" or kind.zero_shot:
        settings = default_settings(name, kind)
        return Recipe(**{key: value for key, value in settings.items() if key not in ENCODER_DEFAULTS})
    if data.drawings:
        return PAPER
    way = PAPER_PHOTO_WAY_AT_MORE_SHOTS if shot > 1 else PAPER_PHOTO_WAY_AT_ONE_SHOT
    return replace(PAPER, way=way, query=PAPER_PHOTO_QUERY)


def _suited_to_data(recipe: Recipe, data: Data) -> Recipe:
    if data.name != "omniglot":  # only there were the settings chosen beforehand, which frees the validation classes
        recipe = replace(recipe, train_on="train" if data.class_splits else "all")
    return replace(
        recipe,
        augment=recipe.augment and (data.drawings or data.photos),
        photos=data.photos,
        mirror=recipe.mirror and data.drawings,
        rotations=recipe.rotations and data.rotations,
    )
