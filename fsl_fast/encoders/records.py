"""What the cache remembers of an encoder, so that embeddings which are all cached can be used without loading it."""

import hashlib
import json
import re
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fsl_fast.datasets.cache import file_signature
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.encoders.precision import fastest_precision
from fsl_fast.store.embedding_cache import EmbeddingCache
from fsl_fast.store.encoder_record import EncoderRecord

DATABASE = "encoders"
PACKAGES = {"hf": "transformers", "timm": "timm", "torchvision": "torchvision"}


class CachedEncoder(NamedTuple):
    record: EncoderRecord
    cache_key: str


class CachedRecord:
    """The cache's entry for a library's encoder with these `settings`. It lapses when the weights' files change."""

    def __init__(self, backbone: str, settings: list[Any], device: torch.device) -> None:
        library, _, name = backbone.partition(":")
        files = _weight_files(library, name)
        self._signature = file_signature(files) if files else None
        self._key = None
        if files is not None:
            folder = str(Path(name).resolve()) if Path(name).exists() else None
            versions = [metadata.version(PACKAGES[library]), torch.__version__]
            described = [backbone, folder, settings, versions, device.type, fastest_precision(device)]
            self._key = hashlib.sha256(json.dumps(described).encode()).digest()

    def read(self) -> CachedEncoder | None:
        if self._key is None:
            return None
        with closing(EmbeddingCache(DATABASE)) as cache:
            stored = cache.get_bytes(self._key)
        if stored is None:
            return None
        signature, record, cache_key = json.loads(stored)
        if self._signature is not None and self._signature != signature:  # with no files, none has changed
            return None
        return CachedEncoder(EncoderRecord.from_json(record), cache_key)

    def write(self, encoder: Encoder) -> None:
        if self._key and encoder.cache_key:
            entry = json.dumps([self._signature, encoder.record.as_json(), encoder.cache_key])
            with closing(EmbeddingCache(DATABASE)) as cache:
                cache.put_bytes([(self._key, entry.encode())])


def _weight_files(library: str, name: str) -> list[Path] | None:
    """Return the files that hold an encoder's weights, or None if it is not known where they lie."""
    if library == "torchvision":  # each of its versions has one set of weights for a name
        return []
    if library == "hf" and Path(name).is_dir():
        return list(Path(name).iterdir())
    if library not in PACKAGES or Path(name).exists() or not re.fullmatch(r"[\w./-]+", name):
        return None
    from huggingface_hub import constants

    folder = f"models--timm--{name}*" if library == "timm" else f"models--{name.replace('/', '--')}"
    hub_cache = Path(constants.HF_HUB_CACHE)
    return [*hub_cache.glob(f"{folder}/refs/*"), *hub_cache.glob(f"{folder}/snapshots/*/*")]
