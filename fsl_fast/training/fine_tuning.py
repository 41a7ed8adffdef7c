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

STEPS = 40  # for a classifier
EPISODE_STEPS = 10  # for each episode of a test
LR = 1e-4
PRETRAINED_LR = 1e-5  # for a classifier on a library's network
MAX_WAY = 10  # of the episodes that a classifier is tuned on
MAX_PIXELS = 1 << 30  # the most pixel values of the support images that are held in memory


@dataclass(frozen=True)
class FineTuning:
    """A request for fine-tuning. What is None is left to the defaults."""

    steps: int | None = None
    lr: float | None = None

    @classmethod
    def asked(cls, finetune: bool, steps: int | None, lr: float | None) -> "FineTuning | None":
        """Check the arguments of these names, and return the request, or None without `finetune`."""
        if not finetune and (steps, lr) != (None, None):
            raise InputError("--finetune-steps and --finetune-lr need --finetune.")
        if steps is not None:
            check_count("finetune_steps", steps)
        check_rate("finetune_lr", lr or 0)
        return cls(steps, lr) if finetune else None

    def recipe(self, steps: int, lr: float, **settings: Any) -> Recipe:
        """Return the recipe to train with. `steps` and `lr` are the defaults, for what the request leaves open."""
        lr = lr if self.lr is None else self.lr
        return Recipe(episodes=self.steps or steps, lr=lr, weight_decay=0.0, mirror=False, **settings)


def fine_tune(update: Update, step: Callable[[], Tensor], progress: Callable[[str, int, int], None] | None) -> None:
    """Train the update's model in place by calling `step`, which returns the loss, and leave it ready to evaluate."""
    # Batch statistics stay as they are, but cuDNN's LSTM has a gradient only while training.
    for module in update.model.modules():
        module.training = isinstance(module, nn.RNNBase)
    with torch.enable_grad():
        for done in range(update.recipe.episodes):
            check_converged(step(), update.recipe)
            if progress:
                progress("Fine-tuning", done + 1, update.recipe.episodes)
    update.model.eval().zero_grad()


def check_converged(values: Tensor, recipe: Recipe) -> None:
    """Raise `DivergedError` if a value is NaN or +inf. A log-probability may be −inf."""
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
    """Return a copy of the encoder that is trained on augmented one-shot episodes of the support set's images."""
    network = copy.deepcopy(encoder.network).requires_grad_()
    if not list(network.backbone.parameters()) or len(support.classes) < 2:
        raise InputError("--finetune needs an encoder with weights, and two classes.")
    # A network that has no loss on episodes borrows one.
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
    """Decode the support set's images, or an even sample of each class if they would exceed `MAX_PIXELS`."""
    files_by_class: dict[str, list[ImageFile]] = {}
    for row in range(len(support)):
        files_by_class.setdefault(str(support.label(row)), []).append(support.file(row))
    max_per_class = max(2, MAX_PIXELS // math.prod(decoding.shape) // len(files_by_class))
    samples = []
    for files in files_by_class.values():
        if len(files) == 1:  # two augmented views of the only image make an episode
            samples.append([files[0], files[0]])
        else:
            stride = math.ceil(len(files) / max_per_class)
            samples.append(files[::stride])
    pixels = np.stack([decoding.read(file)[0] for files in samples for file in files])
    return ImageSet(torch.from_numpy(pixels), list(files_by_class), list(map(len, samples)))
