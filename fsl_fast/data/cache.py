"""Decoded data sets, kept on disk so that each is decoded once."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open

from fsl_fast.data.images import ImageSet
from fsl_fast.files import write_atomically
from fsl_kernels.cache import cache_dir

CACHE_VERSION = 1  # raise it whenever the same files would decode to other pixels


def cached(name: str, sources: Iterable[Path], decode: Callable[[], ImageSet]) -> ImageSet:
    """What `decode()` gives. It runs only if the copy under `name` is missing, damaged or of other `sources`."""
    path = cache_dir() / "decoded" / f"{name}-v{CACHE_VERSION}.safetensors"
    signature = _signature(sources)
    with suppress(OSError, SafetensorError, KeyError, ValueError), safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if metadata["sources"] == signature:
            return ImageSet(file.get_tensor("images"), json.loads(metadata["names"]), json.loads(metadata["counts"]))
    decoded = decode()
    metadata = {"sources": signature, "names": json.dumps(decoded.names), "counts": json.dumps(decoded.counts)}
    try:
        write_atomically(path, safetensors.torch.save({"images": decoded.images}, metadata))
    except OSError as error:
        warnings.warn(
            f"The decoded images cannot be cached ({error}). Set XDG_CACHE_HOME to a writable folder.", stacklevel=2
        )
    return decoded


def _signature(sources: Iterable[Path]) -> str:
    files = [(str(path.absolute()), (status := path.stat()).st_size, status.st_mtime_ns) for path in sources]
    return hashlib.sha256(json.dumps(sorted(files)).encode()).hexdigest()
