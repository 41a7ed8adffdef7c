"""Decoded data sets, kept on disk so that each is decoded once."""

import hashlib
import json
import math
import os
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import writing_atomically
from fsl_fast.datasets.images import ImageSet
from fsl_fast.datasets.mapped import MappedImages
from fsl_fast.io.decoding import CACHE_VERSION
from fsl_fast.io.tensor_files import checksum, read_only, read_tensors, write_tensors
from fsl_kernels.cache import cache_dir

MAX_IN_MEMORY = 1 << 31  # bytes; miniImageNet has 1.3 GB


def cached(name: str, sources: Iterable[Path], decode: Callable[[], ImageSet]) -> ImageSet:
    """What `decode()` gives. It runs only if the copy under `name` is missing, damaged or of other `sources`."""
    path = cache_dir() / "decoded" / f"{name}-v{CACHE_VERSION}.safetensors"
    signature = file_signature(sources)
    if stored := _stored(path, signature):
        return ImageSet(stored[0]["images"], stored[1]["names"], stored[1]["counts"])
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
    with suppress(OSError, InputError):
        tensors, header = read_tensors(path)
        if "crc32" in header and header.get("sources") == signature:
            return tensors, header
    return None


def _store(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    try:
        write_tensors(path, tensors, header)
    except OSError as error:
        warnings.warn(_cannot_cache(error), stacklevel=3)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()[:16]


def cached_images(
    key: str, signature: str, shape: tuple[int, ...], batches: Iterator[np.ndarray]
) -> Tensor | MappedImages:
    """As `cached`, for any size: uint8 `batches` go straight to disk, and are read back whole only if they are few."""
    stem = _digest(key)
    path = cache_dir() / "decoded" / f"{stem}-{signature[:16]}-v{CACHE_VERSION}.npy"
    fits = math.prod(shape) <= MAX_IN_MEMORY
    stored = _mapped(path, shape)
    if stored is None:
        in_memory = np.concatenate(list(batches)) if fits else None
        try:
            with writing_atomically(path) as file:
                np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
                total = 0
                for batch in batches if in_memory is None else [in_memory]:
                    content = np.ascontiguousarray(batch).data
                    file.write(content)
                    total = zlib.crc32(content, total)
                file.write(total.to_bytes(4))
            for stale in set(path.parent.glob(f"{stem}-*.npy")) - {path}:
                stale.unlink(missing_ok=True)
        except OSError as error:
            if in_memory is None:
                raise InputError(_cannot_cache(error)) from error
            warnings.warn(_cannot_cache(error), stacklevel=2)
        if in_memory is not None:
            return torch.from_numpy(in_memory).contiguous()
        stored = _mapped(path, shape)
        assert stored is not None
    return stored.clone() if fits else MappedImages.of(stored)


def _mapped(path: Path, shape: tuple[int, ...]) -> Tensor | None:
    """None unless the file is whole. Its last four bytes are the pixels' checksum."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
        with path.open("rb") as file:
            file.seek(-4, os.SEEK_END)
            expected = int.from_bytes(file.read())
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
