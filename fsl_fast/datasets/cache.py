"""Decoded data sets, kept on disk so that each is decoded once."""

import hashlib
import json
import logging
import math
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import writing_atomically
from fsl_fast.datasets.images import ImageSet
from fsl_fast.datasets.mapped import MappedImages
from fsl_fast.io.tensor_files import checksum, npy_view, read_only, read_tensors, write_tensors
from fsl_fast.store.caches import CACHE_VERSION, cache_limit, enforce_limit, hold, mark_used, remove_unless_held
from fsl_kernels.cache import cache_dir

MAX_IN_MEMORY = 1 << 31  # bytes; miniImageNet has 1.3 GB

logger = logging.getLogger(__name__)


def cached(name: str, sources: Iterable[Path], decode: Callable[[], ImageSet]) -> ImageSet:
    """What `decode()` gives. It runs only if the copy under `name` is missing, damaged or of other `sources`.

    `name` is like `omniglot-28px`, by which the size limit knows the file.
    """
    path = cache_dir() / "decoded" / f"{name}-v{CACHE_VERSION}.safetensors"
    signature = file_signature(sources)
    if stored := _stored(path, signature):
        return ImageSet(stored[0]["images"].clone(), stored[1]["names"], stored[1]["counts"])  # off the file's map
    decoded = decode()
    assert isinstance(decoded.images, Tensor)
    _store(path, {"images": decoded.images}, {"sources": signature, "names": decoded.names, "counts": decoded.counts})
    return decoded


def cached_json(key: str, signature: str, compute: Callable[[], Any]) -> Any:
    path = cache_dir() / "decoded" / f"{_digest(key)}-v{CACHE_VERSION}.safetensors"
    if stored := _stored(path, signature):
        return json.loads(stored[0]["text"].numpy().tobytes())
    value = compute()
    text = torch.frombuffer(bytearray(json.dumps(value), "ascii"), dtype=torch.uint8)
    _store(path, {"text": text}, {"sources": signature})
    return value


def _stored(path: Path, signature: str) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    if cache_limit():
        with suppress(OSError, InputError):
            tensors, header = read_tensors(path)
            if "crc32" in header and header.get("sources") == signature:
                _record_use(path)
                return tensors, header
    return None


def _store(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    if _is_within_limit(sum(tensor.nbytes for tensor in tensors.values())):
        try:
            write_tensors(path, tensors, header)
        except OSError as error:
            warnings.warn(_cannot_cache(error), stacklevel=3)
        _record_use(path)


def _is_within_limit(size: int) -> bool:
    """One that is not would push out everything else, and then itself."""
    if 0 < (limit := cache_limit()) <= size:
        logger.info("Not cached: %s is more than FSLFAST_CACHE_LIMIT allows", decimal(size))
        enforce_limit(limit)  # which may just have been lowered
    return size < limit


def _record_use(path: Path) -> None:
    mark_used(path)
    enforce_limit(cache_limit())


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()[:16]


def cached_images(
    key: str, signature: str, shape: tuple[int, ...], batches: Iterator[np.ndarray]
) -> Tensor | MappedImages:
    """As `cached`, for any size: uint8 `batches` go straight to disk, and are read back whole only if they are few."""
    stem = _digest(key)
    path = cache_dir() / "decoded" / f"{stem}-{signature[:16]}-v{CACHE_VERSION}.npy"
    size = math.prod(shape)
    fits = size <= MAX_IN_MEMORY
    if not fits and size >= cache_limit():
        raise InputError(
            f"The decoded images take {decimal(size)}, so they must stream from the cache, whose limit is "
            f"{decimal(cache_limit())}. Set FSLFAST_CACHE_LIMIT to more than that size, or lower --image-size."
        )
    if not _is_within_limit(size):
        return _joined(batches)
    if (stored := _mapped(path, shape)) is None:
        in_memory = _joined(batches) if fits else None
        for stale in path.parent.glob(f"{stem}-*.npy"):
            if stale != path:
                remove_unless_held(stale)
        enforce_limit(cache_limit() - size)  # first, so that the disk need not hold both
        try:
            _write_images(path, shape, batches if in_memory is None else [in_memory.numpy()])
        except OSError as error:
            if in_memory is None:
                raise InputError(_cannot_cache(error)) from error
            warnings.warn(_cannot_cache(error), stacklevel=2)
        if in_memory is not None:
            _record_use(path)
            return in_memory
        if (stored := _mapped(path, shape)) is None:
            raise InputError(f"{path} was deleted or damaged as soon as it was written. Try again.")
    _record_use(path)
    return stored.clone() if fits else MappedImages.of(stored)


def _joined(batches: Iterator[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(list(batches))).contiguous()


def _write_images(path: Path, shape: tuple[int, ...], batches: Iterable[np.ndarray]) -> None:
    with writing_atomically(path) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
        total = 0
        for batch in batches:
            content = np.ascontiguousarray(batch).data
            file.write(content)
            total = zlib.crc32(content, total)
        file.write(total.to_bytes(4))


def _mapped(path: Path, shape: tuple[int, ...]) -> Tensor | None:
    """None unless the file is whole. Its last four bytes are the pixels' checksum."""
    try:
        with path.open("rb") as file:
            hold(file)
            content = np.memmap(file, mode="r")
            array, expected = npy_view(file, content), int.from_bytes(content[-4:].tobytes())
    except (OSError, ValueError, EOFError, TokenError):
        return None
    if array.shape != shape or array.dtype != np.uint8 or checksum(read_only(array)) != expected:
        return None
    return read_only(array)


def _cannot_cache(error: OSError) -> str:
    return f"The decoded images cannot be cached ({error}). Set XDG_CACHE_HOME to a writable folder with room."


def file_signature(sources: Iterable[Path]) -> str:
    files = [(str(path.absolute()), (status := path.stat()).st_size, status.st_mtime_ns) for path in sources]
    return hashlib.sha256(json.dumps(sorted(files)).encode()).hexdigest()
