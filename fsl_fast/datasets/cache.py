"""Decoded data sets, kept on disk so that each is decoded once.

A file holds a line of JSON with the shape and any metadata, then the uint8 values, then a CRC-32 of both.
"""

import hashlib
import json
import logging
import math
import warnings
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import writing_atomically
from fsl_fast.datasets.mapped import MappedImages
from fsl_fast.io.tensor_files import read_only
from fsl_fast.store.caches import CACHE_VERSION, cache_limit, enforce_limit, hold, record_use, remove_unless_held
from fsl_kernels.cache import cache_dir

MAX_IN_MEMORY = 1 << 31  # bytes; miniImageNet has 1.3 GB
CANNOT_CACHE = "The decoded images cannot be cached ({}). Set XDG_CACHE_HOME to a writable folder with room."

logger = logging.getLogger(__name__)


def cached(key: str, signature: str, compute: Callable[[], tuple[np.ndarray, Any]]) -> tuple[np.ndarray, Any]:
    """Return the uint8 array and the metadata that `compute()` gives. It runs only if the cache has no whole copy.

    `key` says what is computed, and `signature` from which version of the files.
    """
    path = _path(key, signature)
    limit = cache_limit()
    with suppress(OSError, ValueError):
        if path.stat().st_size < limit:
            array, metadata = _read(path)
            return np.array(array), metadata  # a copy, so that the file need not stay mapped
    array, metadata = compute()
    size = array.size + len(json.dumps(metadata))
    if size < limit:
        try:
            _write(path, array.shape, [array], metadata)
        except OSError as error:
            warnings.warn(CANNOT_CACHE.format(error), stacklevel=2)
    elif limit:  # it would push out everything else, and then itself
        logger.info("Not cached: %s is more than FSLFAST_CACHE_LIMIT allows", decimal(size))
        enforce_limit(limit)  # which may just have been lowered
    return array, metadata


def cached_images(
    key: str, signature: str, shape: tuple[int, ...], batches: Iterable[np.ndarray]
) -> Tensor | MappedImages:
    """Return the images of `batches`, which are read only if the cache has no whole copy.

    If they are too many for memory, they go straight to disk and stay there.
    """
    path = _path(key, signature)
    size = math.prod(shape)
    if size <= MAX_IN_MEMORY:
        pixels, _ = cached(key, signature, lambda: (np.ascontiguousarray(np.concatenate(list(batches))), None))
        return torch.from_numpy(pixels)
    if size >= cache_limit():
        raise InputError(
            f"The decoded images take {decimal(size)}, so they must stream from the cache, whose limit is "
            f"{decimal(cache_limit())}. Set FSLFAST_CACHE_LIMIT to more than that size, or lower --image-size."
        )
    with suppress(OSError, ValueError):
        return _mapped(path)
    try:
        _write(path, shape, batches)
    except OSError as error:
        raise InputError(CANNOT_CACHE.format(error)) from error
    with suppress(OSError, ValueError):
        return _mapped(path)
    raise InputError(f"{path} was deleted or damaged as soon as it was written. Try again.")


def file_signature(sources: Iterable[Path]) -> str:
    """Return a digest of the files' paths, sizes and times, which changes when they do."""
    files = []
    for path in sources:
        with suppress(OSError):  # a broken link, which is named if it is read
            status = path.stat()
            files.append((str(path.absolute()), status.st_size, status.st_mtime_ns))
    return hashlib.sha256(json.dumps(sorted(files)).encode()).hexdigest()


def _path(key: str, signature: str) -> Path:
    digest = hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()
    return cache_dir() / "decoded" / f"{digest[:16]}-{signature[:16]}-v{CACHE_VERSION}.bin"


def _mapped(path: Path) -> MappedImages:
    pixels, _ = _read(path)
    return MappedImages.of(read_only(pixels))


def _read(path: Path) -> tuple[np.ndarray, Any]:
    """Return a file's array and metadata. The array is a map, which keeps the file in the cache while it lives."""
    with path.open("rb") as file:
        hold(file)
        content = np.memmap(file, mode="r")
        if zlib.crc32(content[:-4].data).to_bytes(4) != content[-4:].tobytes():
            raise ValueError(f"{path} is damaged")
        file.seek(0)
        header = file.readline()
        shape, metadata = json.loads(header)
    record_use(path, cache_limit())
    return content[len(header) : -4].reshape(shape), metadata


def _write(path: Path, shape: tuple[int, ...], batches: Iterable[np.ndarray], metadata: Any = None) -> None:
    """Write a file, in place of those for other versions of the same data."""
    header = f"{json.dumps([shape, metadata])}\n".encode()
    key_digest = path.name.partition("-")[0]
    for stale in path.parent.glob(f"{key_digest}-*"):
        if stale != path:
            remove_unless_held(stale)
    enforce_limit(cache_limit() - math.prod(shape))  # first, so that the disk need not hold both
    with writing_atomically(path) as file:
        file.write(header)
        checksum = zlib.crc32(header)
        for batch in batches:
            content = batch.ravel().data
            file.write(content)
            checksum = zlib.crc32(content, checksum)
        file.write(checksum.to_bytes(4))
    record_use(path, cache_limit())
