"""From a support set to an encoder and a fitted head."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError, check_choice, check_fraction
from fsl_fast.classifier.embedder import Embedder
from fsl_fast.classifier.encoder_choice import DEFAULT_METHOD, DEFAULT_WITH_LAYERS, EncoderRequest, method_on
from fsl_fast.classifier.examples import Examples, ImageList, classes_of
from fsl_fast.classifier.patch_fitting import fit_patches
from fsl_fast.encoders.precision import PRECISIONS
from fsl_fast.encoders.text import DEFAULT_TEXT_ENCODER
from fsl_fast.inference.calibration import Calibration, Prior
from fsl_fast.inference.fitted import Fitted
from fsl_fast.io.class_names import spelt_like
from fsl_fast.methods import method_class, method_name
from fsl_fast.methods.models import with_backend
from fsl_fast.store.embeddings import MAX_OFFSET, Embeddings, Label
from fsl_fast.training.fine_tuning import FineTuning, tuned_encoder
from fsl_kernels import dispatch

logger = logging.getLogger(__name__)


def fit(
    embedder: Embedder,
    support: Sequence[Examples] | Path,
    *,
    names: Sequence[str],
    unknown: float | None,
    tuning: FineTuning | None,
    backend: str,
) -> Fitted:
    """A `support` that is a path is a zero-shot model's metadata."""
    request, several = embedder.request, [] if isinstance(support, Path) else support
    check_fraction("unknown", unknown)
    _check(request, several, names, tuning, backend)
    if request.method and method_class(request.method).takes_patches:
        if names or tuning or not several:
            raise InputError("Patches are matched with example photos as they are. Leave out --classes and --finetune.")
        return fit_patches(embedder, several, unknown, backend)
    if names and not (request.names_encoder or any(isinstance(some, Embeddings) for some in several)):
        embedder.request = replace(request, backbone=DEFAULT_TEXT_ENCODER)
    layers = wants_layers(request) and bool(request.method or not tuning)  # tuning trains the last layer's embedding
    several = several if tuning else embedder.from_cache(several, layers=layers)
    encoder = embedder.encoder_for(several)
    if (is_zero_shot := bool(encoder and encoder.network.zero_shot)) and several:
        raise InputError("A zeroshot run takes --metadata FILE in place of a support set.")
    if not (is_zero_shot or several or names):
        raise InputError("--metadata is for a zeroshot run. Give that as --model.")
    stored = [some for some in several if isinstance(some, Embeddings)]
    record = encoder.record if encoder else stored[0].encoder
    if encoder is None and (record or {}).get("roles", 1) > 1:
        raise InputError(
            f"{stored[0].parts[0].source} holds the embeddings of two encoders. Give their run as --model."
        )
    layers = layers and (record or {}).get("features", 1) > 1 and all(some.has_layers for some in stored)
    named = _named(embedder, names, classes_of(several), record) if names else None  # before the long work

    def fit_head() -> Fitted:
        width = encoder.width if encoder else stored[0].embedding_width
        head = head_on(embedder, width, backend, prefers_lda=layers or bool(names and wants_layers(request)))
        if isinstance(support, Path):
            return head(embedder.of_metadata(support), unknown=unknown)
        return head(embedder.embed(several, layers=layers) if several else named, unknown=unknown, names=named)

    fitted = fit_head()
    if (offset := fitted.support.offset) > MAX_OFFSET:
        warnings.warn(
            f"The embeddings share an offset of {offset:,.0f} times their spread, so all point the same way, and "
            "answers may be flat or wrong. Subtract the support set's mean from it and from the queries, or use a "
            "better trained encoder.",
            stacklevel=3,
        )
    if fitted.has_examples:
        sizes = f"{len(fitted.support):,}", f"{len(fitted.support.classes):,}", ", and their names" * bool(names)
        logger.info("Head: %s, on %s examples of %s classes%s", method_name(fitted.method), *sizes)
    if tuning and embedder.encoder:
        # The tuned encoder has seen the support set, so the scale is that from before, and nothing tells the unknown.
        before = Calibration.of(fitted.held_out, fitted.prior)
        kept = Calibration(before.scale, torch.empty(0), "prior" if before.source == "prior" else "untuned")
        embedder.encoder = tuned_encoder(
            embedder.encoder, fitted.support, tuning, seed=request.seed, backend=backend, progress=embedder.progress
        )
        fitted = replace(fit_head(), is_tuned=True, kept=kept)
    return fitted


def wants_layers(request: EncoderRequest) -> bool:
    """With no method named, a run has its own head, and options are those of `whitened`."""
    return method_class(request.method).takes_layers if request.method else not (request.options or request.model)


def head_on(embedder: Embedder, width: int, backend: str, *, prefers_lda: bool) -> "partial[Fitted]":
    """The head that was asked for, which still needs its support set."""
    request, encoder, device = embedder.request, embedder.encoder, choose_device(embedder.request.device)
    method = request.method or (DEFAULT_WITH_LAYERS if prefers_lda else None)
    chosen = method_on(encoder, width, method, request.options, request.seed).to(device)
    is_own = encoder is not None and chosen is encoder.network
    prior = Prior.of(chosen, is_trained=is_own and chosen.run_config is not None)
    record = encoder.record if encoder else {}
    return partial(Fitted, with_backend(chosen, backend), prior, record=record, device=device, seed=request.seed)


def _check(
    request: EncoderRequest, several: Sequence[Examples], names: Sequence[str], tuning: FineTuning | None, backend: str
) -> None:
    check_choice("precision", request.precision, PRECISIONS)
    dispatch.resolve(backend, choose_device(request.device))
    method_class(request.method or DEFAULT_METHOD)
    if names and (tuning or request.model):
        raise InputError("--classes needs an image-text encoder as it is. Leave out --finetune and --model.")
    if tuning and not (several and all(isinstance(some, ImageList) for some in several)):
        raise InputError("--finetune needs support images. Stored embeddings and metadata are none.")
    if any(isinstance(some, ImageList) and some.splits for some in several):
        warnings.warn("The support set has splits, and all are used. To use one, name its folder.", stacklevel=4)


def _named(
    embedder: Embedder, names: Sequence[str], labels: Sequence[Label], record: dict[str, Any] | None
) -> Embeddings:
    """The labels of the examples are names too."""
    named = embedder.of_names(sorted({*map(str, labels), *spelt_like(names, labels)}), record)
    if len(labels) == 1:
        warnings.warn("Examples count only when two classes have some, so the names alone decide.", stacklevel=4)
    return named
