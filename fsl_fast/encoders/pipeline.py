"""Embeds image files. Threads read and decode the next ones while the encoder works."""

import hashlib
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, UnreadableImageError
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.encoders.network import batch_size
from fsl_fast.io.decoding import open_image
from fsl_fast.io.image_files import ImageFile
from fsl_fast.store.embedding_cache import EmbeddingCache
from fsl_fast.store.embeddings import empty_rows

MAX_THREADS = 16


class Loaded(NamedTuple):
    key: bytes
    row: Tensor | None  # from the cache
    pixels: np.ndarray | None


def embed_files(
    encoder: Encoder,
    files: Sequence[ImageFile],
    *,
    skip_broken: bool,
    progress: Callable[[str, int, int], None] | None,
) -> tuple[Tensor, dict[int, str]]:
    """The rows of the images that can be read, and by its index what is wrong with each of the others."""
    if (decoding := encoder.decoding) is None:
        raise InputError(f"{encoder.name} was trained on stored embeddings, and takes no images.")
    rows, size = empty_rows(len(files), encoder.width), batch_size(decoding.shape, encoder.device)
    faults: dict[int, str] = {}
    waiting: dict[int, Loaded] = {}

    def load(file: ImageFile) -> Loaded:
        content = file.content()
        row = cache.get(key := hashlib.sha256(content).digest())
        return Loaded(key, row, decoding.pixels(open_image(content, file.path)) if row is None else None)

    cache = EmbeddingCache(encoder.cache_key)
    with closing(cache), closing(_ahead(load, files, 2 * size)) as loading:
        for index, future in enumerate(loading):
            try:
                loaded = future.result()
                if loaded.row is None:
                    waiting[index - len(faults)] = loaded
                else:
                    rows[index - len(faults)] = loaded.row
            except UnreadableImageError as error:
                if not skip_broken:
                    raise UnreadableImageError(f"{error} --skip-broken goes on without it.") from error
                faults[index] = str(error)
            if waiting and (len(waiting) == size or index == len(files) - 1):
                fresh = encoder.embed(torch.from_numpy(np.stack([x.pixels for x in waiting.values()])))  # type: ignore[misc]
                rows[list(waiting)] = fresh
                cache.put((x.key for x in waiting.values()), fresh)
                waiting.clear()
            if progress:
                progress("Embedding", index + 1 - len(waiting), len(files))
    return rows[: len(files) - len(faults)], faults


def _ahead(
    load: Callable[[ImageFile], Loaded], files: Sequence[ImageFile], lead: int
) -> Generator[Future[Loaded], None, None]:
    pool, futures = ThreadPoolExecutor(min(torch.get_num_threads(), MAX_THREADS)), deque[Future[Loaded]]()
    try:
        for file in files:
            futures.append(pool.submit(load, file))
            if len(futures) > lead:
                yield futures.popleft()
        yield from futures
    finally:
        pool.shutdown(cancel_futures=True)
