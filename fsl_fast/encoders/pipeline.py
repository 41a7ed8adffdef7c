"""The loop from images to features: look each up in the cache, or else decode it, encode it and cache the result.

Threads read and decode the next images while the encoder works.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fsl_fast._utils.batches import BatchRunner
from fsl_fast._utils.errors import InputError, UnreadableImageError
from fsl_fast._utils.prefetch import ahead, decoding_threads
from fsl_fast._utils.process_group import SINGLE_PROCESS, ProcessGroup
from fsl_fast._utils.transfers import OnDevice, stack_on_device
from fsl_fast.datasets.mapped import DecodedOnDemand, MappedImages
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.encoders.network import PIXELS_PER_CALL, image_runner, map_images
from fsl_fast.io.decoding import Decoded
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.large_images import taking_turns
from fsl_fast.store.buffer import FeatureBuffer
from fsl_fast.store.embedding_cache import EmbeddingCache, as_row
from fsl_fast.store.encoder_record import EncoderRecord
from fsl_fast.store.features import Features, PatchBatch, patches_as_tensors, patches_from_tensors

# A file, or a function that gives the pixels of an image that has been decoded already.
Input: TypeAlias = ImageFile | Callable[[], np.ndarray]
ProgressCallback: TypeAlias = Callable[[str, int, int], None]  # of what is being done, how much, and of how much
Item = TypeVar("Item")

MIN_LEAD = 4  # images that are decoded ahead
CACHE_LEAD = 16  # images that are looked up ahead, where none is decoded


class _Loaded(NamedTuple):
    key: bytes  # in the cache
    image: Decoded | bytes  # or what the cache has for it

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of its pixels, or None if it is cached."""
        return self.image.pixels.shape if isinstance(self.image, Decoded) else None


class _Encoded(NamedTuple):
    features: Features
    patches: OnDevice[Sequence | None] | None = None  # in place of the features' own


def encode(
    encoder: Encoder,
    inputs: Sequence[Input],
    *,
    streaming: bool = False,
    faults: dict[int, str] | None = None,
    losses: dict[int, str] | None = None,
    progress: ProgressCallback | None = None,
) -> Iterator[Features]:
    """Yield the images' features in batches, in order and on the CPU.

    With `streaming`, patches stay on the encoder's device, and the cache is not used. With `faults`, an image that
    cannot be read is left out, and the reason is noted there by its index. An image that loses much of its content in
    decoding counts as unreadable too, unless `losses` is given: it is then encoded, and noted there by its row.
    """
    runner = _runner(encoder)
    cache_key = None if streaming else encoder.cache_key
    cache = EmbeddingCache(cache_key)
    loading = _load(encoder, inputs, cache, runner, faults, allows_losses=losses is not None)
    batches = _batched(loading, lambda: runner.size)  # which shrinks if a GPU runs out of memory
    done = 0

    def report_progress() -> None:
        if progress:
            progress("Embedding", done + len(faults or ()), len(inputs))

    report_progress()
    with closing(cache), closing(loading):
        for batch, encoded in runner.map(partial(_encode_batch, encoder, streaming), batches):
            entries = []
            for images, features in _in_order(encoder, batch, encoded):
                for row, (key, image) in enumerate(images):
                    if isinstance(image, Decoded) and image.loss and losses is not None:
                        losses[done + row] = image.loss  # it is not cached, and so is found each time
                    elif isinstance(image, Decoded) and cache_key:
                        entries.append((key, _as_bytes(features[row : row + 1])))
                done += len(images)
                yield features
            if entries:
                cache.put_bytes(entries)
            report_progress()
    if faults:
        report_progress()  # the last files may have been broken


def encode_data(
    encoder: Encoder, images: Tensor | MappedImages, group: ProcessGroup = SINGLE_PROCESS, *, cached: bool = False
) -> Features:
    """Return the features of a data set's images, on the encoder's device. Each process encodes a share.

    Unless they are to be `cached`, the images need only the loop's last step, which takes them in blocks.
    """
    if cached and encoder.cache_key:
        batches = group.map_shards(partial(encode, encoder), _inputs_of(images, encoder))
    else:
        batches = map_images(encoder.encode, images, group, _runner(encoder))
    return Features.cat(batches).with_stacked_patches().to(encoder.device)


def cached_features(record: EncoderRecord, cache_key: str, files: Sequence[ImageFile], layers: bool) -> Features | None:
    """Return the files' features with no encoder, or None unless the cache has them all."""
    cache = EmbeddingCache(cache_key)
    buffer = FeatureBuffer(len(files))

    def look_up(file: ImageFile) -> bytes | None:
        return cache.get_bytes(_key_of(file.content()))

    threads = decoding_threads(torch.device("cpu"))
    with closing(cache), closing(ahead(look_up, files, CACHE_LEAD, threads)) as futures:
        # Each future is read before the next is taken, since the last step of `ahead` cancels those that still wait.
        stored = (None if future.exception() else future.result() for future in futures)
        for batch in _batched(stored, lambda: CACHE_LEAD):
            found = [content for content in batch if content]
            if len(found) < len(batch):
                return None
            features = _from_bytes(record, found)
            buffer.append(features if layers else features.without_layers())
    return buffer.features


