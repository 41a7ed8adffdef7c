"""Fine-tuning: a copy of a model is trained on a support set alone."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import DivergedError, InputError, check_count, check_rate
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast.datasets.images import ImageSet
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.io.decoding import Decoding
from fsl_fast.io.image_files import ImageFile
from fsl_fast.methods.base import Info, Method
from fsl_fast.methods.whitened import Whitened
from fsl_fast.store.feature_set import FeatureSet
from fsl_fast.training.recipes import Recipe
from fsl_fast.training.step import Step
from fsl_fast.training.update import Update

STEPS, EPISODE_STEPS = 40, 10  # for a classifier, and for each episode of a test
LR, PRETRAINED_LR = 1e-4, 1e-5
MAX_WAY = 10
MAX_PIXELS = 1 << 30  # that are held for it


@dataclass(frozen=True)
class FineTuning:
    steps: int | None = None
    lr: float | None = None

    @classmethod
    def asked(cls, finetune: bool, steps: int | None, lr: float | None) -> "FineTuning | None":
        if not finetune and (steps, lr) != (None, None):
            raise InputError("--finetune-steps and --finetune-lr need --finetune.")
        check_count("finetune_steps", 1 if steps is None else steps)
        check_rate("finetune_lr", lr or 0)
        return cls(steps, lr) if finetune else None

    def recipe(self, steps: int, lr: float, **settings: Any) -> Recipe:
        """`steps` and `lr` are the defaults."""
        lr = lr if self.lr is None else self.lr
        return Recipe(episodes=self.steps or steps, lr=lr, weight_decay=0.0, mirror=False, **settings)


def fine_tune(update: Update, step: Callable[[], Tensor], progress: Callable[[str, int, int], None] | None) -> None:
    for part in update.model.modules():  # statistics stay, but cuDNN's LSTM has a gradient only while training
        part.training = isinstance(part, nn.RNNBase)
    with torch.enable_grad():
        for done in range(update.recipe.episodes):
            check_converged(step(), update.recipe)
            if progress:
                progress("Fine-tuning", done + 1, update.recipe.episodes)
    update.model.eval().zero_grad()


def check_converged(values: Tensor, recipe: Recipe) -> None:
    if not (values < math.inf).all():
        raise DivergedError(f"Fine-tuning diverged. Try a lower --finetune-lr than {recipe.lr:g}.")


def tuned_encoder(
    encoder: Encoder,
    support: FeatureSet,
    tuning: FineTuning,
    *,
    seed: int,
    backend: str,
    progress: Callable[[str, int, int], None] | None,
) -> Encoder:
    """Trained on augmented one-shot episodes of the images that became `support`."""
    network = copy.deepcopy(encoder.network).requires_grad_()
    if not list(network.backbone.parameters()) or len(support.classes) < 2:
        raise InputError("--finetune needs an encoder with weights, and two classes.")
    model = network if isinstance(network, Method) and network.episodic else Whitened(network.backbone, Info(0, 0))
    model.backend = backend
    assert encoder.decoding is not None
    way = min(len(support.classes), MAX_WAY, model.max_way or MAX_WAY)
    lr = PRETRAINED_LR if isinstance(network.backbone, LibraryModel) else LR
    recipe = tuning.recipe(STEPS, lr, way=way, query=1, photos=not encoder.decoding.ink)
    with seeded_torch(seed, encoder.device):
        step = Step(model, _images(support, encoder.decoding).to(encoder.device), recipe, seed=seed)
        fine_tune(step, step, progress)
    return replace(encoder, network=network.eval(), is_tuned=True)


def _images(support: FeatureSet, decoding: Decoding) -> ImageSet:
    """A class's only image is taken twice: two augmented views make an episode."""
    classes: dict[str, list[ImageFile]] = {}
    for row in range(len(support)):
        classes.setdefault(str(support.label(row)), []).append(support.file(row))
    most = max(2, MAX_PIXELS // math.prod(decoding.shape) // len(classes))
    groups = [members[:: -(-len(members) // most)] * (1 + (len(members) == 1)) for members in classes.values()]
    pixels = np.stack([decoding.read(file)[0] for members in groups for file in members])
    return ImageSet(torch.from_numpy(pixels), list(classes), list(map(len, groups)))
