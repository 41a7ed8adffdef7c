"""Embeds image files. Threads read and decode the next ones while the encoder works."""

import hashlib
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, UnreadableImageError
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.encoders.network import batch_size
from fsl_fast.io.image_files import ImageFile, warn_of_losses
from fsl_fast.store.embedding_cache import EmbeddingCache
from fsl_fast.store.embeddings import empty_rows

MAX_THREADS = 16
Result = TypeVar("Result")


class Loaded(NamedTuple):
    key: bytes
    row: Tensor | None  # from the cache
    pixels: np.ndarray | None = None
    loss: str | None = None


def embed_files(
    encoder: Encoder,
    files: Sequence[ImageFile],
    width: int,
    *,
    skip_broken: bool,
    progress: Callable[[str, int, int], None] | None,
) -> tuple[Tensor, dict[int, str]]:
    """The first `width` values for each image that can be read, and by its index what is wrong with each other."""
    if (decoding := encoder.decoding) is None:
        raise InputError(f"{encoder.name} was trained on stored embeddings, and takes no images.")
    rows, size = empty_rows(len(files), width), batch_size(decoding.shape, encoder.device)
    faults: dict[int, str] = {}
    losses: list[str] = []
    waiting: dict[int, Loaded] = {}

    def load(file: ImageFile) -> Loaded:
        content = file.content()
        row = cache.get(key := hashlib.sha256(content).digest())
        return Loaded(key, None, *decoding.read(file, content, encoder.min_size)) if row is None else Loaded(key, row)

    cache = EmbeddingCache(encoder.cache_key)
    with closing(cache), closing(ahead(load, files, 2 * size)) as loading:
        for index, future in enumerate(loading):
            try:
                loaded = future.result()
                if loaded.row is None:
                    waiting[index - len(faults)] = loaded
                else:
                    rows[index - len(faults)] = loaded.row[:width]
            except UnreadableImageError as error:
                if not skip_broken:
                    raise UnreadableImageError(f"{error} --skip-broken goes on without it.") from error
                faults[index] = str(error)
            if waiting and (len(waiting) == size or index == len(files) - 1):
                fresh = encoder.embed(torch.from_numpy(np.stack([x.pixels for x in waiting.values()])))  # type: ignore[misc]
                rows[list(waiting)] = fresh[:, :width]
                losses += [x.loss for x in waiting.values() if x.loss]
                # One that has lost much is not cached, and so is named each time.
                cache.put(
                    [x.key for x in waiting.values() if not x.loss], fresh[[not x.loss for x in waiting.values()]]
                )
                waiting.clear()
            if progress:
                progress("Embedding", index + 1 - len(waiting), len(files))
    warn_of_losses(losses)
    return rows[: len(files) - len(faults)], faults


def cached_rows(cache_key: str, files: Sequence[ImageFile], width: int) -> Tensor | None:
    """None unless the cache has them all."""

    def load(file: ImageFile) -> Loaded:
        return Loaded(key := hashlib.sha256(file.content()).digest(), cache.get(key))

    rows, cache = None, EmbeddingCache(cache_key)
    with closing(cache), closing(ahead(load, files, MAX_THREADS)) as loading:
        for index, future in enumerate(loading):
            if future.exception() or (row := future.result().row) is None:
                return None
            rows = empty_rows(len(files), width) if rows is None else rows
            rows[index] = row[:width]
    return rows


def ahead(
    load: Callable[[ImageFile], Result], files: Sequence[ImageFile], lead: int
) -> Generator[Future[Result], None, None]:
    pool, futures = ThreadPoolExecutor(min(torch.get_num_threads(), MAX_THREADS)), deque[Future[Result]]()
    try:
        for file in files:
            futures.append(pool.submit(load, file))
            if len(futures) > lead:
                yield futures.popleft()
        yield from futures
    finally:
        pool.shutdown(cancel_futures=True)