def _batched(items: Iterator[Item], size: Callable[[], int]) -> Iterator[list[Item]]:
    """Yield the items in lists, each as long as `size()` then says."""
    while batch := list(islice(items, size())):
        yield batch


def _runner(encoder: Encoder) -> BatchRunner:
    if encoder.patch_side is None:
        return image_runner(encoder.image_shape, encoder.device)
    # A photo may have many tiles, so a CPU takes one photo at a time.
    side = encoder.patch_side
    most = max(PIXELS_PER_CALL["cuda"] // side**2, 1) if encoder.device.type == "cuda" else 1
    return image_runner((side, side), encoder.device, most)


def _inputs_of(images: Tensor | MappedImages, encoder: Encoder) -> list[Input]:
    """Return a data set's images as inputs. Files are given where they can be, so that cached ones are not decoded."""
    mapped = images if isinstance(images, MappedImages) else MappedImages.of(images.cpu())
    stored = mapped.stored
    if isinstance(stored, DecodedOnDemand) and stored.decoding == encoder.decoding and not mapped.turns.any():
        return [stored.files[row] for row in mapped.rows.tolist()]

    def pixels(row: int) -> np.ndarray:
        return mapped.read(torch.tensor([row]))[0].numpy()

    return [partial(pixels, row) for row in range(mapped.shape[0])]


def _load(
    encoder: Encoder,
    inputs: Sequence[Input],
    cache: EmbeddingCache,
    runner: BatchRunner,
    faults: dict[int, str] | None,
    *,
    allows_losses: bool,
) -> Generator[_Loaded, None, None]:
    """Yield each image from the cache, or else decoded. Threads stay two of the runner's batches ahead."""

    def load(source: Input) -> _Loaded:
        if not isinstance(source, ImageFile):
            pixels = source()
            key = _key_of(f"{pixels.dtype} {pixels.shape}".encode() + pixels.tobytes())
            return _Loaded(key, cache.get_bytes(key) or Decoded(pixels, None))
        if encoder.decoding is None:
            raise InputError(f"{encoder.name} was trained on stored embeddings, and takes no images.")
        content = source.content()
        key = _key_of(content)
        stored = cache.get_bytes(key)
        if stored:
            return _Loaded(key, stored)
        with nullcontext() if encoder.patch_side is None else taking_turns(content):
            decoded = encoder.decode(source, content)
        if decoded.loss and not allows_losses:
            raise UnreadableImageError(decoded.loss)
        return _Loaded(key, decoded)

    threads = decoding_threads(runner.device)
    lead = max(2 * runner.size, MIN_LEAD)
    if runner.device.type == "cuda":
        lead += threads  # so that small batches leave no core idle
    with closing(ahead(load, inputs, lead, threads)) as futures:
        for index, future in enumerate(futures):
            try:
                loaded = future.result()
            except UnreadableImageError as error:
                if faults is None:
                    raise UnreadableImageError(f"{error} --skip-broken goes on without it.") from error
                faults[index] = str(error)
            else:
                yield loaded


def _encode_batch(encoder: Encoder, streaming: bool, batch: list[_Loaded]) -> dict[tuple[int, ...], _Encoded]:
    """Encode the images that are not cached. Those of one shape share a call, and are returned under that shape."""
    by_shape: dict[tuple[int, ...], list[Decoded]] = defaultdict(list)
    for _, image in batch:
        if isinstance(image, Decoded):
            by_shape[image.pixels.shape].append(image)
    encoded = {}
    for shape, images in by_shape.items():
        features = encoder.encode(stack_on_device([image.pixels for image in images], encoder.device))
        if isinstance(features.patches, PatchBatch):
            features = replace(features, patches=replace(features.patches, sizes=[image.size for image in images]))
        if streaming:
            encoded[shape] = _Encoded(features.without_patches(), OnDevice(features.patches))
        else:
            encoded[shape] = _Encoded(features)
    return encoded


def _in_order(
    encoder: Encoder, batch: list[_Loaded], encoded: dict[tuple[int, ...], _Encoded]
) -> Iterator[tuple[list[_Loaded], Features]]:
    """Yield each run of a batch's images that are cached, or that have one shape, with its features."""
    taken = dict.fromkeys(encoded, 0)
    for shape, run in groupby(batch, lambda loaded: loaded.shape):
        images = list(run)
        if shape is None:
            yield images, _from_bytes(encoder.record, [image for _, image in images if isinstance(image, bytes)])
            continue
        features, on_device = encoded[shape]
        if on_device:
            features = replace(features, patches=on_device.value)
        yield images, features[taken[shape] : taken[shape] + len(images)]
        taken[shape] += len(images)


def _key_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def _as_bytes(features: Features) -> bytes:
    """Return what the cache holds for one image."""
    if features.patches is None:
        return features.as_rows().numpy().tobytes()
    return safetensors.torch.save(patches_as_tensors(features.patches) | {"features": features.as_rows().clone()})


def _from_bytes(record: EncoderRecord, stored: Sequence[bytes]) -> Features:
    if record.patch_side is None:
        return record.layout.features(as_row(b"".join(stored)).view(len(stored), -1))
    photos = [safetensors.torch.load(content) for content in stored]
    features = record.layout.features(torch.cat([tensors["features"] for tensors in photos]))
    return replace(features, patches=[patches_from_tensors(tensors)[0] for tensors in photos])
