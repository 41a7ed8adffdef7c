"""Embeds image files. Threads read and decode the next ones while the encoder works."""

import hashlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from fsl_fast._utils.batches import BatchRunner
from fsl_fast._utils.errors import InputError, UnreadableImageError
from fsl_fast._utils.prefetch import ahead, decoding_threads
from fsl_fast._utils.transfers import stack_on_device
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.encoders.network import image_runner
from fsl_fast.io.decoding import Decoded, DecodedFile
from fsl_fast.io.image_files import ImageFile, warn_of_losses
from fsl_fast.store.embedding_cache import EmbeddingCache, as_row
from fsl_fast.store.embeddings import empty_rows

MIN_LEAD = 4  # images that are decoded ahead
CACHE_LEAD = 16  # and that are looked up ahead, where none is decoded


class Loaded(NamedTuple):
    key: bytes  # in the cache
    image: Decoded | bytes  # or what the cache has for it


def load_files(
    files: Sequence[ImageFile],
    decode: Callable[[ImageFile, bytes], Decoded],
    cache: EmbeddingCache,
    runner: BatchRunner,
    faults: dict[int, str] | None,
) -> Generator[Loaded, None, None]:
    """Yield each file from the cache, or else decoded. Threads stay two of the runner's batches ahead.

    With `faults`, one that cannot be read is left out, and what is wrong with it is noted there by its index.
    """

    def load(file: ImageFile) -> Loaded:
        content = file.content()
        key = hashlib.sha256(content).digest()
        if stored := cache.get_bytes(key):
            return Loaded(key, stored)
        return Loaded(key, file.decoded if isinstance(file, DecodedFile) else decode(file, content))

    threads, lead = decoding_threads(runner.device), max(2 * runner.size, MIN_LEAD)
    if runner.device.type == "cuda":
        lead += threads  # so that small batches leave no core idle
    with closing(ahead(load, files, lead, threads)) as loading:
        for index, future in enumerate(loading):
            try:
                loaded = future.result()
            except UnreadableImageError as error:
                if faults is None:
                    raise UnreadableImageError(f"{error} --skip-broken goes on without it.") from error
                faults[index] = str(error)
            else:
                yield loaded


class _Waiting(NamedTuple):
    place: int  # among the rows of the result
    key: bytes
    image: Decoded


def embed_files(
    encoder: Encoder,
    files: Sequence[ImageFile],
    width: int,
    *,
    skip_broken: bool,
    progress: Callable[[str, int, int], None] | None,
) -> tuple[Tensor, dict[int, str]]:
    """The first `width` values for each image that can be read, and by its index what is wrong with each other."""
    if encoder.decoding is None:
        raise InputError(f"{encoder.name} was trained on stored embeddings, and takes no images.")
    rows, runner = empty_rows(len(files), width), image_runner(encoder.decoding.shape, encoder.device)
    faults: dict[int, str] = {}
    losses: list[str] = []
    filled = 0

    def advance(count: int) -> None:
        nonlocal filled
        filled += count
        if progress:
            progress("Embedding", filled + len(faults), len(files))

    def uncached_batches(loading: Iterator[Loaded]) -> Iterator[list[_Waiting]]:
        batch = []
        for place, (key, image) in enumerate(loading):
            if isinstance(image, Decoded):
                batch.append(_Waiting(place, key, image))
                advance(0)  # a display shows from the first image, and not only after the first batch
            else:
                rows[place] = as_row(image)[:width]
                advance(1)
            if len(batch) >= runner.size:
                yield batch
                batch = []
        yield batch

    def embed(batch: list[_Waiting]) -> Tensor:
        return encoder.embed(stack_on_device([x.image.pixels for x in batch], encoder.device))

    cache = EmbeddingCache(encoder.cache_key)
    loading = load_files(files, encoder.decode, cache, runner, faults if skip_broken else None)
    with closing(cache), closing(loading):
        for batch, fresh in runner.map(embed, uncached_batches(loading)):
            rows[[x.place for x in batch]] = fresh[:, :width]
            losses += [x.image.loss for x in batch if x.image.loss]
            # One that has lost much is not cached, and so is named each time.
            cache.put([x.key for x in batch if not x.image.loss], fresh[[not x.image.loss for x in batch]])
            advance(len(batch))
    if faults:
        advance(0)  # the last files may have been broken
    warn_of_losses(losses)
    return rows[:filled], faults


def cached_rows(cache_key: str, files: Sequence[ImageFile], width: int) -> Tensor | None:
    """None unless the cache has them all."""

    def load(file: ImageFile) -> Tensor | None:
        return cache.get(hashlib.sha256(file.content()).digest())

    rows, cache = None, EmbeddingCache(cache_key)
    threads = decoding_threads(torch.device("cpu"))
    with closing(cache), closing(ahead(load, files, CACHE_LEAD, threads)) as loading:
        for index, future in enumerate(loading):
            if future.exception() or (row := future.result()) is None:
                return None
            rows = empty_rows(len(files), width) if rows is None else rows
            rows[index] = row[:width]
    return rows
