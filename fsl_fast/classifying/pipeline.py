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

from fsl_fast.classifying.encoder import Encoder
from fsl_fast.classifying.row_cache import RowCache
from fsl_fast.data.decoding import open_image
from fsl_fast.data.embeddings import room_for
from fsl_fast.data.pictures import Picture
from fsl_fast.errors import InputError, UnreadableImageError
from fsl_fast.scoring import batch_size

MOST_THREADS = 16


class Loaded(NamedTuple):
    key: bytes
    row: Tensor | None  # from the cache
    pixels: np.ndarray | None


def embed_pictures(
    encoder: Encoder,
    pictures: Sequence[Picture],
    *,
    skip_broken: bool,
    progress: Callable[[str, int, int], None] | None,
) -> tuple[Tensor, dict[int, str]]:
    """The rows of the images that can be read, and by its place what is wrong with each of the others."""
    if (decoding := encoder.decoding) is None:
        raise InputError(f"{encoder.name} was trained on stored embeddings, and takes no images.")
    # The identity would not notice a change in the user's own code.
    is_cached = not encoder.has_own_code and any(True for _ in encoder.model.backbone.parameters())
    rows, size = room_for(len(pictures), encoder.width), batch_size(decoding.shape, encoder.device)
    faults: dict[int, str] = {}
    waiting: dict[int, Loaded] = {}

    def load(picture: Picture) -> Loaded:
        content = picture.content()
        row = cache.get(key := hashlib.sha256(content).digest())
        return Loaded(key, row, decoding.pixels(open_image(content, picture.path)) if row is None else None)

    cache = RowCache(encoder.record["identity"] if is_cached else None)
    with closing(cache), closing(_ahead(load, pictures, 2 * size)) as loading:
        for place, future in enumerate(loading):
            try:
                loaded = future.result()
                if loaded.row is None:
                    waiting[place - len(faults)] = loaded
                else:
                    rows[place - len(faults)] = loaded.row
            except UnreadableImageError as error:
                if not skip_broken:
                    raise UnreadableImageError(f"{error} --skip-broken goes on without it.") from error
                faults[place] = str(error)
            if waiting and (len(waiting) == size or place == len(pictures) - 1):
                fresh = encoder.embed(torch.from_numpy(np.stack([x.pixels for x in waiting.values()])))  # type: ignore[misc]
                rows[list(waiting)] = fresh
                cache.put((x.key for x in waiting.values()), fresh)
                waiting.clear()
            if progress:
                progress("Embedding", place + 1 - len(waiting), len(pictures))
    return rows[: len(pictures) - len(faults)], faults


def _ahead(
    load: Callable[[Picture], Loaded], pictures: Sequence[Picture], lead: int
) -> Generator[Future[Loaded], None, None]:
    pool, futures = ThreadPoolExecutor(min(torch.get_num_threads(), MOST_THREADS)), deque[Future[Loaded]]()
    try:
        for picture in pictures:
            futures.append(pool.submit(load, picture))
            if len(futures) > lead:
                yield futures.popleft()
        yield from futures
    finally:
        pool.shutdown(cancel_futures=True)
