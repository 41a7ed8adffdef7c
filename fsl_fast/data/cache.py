"""Decoded data sets, kept on disk so that each is decoded once."""

import hashlib
import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fsl_fast.data.images import ImageSet
from fsl_fast.data.mapped import MappedImages
from fsl_fast.errors import InputError
from fsl_fast.files import write_atomically, writing_atomically
from fsl_kernels.cache import cache_dir

CACHE_VERSION = 1  # raise it whenever the same files would decode to other pixels
MOST_IN_MEMORY = 1 << 31  # bytes; miniImageNet has 1.3 GB


def cached(name: str, sources: Iterable[Path], decode: Callable[[], ImageSet]) -> ImageSet:
    """What `decode()` gives. It runs only if the copy under `name` is missing, damaged or of other `sources`."""
    path = cache_dir() / "decoded" / f"{name}-v{CACHE_VERSION}.safetensors"
    signature = file_signature(sources)
    with suppress(OSError, SafetensorError, KeyError, ValueError), safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if metadata["sources"] == signature:
            return ImageSet(file.get_tensor("images"), json.loads(metadata["names"]), json.loads(metadata["counts"]))
    decoded = decode()
    assert isinstance(decoded.images, Tensor)
    metadata = {"sources": signature, "names": json.dumps(decoded.names), "counts": json.dumps(decoded.counts)}
    try:
        write_atomically(path, safetensors.torch.save({"images": decoded.images}, metadata))
    except OSError as error:
        warnings.warn(_cannot_cache(error), stacklevel=2)
    return decoded


def cached_images(
    key: str, signature: str, shape: tuple[int, ...], batches: Iterator[np.ndarray]
) -> Tensor | MappedImages:
    """As `cached`, for any size: uint8 `batches` go straight to disk, and are read back whole only if they are few."""
    stem = hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()[:16]
    path = cache_dir() / "decoded" / f"{stem}-{signature[:16]}-v{CACHE_VERSION}.npy"
    fits = math.prod(shape) <= MOST_IN_MEMORY
    stored = _mapped(path, shape)
    if stored is None:
        in_memory = np.concatenate(list(batches)) if fits else None
        try:
            with writing_atomically(path) as file:
                np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
                for batch in batches if in_memory is None else [in_memory]:
                    file.write(batch.tobytes())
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
    try:
        array = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return None
    # A writable mapping, even a private one, may be refused if it is larger than memory. Nothing writes to this one.
    with warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array) if array.shape == shape and array.dtype == np.uint8 else None


def _cannot_cache(error: OSError) -> str:
    return f"The decoded images cannot be cached ({error}). Set XDG_CACHE_HOME to a writable folder with room."


def file_signature(sources: Iterable[Path]) -> str:
    files = [(str(path.absolute()), (status := path.stat()).st_size, status.st_mtime_ns) for path in sources]
    return hashlib.sha256(json.dumps(sorted(files)).encode()).hexdigest()
