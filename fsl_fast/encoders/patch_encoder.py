"""From image files to their patches. A CPU takes one photo at a time, and a GPU several."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from statistics import median
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from fsl_fast._utils.errors import DivergedError, InputError
from fsl_fast._utils.tensors import evaluating
from fsl_fast._utils.transfers import require, stack_on_device
from fsl_fast.encoders.backbones.pooling import PRIOR
from fsl_fast.encoders.encoder import OVERSAMPLING, Encoder
from fsl_fast.encoders.network import NOT_FINITE, PIXELS_PER_CALL, image_runner
from fsl_fast.encoders.pipeline import Loaded, load_files
from fsl_fast.encoders.tiles import TiledNetwork
from fsl_fast.io.decoding import Decoded
from fsl_fast.io.image_files import ImageFile, sample_sizes, warn_of_losses
from fsl_fast.io.load_options import ValueMapping
from fsl_fast.io.opening import LOSS, stored_size
from fsl_fast.store.embedding_cache import EmbeddingCache
from fsl_fast.store.patches import Comparison, Match, Matcher, Patches, as_tensors, from_tensors

# In units of the encoder's own size: the shorter side from which a photo is seen at twice that, and at 3.5 times.
DOUBLE_FROM, DOUBLE_FROM_IF_GOOD, LARGE_FROM = 1.75, 0.7, 7


class _Encoded(NamedTuple):
    features: Tensor  # [W], pooled
    grid: tuple[int, int]
    patches: Tensor | Comparison  # [P, D], or only how they compare with a support set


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
        name = [self.encoder.name, f"the whole photo at {side} px", str(ValueMapping.of(own["decoding"]))]
        shapes = {"width": self.network.width, "features": len(PRIOR), "roles": 1, "patches": None, "shape": None}
        identity = f"{own['identity']} patches {side}"
        return own | shapes | {"name": ", ".join(filter(None, name)), "identity": identity, "side": side}

    def embed(
        self,
        files: Sequence[ImageFile],
        matcher: Matcher | None = None,
        *,
        faults: dict[int, str] | None = None,
        progress: Callable[[str, int, int], None] | None = None,
    ) -> Iterator[tuple[Tensor, Any]]:
        """Yield each photo's pooled features and its `Patches`. With `faults`, one that cannot be read is noted there.

        With a `matcher`, a `Match` comes in place of the patches, which then neither leave the device nor are cached.
        """
        device, side = self.encoder.device, self.network.side
        most = max(PIXELS_PER_CALL["cuda"] // side**2, 1) if device.type == "cuda" else 1
        runner = image_runner((side, side), device, most)
        is_cached = matcher is None and self.encoder.cache_key
        cache = EmbeddingCache(f"{self.encoder.cache_key} {side}" if is_cached else None)
        loading, losses, done = load_files(files, self.decode, cache, runner, faults), [], 0
        batches = iter(lambda: list(islice(loading, runner.size)), [])
        with closing(cache), closing(loading):
            for batch, encoded in runner.map(partial(self._encode, matcher), batches):
                for index, (key, image) in enumerate(batch):
                    if isinstance(image, bytes):
                        tensors = safetensors.torch.load(image)
                        yield tensors["features"], from_tensors(tensors)[0]
                        continue
                    features, photo = encoded[index].features, _completed(encoded[index], image.size, matcher)
                    if image.loss:
                        losses.append(image.loss)
                    elif is_cached and isinstance(photo, Patches):
                        cache.put_bytes([(key, safetensors.torch.save(as_tensors([photo]) | {"features": features}))])
                    yield features, photo
                done += len(batch)
                if progress:
                    progress("Embedding", done + len(faults or ()), len(files))
        if progress and faults:  # the last files may have been broken
            progress("Embedding", len(files), len(files))
        warn_of_losses(losses)

    def decode(self, file: ImageFile, content: bytes) -> Decoded:
        min_size = self.encoder.min_size and round(OVERSAMPLING * self.network.side)
        image = replace(file, read=lambda: content).open(min_size, self.decoding.value_mapping)
        shorter, longer = sorted(stored_size(content) or image.size if min_size else image.size)
        size = (longer, shorter) if image.height > image.width else (shorter, longer)
        return Decoded(self.decoding.stretched(image, *self.network.shape_for(*size)), image.info.get(LOSS), size)

    def _encode(self, matcher: Matcher | None, batch: list[Loaded]) -> dict[int, _Encoded]:
        """Encode the photos that are not cached, and return them by their index. Those of one shape share a call."""
        by_shape: dict[tuple[int, ...], dict[int, Any]] = defaultdict(dict)
        for index, (_, image) in enumerate(batch):
            if isinstance(image, Decoded):
                by_shape[image.pixels.shape][index] = image.pixels
        encoded = {}
        for pixels in by_shape.values():
            images = stack_on_device(list(pixels.values()), self.encoder.device) / 255
            with evaluating(self.network):
                with self.encoder.in_precision():
                    features, grids = self.network(images)
                require(grids.isfinite().all(), DivergedError(NOT_FINITE))
                patches = grids.flatten(1, 2).half()
                results = patches if matcher is None else matcher.compare(features, patches)
            for index, own_features, result in zip(pixels, features, results, strict=True):
                encoded[index] = _Encoded(own_features, (grids.shape[1], grids.shape[2]), result)
        return encoded


def _completed(encoded: _Encoded, size: tuple[int, int], matcher: Matcher | None) -> Patches | Match:
    if isinstance(encoded.patches, Tensor):
        return Patches(encoded.patches, encoded.grid, size)
    assert matcher is not None
    return matcher.locate(encoded.patches, encoded.grid, size)


def suited_side(encoder: Encoder, files: Sequence[ImageFile], *, is_inspection: bool) -> int:
    """With only good examples, finer patches help even where the photo must be enlarged for them."""
    own, sizes = encoder.image_shape[-1], sample_sizes(files)
    ratio = median(map(min, sizes)) / own if sizes else 1
    is_double = ratio >= (DOUBLE_FROM_IF_GOOD if is_inspection else DOUBLE_FROM)
    return round(own * (3.5 if ratio >= LARGE_FROM else 2 if is_double else 1))
