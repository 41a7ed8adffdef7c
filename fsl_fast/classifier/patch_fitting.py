"""From a support set of images to a fitted patch head, and whether that would do better than the head in use."""

import hashlib
import json
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace

import torch
from torch import nn

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.tensors import ranks_in_class
from fsl_fast.classifier.embedder import Embedder
from fsl_fast.classifier.examples import Examples, ImageList, classes_of, images_of
from fsl_fast.encoders.backbones import backbone_name
from fsl_fast.encoders.patch_encoder import suited_side
from fsl_fast.inference.calibration import NARROW, Prior
from fsl_fast.inference.fitted import Fitted
from fsl_fast.inference.patches import PatchFitted
from fsl_fast.io.decoding import Decoded, check_image_size
from fsl_fast.io.image_files import ImageFile, sample_sizes
from fsl_fast.io.inspection import is_bad
from fsl_fast.methods import build_method
from fsl_fast.methods.base import Info
from fsl_fast.methods.models import with_backend
from fsl_fast.store.embedding_cache import EmbeddingCache
from fsl_fast.store.embeddings import Embeddings

PATCHES = "patches"
TRIAL_PHOTOS, TRIAL_PATCHES, MIN_SHOT = 60, 28_000, 3  # which bound the trial's time
MIN_GAIN = 2  # photos, and a quarter of the mistakes

logger = logging.getLogger(__name__)


def fit_patches(embedder: Embedder, several: Sequence[Examples], unknown: float | None, backend: str) -> PatchFitted:
    """The encoder stays as it usually is, and the size that was asked for is that of the whole photo."""
    images, request = images_of(several), embedder.request
    check_image_size(request.image_size)
    build_method(PATCHES, nn.Identity(), Info(1, 1), request.options)  # which refuses any options
    is_own = isinstance(request.backbone, nn.Module) and backbone_name(request.backbone).startswith("custom:")
    tile = request.image_size if is_own else None  # nothing else says what size the user's own module takes
    embedder.request = replace(request, method=None, image_size=tile, pad=False)
    encoder = embedder.encoder_for([images], quiet=True)
    assert encoder is not None
    side = request.image_size or suited_side(encoder, images.files, is_inspection=len(classes_of([images])) == 1)
    logger.info("Encoder: %s", embedder.patch_encoder(side).record["name"])
    if len(classes := classes_of([images])) == 1 and is_bad(classes[0]):
        warnings.warn(
            f"With one class, {classes[0]} is taken for the good parts, and all else is anomalous.", stacklevel=4
        )
    fitted = _fitted(embedder, images, side, unknown, backend, embedder.progress)
    count, kinds = len(fitted.support), len(fitted.support.classes)
    what = f"examples of {kinds:,} classes" if kinds > 1 else "good photo" + "s" * (count > 1)
    logger.info("Head: patches, on %s %s", f"{count:,}", what)
    return fitted


def embed_for(
    fitted: Fitted,
    embedder: Embedder,
    several: Sequence[Examples],
    *,
    may_skip: bool = True,
    are_examples: bool = False,
) -> Embeddings:
    """In the form that this head takes: as queries, or as further examples."""
    if not isinstance(fitted, PatchFitted):
        return embedder.embed(several, fitted.support, may_skip=may_skip)
    return embedder.patches_of(several, fitted.side, None if are_examples else fitted.head, may_skip=may_skip)


def decoder_for(fitted: Fitted, embedder: Embedder) -> Callable[[ImageFile, bytes], Decoded]:
    """Return the function with which `embed_for` decodes a file's content for this head."""
    encoder = embedder.encoder_of(fitted.support)
    assert encoder is not None
    return embedder.patch_encoder(fitted.side).decode if isinstance(fitted, PatchFitted) else encoder.decode


def patches_trial(embedder: Embedder, fitted: Fitted) -> dict[str, float] | None:
    """Both heads' held-out accuracy on a sample of the examples, if the patch head wins clearly."""
    support, held_out = fitted.support, fitted.held_out
    is_open = not (isinstance(fitted, PatchFitted) or fitted.is_tuned or fitted.names or fitted.method.run_config)
    if not (is_open and support.encoder and all(part.files for part in support.parts)):
        return None
    shot = TRIAL_PHOTOS // len(support.classes)
    if shot < MIN_SHOT or int((held_out.log_probs[0].argmax(1) != held_out.targets).sum()) < MIN_GAIN:
        return None
    is_taken = ranks_in_class(support.labels) < shot
    rows = is_taken.nonzero()[:, 0].tolist()
    images = ImageList([support.file(row) for row in rows], [support.label(row) for row in rows])
    own = fitted if is_taken.all() else fitted.with_support(support.only(is_taken))
    # A file may be gone, an encoder may have no patches, and a GPU no room. The advice does without the trial then.
    with suppress(InputError, torch.OutOfMemoryError), warnings.catch_warnings(action="ignore"):
        contents = [hashlib.sha256(file.content()).hexdigest() for file in images.files]
        key = hashlib.sha256(json.dumps([contents, list(map(str, images.labels or ()))]).encode()).digest()
        with closing(EmbeddingCache(f"trials {support.encoder['identity']} {support.encoder['decoding']}")) as cache:
            if (stored := cache.get(key)) is None:
                stored = torch.tensor([_trial_accuracy(embedder, images, fitted.method.backend)])
                cache.put([key], stored[None])
        accuracy, count = _accuracy(own), len(own.held_out.indices)
        if (gain := float(stored) - accuracy) * count > MIN_GAIN - 0.5 and gain >= (1 - accuracy) / 4:
            return {"accuracy": float(stored), "own_accuracy": accuracy, "held_out": count}
    return None


def _trial_accuracy(embedder: Embedder, images: ImageList, backend: str) -> float:
    """0 if the trial would take too long, which is then cached like any result."""
    encoder = embedder.encoder_for([images])
    assert encoder is not None
    size = sample_sizes(images.files)[0]
    for side in (suited_side(encoder, images.files, is_inspection=False), encoder.image_shape[-1]):
        network = embedder.patch_encoder(side).network
        if (
            len(images.files) * math.prod(network.shape_for(*size)) * (network.cells / network.tile) ** 2
            <= TRIAL_PATCHES
        ):
            return _accuracy(_fitted(embedder, images, side, None, backend, None))
    return 0.0


def _fitted(
    embedder: Embedder,
    images: ImageList,
    side: int,
    unknown: float | None,
    backend: str,
    progress: Callable[[str, int, int], None] | None,
) -> PatchFitted:
    support, encoder = embedder.patches_of([images], side), embedder.patch_encoder(side).encoder
    method = with_backend(
        build_method(PATCHES, encoder.network.backbone, Info(support.embedding_width, 1), {}), backend
    )
    return PatchFitted(
        method, Prior(1.0, NARROW), support, {}, encoder.device, embedder.request.seed, unknown, progress=progress
    )


def _accuracy(fitted: Fitted) -> float:
    return float((fitted.held_out.log_probs[0].argmax(1) == fitted.held_out.targets).double().mean())
