"""Class names in the space of an image-text encoder's embeddings."""

import hashlib
from collections.abc import Sequence
from contextlib import closing

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast.io.class_names import as_words
from fsl_fast.store.embedding_cache import EmbeddingCache
from fsl_fast.store.encoder_record import EncoderRecord

DEFAULT_TEXT_ENCODER = "hf:google/siglip-base-patch16-224"
TEXT_VERSION = 2  # in the cache's key; it rises when the same prompts come to give other rows
PROMPTS = ("{}", "a photo of {}.", "a photo of a {}.", "this is a photo of {}.", "an image of {}.")


def embed_names(record: EncoderRecord | None, names: Sequence[object]) -> Tensor:
    """Return `[names, D]` for the encoder of that record. A row times an image's unit embedding is a logit."""
    if record is None:
        raise _no_text_error("that of these embeddings")
    library, _, repository = str(record.backbone).partition(":")
    if library != "hf" or record.name.endswith("fine-tuned"):
        raise _no_text_error(record.name)
    prompts = [[prompt.format(as_words(name)) for prompt in PROMPTS] for name in names]
    keys = [hashlib.sha256(ascii(of_name).encode()).digest() for of_name in prompts]
    with closing(EmbeddingCache(f"names {TEXT_VERSION} {repository} {record.identity}")) as cache:
        looked_up = {key: cache.get(key) for key in keys}
        rows = {key: row for key, row in looked_up.items() if row is not None}
        missing = {key: of_name for key, of_name in zip(keys, prompts, strict=True) if key not in rows}
        if missing:
            from fsl_fast.encoders.backbones.from_hf import embed_texts

            fresh = embed_texts(repository, list(missing.values()))
            if fresh is None:
                raise _no_text_error(record.name)
            cache.put(missing, fresh)
            rows |= dict(zip(missing, fresh, strict=True))
    return torch.stack([rows[key] for key in keys])


def _no_text_error(encoder: str) -> InputError:
    return InputError(
        f"Class names need an image-text encoder, and {encoder} is none. Use --backbone {DEFAULT_TEXT_ENCODER}."
    )
