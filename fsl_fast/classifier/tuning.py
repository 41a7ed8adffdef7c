"""Adapts a copy of the encoder to the support set."""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from fsl_fast._utils.errors import DivergedError, InputError, check_count, check_rate
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast.datasets.images import ImageSet
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.encoders.encoder import Choices, Encoder
from fsl_fast.io.image_files import ImageFile
from fsl_fast.methods.baseline import Baseline
from fsl_fast.methods.mann import MANN
from fsl_fast.methods.whitened import Whitened
from fsl_fast.store.embeddings import Embeddings
from fsl_fast.training.fine_tuning import DEFAULT_LR, freeze_statistics
from fsl_fast.training.recipes import Recipe
from fsl_fast.training.step import Step

DEFAULT_STEPS, PRETRAINED_LR = 40, 1e-5
MAX_WAY = 10
MAX_PIXELS = 1 << 30  # that are held for it


@dataclass(frozen=True)
class Tuning:
    steps: int | None = None
    lr: float | None = None

    @classmethod
    def asked(cls, finetune: bool, steps: int | None, lr: float | None) -> "Tuning | None":
        if not finetune and (steps, lr) != (None, None):
            raise InputError("--finetune-steps and --finetune-lr need --finetune.")
        check_count("finetune_steps", 1 if steps is None else steps)
        check_rate("finetune_lr", lr or 0)
        return cls(steps, lr) if finetune else None


def tuned_encoder(encoder: Encoder, rows: Embeddings, tuning: Tuning, choices: Choices) -> Encoder:
    """Trained on augmented one-shot episodes of the support images that became `rows`."""
    model = copy.deepcopy(encoder.model).requires_grad_()
    if isinstance(model, MANN) or not list(model.backbone.parameters()) or len(rows.classes) < 2:
        raise InputError("--finetune needs an encoder with weights, and two classes.")
    # A baseline's own loss is over the classes that it was trained on.
    learner = model if encoder.is_run and not isinstance(model, Baseline) else Whitened(model.backbone, model.info)
    learner.backend = choices.backend
    usual_lr = PRETRAINED_LR if isinstance(model.backbone, LibraryModel) else DEFAULT_LR
    assert encoder.decoding is not None
    recipe = Recipe(
        way=min(len(rows.classes), MAX_WAY),
        query=1,
        episodes=tuning.steps or DEFAULT_STEPS,
        lr=usual_lr if tuning.lr is None else tuning.lr,
        weight_decay=0.0,
        mirror=False,
        photos=not encoder.decoding.ink,
    )
    with seeded_torch(choices.seed, encoder.device), torch.enable_grad():
        step = Step(learner, _images(encoder, rows).to(encoder.device), recipe, seed=choices.seed)
        freeze_statistics(learner)
        for done in range(recipe.episodes):
            if not step().isfinite():
                raise DivergedError(f"Fine-tuning diverged. Try a lower --finetune-lr than {recipe.lr:g}.")
            if choices.progress:
                choices.progress("Fine-tuning", done + 1, recipe.episodes)
    model.zero_grad()
    return replace(encoder, model=model.eval(), is_tuned=True)


def _images(encoder: Encoder, rows: Embeddings) -> ImageSet:
    """A class's only image is taken twice: two augmented views make an episode."""
    assert encoder.decoding is not None
    classes: dict[str, list[ImageFile]] = {}
    for row in range(len(rows)):
        classes.setdefault(str(rows.label(row)), []).append(rows.picture(row))
    most = max(2, MAX_PIXELS // math.prod(encoder.image_shape) // len(classes))
    groups = [members[:: -(-len(members) // most)] * (1 + (len(members) == 1)) for members in classes.values()]
    pixels = np.stack([encoder.decoding.pixels(picture.open()) for members in groups for picture in members])
    return ImageSet(torch.from_numpy(pixels), list(classes), list(map(len, groups)))
