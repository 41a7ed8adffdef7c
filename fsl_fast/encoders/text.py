"""Class names in the space of an image-text encoder's embeddings."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast.io.class_names import as_words
from fsl_fast.store.embedding_cache import EmbeddingCache

DEFAULT_TEXT_ENCODER = "hf:google/siglip-base-patch16-224"
PROMPTS = ("{}", "a photo of {}.", "a photo of a {}.", "this is a photo of {}.", "an image of {}.")


def embed_names(record: dict[str, Any] | None, names: Sequence[object]) -> Tensor:
    """`[names, D]`, for the encoder of that `record`. A row times an image's embedding at unit length is a logit."""
    library, _, repository = str((record or {}).get("backbone")).partition(":")
    if record is None or library != "hf" or record["name"].endswith("fine-tuned"):
        raise no_text_error(record["name"] if record else "that of these embeddings")
    prompts = [[prompt.format(as_words(name)) for prompt in PROMPTS] for name in names]
    keys = [hashlib.sha256(ascii(own).encode()).digest() for own in prompts]
    with closing(EmbeddingCache(f"names {repository} {record['identity']}")) as cache:
        rows = {key: row for key in keys if (row := cache.get(key)) is not None}
        if missing := {key: own for key, own in zip(keys, prompts, strict=True) if key not in rows}:
            from fsl_fast.encoders.backbones.from_hf import embed_texts

            if (fresh := embed_texts(repository, list(missing.values()))) is None:
                raise no_text_error(record["name"])
            cache.put(missing, fresh)
            rows |= dict(zip(missing, fresh, strict=True))
    return torch.stack([rows[key] for key in keys])


def no_text_error(encoder: str) -> InputError:
    return InputError(
        f"Class names need an image-text encoder, and {encoder} is none. Use --backbone {DEFAULT_TEXT_ENCODER}."
    )
