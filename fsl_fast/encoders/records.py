"""What the cache remembers of an encoder, so that embeddings which are all cached can be used without loading it."""

import hashlib
import json
import re
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from fsl_fast.datasets.cache import file_signature
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.encoders.precision import fastest_precision
from fsl_fast.store.embedding_cache import EmbeddingCache

DATABASE = "encoders"
PACKAGES = {"hf": "transformers", "timm": "timm", "torchvision": "torchvision"}


class CachedRecord:
    """For a library's encoder, by its name and its `settings`. It lapses when the files of the weights change."""

    def __init__(self, backbone: str, settings: list[Any], device: torch.device) -> None:
        library, _, name = backbone.partition(":")
        files = _weight_files(library, name)
        self._key, self._signature = None, file_signature(files) if files else None
        if files is not None:
            place = str(Path(name).resolve()) if Path(name).exists() else None
            versions = [metadata.version(PACKAGES[library]), torch.__version__]
            described = [backbone, place, settings, versions, device.type, fastest_precision(device)]
            self._key = hashlib.sha256(json.dumps(described).encode()).digest()

    def read(self) -> tuple[dict[str, Any], str] | None:
        """The encoder's `record` and its `cache_key`."""
        if self._key is None:
            return None
        with closing(EmbeddingCache(DATABASE)) as cache:
            signature, record, cache_key = json.loads(cache.get_bytes(self._key) or "[0, null, null]")
        return (record, cache_key) if record and self._signature in (signature, None) else None

    def write(self, encoder: Encoder) -> None:
        if self._key and encoder.cache_key:
            with closing(EmbeddingCache(DATABASE)) as cache:
                cache.put_bytes(
                    [(self._key, json.dumps([self._signature, encoder.record, encoder.cache_key]).encode())]
                )


def _weight_files(library: str, name: str) -> list[Path] | None:
    """None if it is not known where they lie. A version of torchvision has one set of weights for a name."""
    if library == "torchvision":
        return []
    if library == "hf" and Path(name).is_dir():
        return list(Path(name).iterdir())
    if library not in PACKAGES or not re.fullmatch(r"[\w./-]+", name):
        return None
    from huggingface_hub import constants

    folder = f"models--timm--{name}*" if library == "timm" else f"models--{name.replace('/', '--')}"
    return [
        path for part in ("refs/*", "snapshots/*/*") for path in Path(constants.HF_HUB_CACHE).glob(f"{folder}/{part}")
    ]
