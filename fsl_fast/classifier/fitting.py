"""From a support set to an encoder and a fitted head."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError, check_fraction
from fsl_fast.classifier.embedder import Embedder
from fsl_fast.classifier.examples import Examples, ImageList
from fsl_fast.inference.calibration import Calibration, Prior
from fsl_fast.inference.fitted import Fitted
from fsl_fast.methods import method_class, method_name
from fsl_fast.models.choosing import with_backend
from fsl_fast.models.encoders import DEFAULT_METHOD, method_on
from fsl_fast.store.embeddings import Embeddings
from fsl_fast.training.fine_tuning import FineTuning, tuned_encoder
from fsl_kernels import dispatch

logger = logging.getLogger(__name__)


def fit(
    embedder: Embedder,
    support: Sequence[Examples] | Path,
    *,
    unknown: float | None,
    tuning: FineTuning | None,
    backend: str,
) -> Fitted:
    """A `support` that is a path is a zero-shot model's metadata."""
    request = embedder.request
    method, options, seed, device = request.method, request.options, request.seed, choose_device(request.device)
    check_fraction("unknown", unknown)
    dispatch.resolve(backend, device)
    method_class(method or DEFAULT_METHOD)
    several = [] if isinstance(support, Path) else support
    if tuning and not (several and all(isinstance(some, ImageList) for some in several)):
        raise InputError("--finetune needs support images. Stored embeddings and metadata are none.")
    if any(isinstance(some, ImageList) and some.splits for some in several):
        warnings.warn("The support set has splits, and all are used. To use one, name its folder.", stacklevel=3)
    encoder = embedder.encoder_for(several)
    if (is_zero_shot := bool(encoder and encoder.network.zero_shot)) and several:
        raise InputError("A zeroshot run takes --metadata FILE in place of a support set.")
    if not (is_zero_shot or several):
        raise InputError("--metadata is for a zeroshot run. Give that as --model.")
    stored = next((some for some in several if isinstance(some, Embeddings)), None)
    if encoder is None and stored and (stored.encoder or {}).get("roles", 1) > 1:
        raise InputError(f"{stored.parts[0].source} holds the embeddings of two encoders. Give their run as --model.")

    def fit_head() -> Fitted:
        width = embedder.encoder.width if embedder.encoder else stored.width if stored else 0
        chosen = method_on(embedder.encoder, width, method, options, seed).to(device)
        is_own = embedder.encoder is not None and chosen is embedder.encoder.network
        prior = Prior.of(chosen, is_trained=is_own and chosen.run_config is not None)
        rows = embedder.of_metadata(support) if isinstance(support, Path) else embedder.embed(support)
        record = embedder.encoder.record if embedder.encoder else {}
        return Fitted(with_backend(chosen, backend), prior, rows, record, device, seed, unknown)

    fitted = fit_head()
    sizes = f"{len(fitted.support):,}", f"{len(fitted.support.classes):,}"
    logger.info("Head: %s, on %s examples of %s classes", method_name(fitted.method), *sizes)
    if tuning and embedder.encoder:
        # The tuned encoder has seen the support set, so the scale is that from before, and nothing tells the unknown.
        before = Calibration.of(fitted.held_out, fitted.prior)
        kept = Calibration(before.scale, torch.empty(0), "prior" if before.source == "prior" else "untuned")
        embedder.encoder = tuned_encoder(
            embedder.encoder, fitted.support, tuning, seed=seed, backend=backend, progress=embedder.progress
        )
        fitted = replace(fit_head(), is_tuned=True, kept=kept)
    return fitted
