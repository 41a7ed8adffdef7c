"""Training a head on a frozen encoder."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import nn

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.process_group import ProcessGroup
from fsl_fast.datasets.images import ImageSet
from fsl_fast.encoders.network import Network, embed_images
from fsl_fast.methods.base import Method
from fsl_fast.training.recipes import Recipe

logger = logging.getLogger(__name__)


@contextmanager
def freezing(model: Method, recipe: Recipe, group: ProcessGroup) -> Iterator[Callable[[ImageSet], ImageSet]]:
    """Freeze the encoder if the recipe says so, and yield the function that turns images into the model's inputs.

    With no augmentation, a frozen encoder gives an image the same embedding each time. So each is embedded once, and
    meanwhile the model has no encoder.
    """
    if not recipe.freeze:
        yield _unchanged
        return
    if model.query_backbone is not None:
        raise InputError("Frozen, separate encoders would stay the same. Leave out --freeze or --separate-encoders.")
    encoder = model.backbone
    trainable = [weight for weight in encoder.parameters() if weight.requires_grad]
    embeds_once = not recipe.augment and (model.has_one_encoder or model.zero_shot)

    def embedded(images: ImageSet) -> ImageSet:
        logger.info("Embedding %s images with the frozen encoder", f"{sum(images.counts):,}")
        return replace(images, images=embed_images(Network(encoder), images.images, group=group))

    try:
        encoder.requires_grad_(False)
        if not any(weight.requires_grad for weight in model.parameters()):
            raise InputError("With --freeze there is nothing to train: this method has no weights. Use fslfast eval.")
        if embeds_once:
            model.backbone = nn.Identity()
        yield embedded if embeds_once else _unchanged
    finally:
        model.backbone = encoder
        for weight in trainable:
            weight.requires_grad_()


def _unchanged(images: ImageSet) -> ImageSet:
    return images
