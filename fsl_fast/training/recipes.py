"""Training settings: the defaults of each method, and the schedules and optimisers that they name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fsl_fast.data.episodes import fitting_way
from fsl_fast.data.images import Data
from fsl_fast.errors import InputError, check_choice, check_count, check_rate

WARM_UP = 0.15  # the share of a run over which the one-cycle rate rises


def one_cycle(step: Tensor, steps: int) -> Tensor:
    progress = (step + 0.5) / steps
    return torch.minimum(progress / WARM_UP, (1 - progress) / (1 - WARM_UP)).clamp(min=0)


def halving(step: Tensor, steps: int) -> Tensor:
    return torch.exp2(-(step * 10 // steps).float())


# Each gives the share of the peak rate at a step, in tensor operations, so that a CUDA graph does not freeze it.
SCHEDULES: dict[str, Callable[[Tensor, int], Tensor]] = {"one-cycle": one_cycle, "halving": halving}

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
}


@dataclass(frozen=True)
class Recipe:
    way: int = 60
    shot: int = 1
    query: int = 3
    episodes: int = 3000
    optimizer: str = "adamw"
    lr: float = 0.005
    weight_decay: float = 0.05
    schedule: str = "one-cycle"
    augment: bool = True
    mirror: bool = True
    rotations: bool = True
    train_on: str = "train"

    def __post_init__(self) -> None:
        check_count("way", self.way, minimum=2)
        for name in ("shot", "query", "episodes"):
            check_count(name, getattr(self, name))
        check_rate("lr", self.lr)
        check_rate("weight_decay", self.weight_decay)
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        check_choice("schedule", self.schedule, SCHEDULES)
        check_choice("split to train on", self.train_on, ("train", "trainval", "all"))


# Methods that are not listed, a user's own among them, take `Recipe()`.
FAST = {"nca": Recipe(way=128, shot=1, query=1, episodes=3900, lr=0.01, train_on="trainval")}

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


def choose_recipe(name: str, method: str, data: Data, **given: Any) -> Recipe:
    """The named recipe, suited to the data. Each given setting that is not None replaces the recipe's."""
    check_choice("recipe", name, ("fast", "paper"))
    recipe = PAPER if name == "paper" else FAST.get(method, Recipe())
    if data.name != "omniglot":  # only there were the settings chosen beforehand, which frees the validation classes
        recipe = replace(recipe, train_on="train" if data.class_splits else "all")
    if not data.drawings:
        recipe = replace(recipe, augment=False, mirror=False, rotations=False)
    recipe = replace(recipe, **{key: value for key, value in given.items() if value is not None})
    recipe = replace(recipe, mirror=recipe.mirror and recipe.augment and recipe.rotations)
    if recipe.augment and len(data.images.shape) != 3:
        raise InputError(f"Augmentation needs [channels, height, width] images, not shape {data.images.shape}.")
    if given.get("way") is None:
        counts = list(data.split(recipe.train_on, rotations=False).counts) * (4 if recipe.rotations else 1)
        recipe = replace(recipe, way=fitting_way(counts, recipe.way, recipe.shot + recipe.query))
    return recipe
