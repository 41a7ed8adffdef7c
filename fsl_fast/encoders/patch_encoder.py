"""From image files to their patches, one photo at a time."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fsl_fast._utils.errors import DivergedError, InputError, UnreadableImageError
from fsl_fast._utils.tensors import evaluating
from fsl_fast.encoders.backbones.pooling import PRIOR
from fsl_fast.encoders.encoder import OVERSAMPLING, Encoder
from fsl_fast.encoders.pipeline import ahead
from fsl_fast.encoders.tiles import TiledNetwork
from fsl_fast.io.image_files import ImageFile, sample_sizes, warn_of_losses
from fsl_fast.io.opening import LOSS, stored_size
from fsl_fast.io.reading import Levels
from fsl_fast.store.embedding_cache import EmbeddingCache
from fsl_fast.store.patches import Patches, as_tensors, from_tensors

# In units of the encoder's own size: the shorter side from which a photo is seen at twice that, and at 3.5 times.
DOUBLE_FROM, DOUBLE_FROM_IF_GOOD, LARGE_FROM = 1.75, 0.7, 7
LEAD = 4  # photos that are decoded ahead


class Loaded(NamedTuple):
    key: bytes
    stored: bytes | None  # from the cache
    pixels: np.ndarray | None = None
    size: tuple[int, int] = (0, 0)
    loss: str | None = None


class PatchEncoder:
    def __init__(self, encoder: Encoder, side: int) -> None:
        if encoder.decoding is None or encoder.network.zero_shot:
            raise InputError(f"{encoder.name} has no patches. Use a ViT or a convolutional encoder.")
        self.encoder = encoder
        self.network = TiledNetwork(encoder.network.backbone, encoder.decoding.shape, side, encoder.device)
        self.decoding = replace(
            encoder.decoding, size=self.network.side, fit="squash", crop=1.0, interpolation="bicubic", floor=False
        )

    @cached_property
    def record(self) -> dict[str, Any]:
        own, side = self.encoder.record, self.network.side
        name = [self.encoder.name, f"the whole photo at {side} px", str(Levels.of(own["decoding"]))]
        shapes = {"width": self.network.width, "features": len(PRIOR), "roles": 1, "patches": None, "shape": None}
        identity = f"{own['identity']} patches {side}"
        return own | shapes | {"name": ", ".join(filter(None, name)), "identity": identity, "side": side}

    def embed(
        self,
        files: Sequence[ImageFile],
        *,
        cached: bool,
        faults: dict[int, str] | None = None,
        progress: Callable[[str, int, int], None] | None = None,
    ) -> Iterator[tuple[Tensor, Patches]]:
        """Each photo's pooled features and patches. With `faults`, one that cannot be read is noted there."""
        is_cached = cached and self.encoder.cache_key
        cache, losses = EmbeddingCache(f"{self.encoder.cache_key} {self.network.side}" if is_cached else None), []
        with closing(cache), closing(ahead(lambda file: self._load(file, cache), files, LEAD)) as loading:
            for index, future in enumerate(loading):
                try:
                    loaded = future.result()
                except UnreadableImageError as error:
                    if faults is None:
                        raise UnreadableImageError(f"{error} --skip-broken goes on without it.") from error
                    faults[index] = str(error)
                else:
                    tensors = safetensors.torch.load(loaded.stored) if loaded.stored else self._embed(loaded)
                    losses += [loaded.loss] if loaded.loss else []
                    if is_cached and not (loaded.stored or loaded.loss):
                        cache.put_bytes([(loaded.key, safetensors.torch.save(tensors))])
                    yield tensors["features"], from_tensors(tensors)[0]
                if progress:
                    progress("Embedding", index + 1, len(files))
        warn_of_losses(losses)

    def _load(self, file: ImageFile, cache: EmbeddingCache) -> Loaded:
        content = file.content()
        if stored := cache.get_bytes(key := hashlib.sha256(content).digest()):
            return Loaded(key, stored)
        min_size = self.encoder.min_size and round(OVERSAMPLING * self.network.side)
        image = replace(file, read=lambda: content).open(min_size, self.decoding.levels)
        shorter, longer = sorted(stored_size(content) or image.size if min_size else image.size)
        size = (longer, shorter) if image.height > image.width else (shorter, longer)
        pixels = self.decoding.stretched(image, *self.network.shape_for(*size))
        return Loaded(key, None, pixels, size, image.info.get(LOSS))

    def _embed(self, loaded: Loaded) -> dict[str, Tensor]:
        images = torch.tensor(loaded.pixels)[None].to(self.encoder.device) / 255
        with evaluating(self.network), self.encoder.in_precision():
            (features,), (grid,) = (x.cpu() for x in self.network(images))
        if not grid.isfinite().all():
            raise DivergedError("The model's embeddings are not finite. Train it again with a lower --lr.")
        patches = Patches(grid.flatten(0, 1).half(), (len(grid), grid.shape[1]), loaded.size)
        return as_tensors([patches]) | {"features": features}


def suited_side(encoder: Encoder, files: Sequence[ImageFile], *, is_inspection: bool) -> int:
    """With only good examples, finer patches help even where the photo must be enlarged for them."""
    own, sizes = encoder.image_shape[-1], sample_sizes(files)
    ratio = median(map(min, sizes)) / own if sizes else 1
    is_double = ratio >= (DOUBLE_FROM_IF_GOOD if is_inspection else DOUBLE_FROM)
    return round(own * (3.5 if ratio >= LARGE_FROM else 2 if is_double else 1))
