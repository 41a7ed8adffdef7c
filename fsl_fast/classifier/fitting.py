"""From a support set to an encoder and a fitted head."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError, check_choice, check_fraction
from fsl_fast.classifier.encoder_choice import DEFAULT_METHOD, DEFAULT_WITH_LAYERS
from fsl_fast.classifier.examples import Examples
from fsl_fast.classifier.extractor import FeatureExtractor
from fsl_fast.classifier.fitted import Fitted, Precomputed
from fsl_fast.classifier.inspector import Inspection
from fsl_fast.classifier.tasks.bad_photos import check_ignored
from fsl_fast.classifier.tasks.base import Task, Use
from fsl_fast.classifier.turned_copies import with_turned_copies
from fsl_fast.classifier.updating import screened
from fsl_fast.encoders.precision import PRECISIONS
from fsl_fast.encoders.text import DEFAULT_TEXT_ENCODER
from fsl_fast.inference.calibration import Calibration, Prior
from fsl_fast.io.class_names import spelt_like
from fsl_fast.io.inventory import check_skipping_keeps_classes
from fsl_fast.methods import METHODS, MethodSource, method_class, method_name
from fsl_fast.methods.base import Method
from fsl_fast.methods.models import with_backend
from fsl_fast.store.encoder_record import EncoderRecord
from fsl_fast.store.feature_set import MAX_OFFSET, FeatureSet
from fsl_fast.training.fine_tuning import FineTuning, tuned_encoder
from fsl_fast.training.runs import is_of_method
from fsl_kernels import dispatch

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FitRequest:
    """What a classifier is to be fitted on. The encoder and the method are in the extractor's own request."""

    task: Task
    examples: Examples
    backend: str
    unknown: float | None = None
    names: Sequence[str] = ()
    metadata: Path | None = None  # a zero-shot model's vectors, in place of examples
    tuning: FineTuning | None = None
    trust_good: bool = False
    inspection: Inspection = field(default_factory=Inspection)


def default_method(task: Task, model: str | Path | Method | None, examples: Examples) -> MethodSource | None:
    """Return the task's method, or a run's own if that suits the task. None leaves the choice to the encoder."""
    if task.takes_embeddings and any(not features.has_patches for features in examples.stored):
        return None
    if task.default_method is None or model is None:
        return task.default_method
    of_run: MethodSource = type(model) if isinstance(model, Method) else task.default_method
    if isinstance(model, str | Path):
        of_run = next((name for name in METHODS if is_of_method(Path(model), name)), of_run)
    try:
        task.check_method(method_class(of_run))
    except InputError:
        return task.default_method
    return of_run


def fit(extractor: FeatureExtractor, request: FitRequest) -> Fitted:
    """Load the encoder, encode the examples, fine-tune if that was asked for, and say what has been fitted."""
    _check(extractor, request)
    if request.names and not (extractor.request.names_encoder or request.examples.stored):
        extractor.request = replace(extractor.request, backbone=DEFAULT_TEXT_ENCODER)
    fitted = fit_head(extractor, request)
    if request.inspection.ignored is not None:
        check_ignored(request.inspection.ignored, fitted.support.patches)
    fitted = with_turned_copies(screened(fitted), extractor)

    offset = fitted.support.offset
    if offset > MAX_OFFSET and not fitted.method.validates_itself:  # such a head centres its features itself
        warnings.warn(
            f"The embeddings share an offset of {offset:,.0f} times their spread, so all point the same way, and "
            "answers may be flat or wrong. Subtract the support set's mean from it and from the queries, or use a "
            "better trained encoder.",
            stacklevel=3,
        )
    if fitted.has_examples:
        and_names = ", and their names" if request.names else ""
        support = request.task.describe_support(fitted.support)
        logger.info("Method: %s, on %s%s", method_name(fitted.method), support, and_names)
    if request.tuning:
        return _fine_tuned(extractor, request, fitted)
    return fitted


def fit_head(extractor: FeatureExtractor, request: FitRequest) -> Fitted:
    """Encode the examples, and put the method on them. Nothing is computed from their features yet."""
    examples, choice = request.examples, extractor.request
    # Fine-tuning trains the last layer's embedding, so the default method then takes no other.
    wants_layers = choice.wants_layers and bool(choice.method or not request.tuning)
    if not request.tuning:
        examples = extractor.from_cache(examples, layers=wants_layers)
    encoder = extractor.encoder_for(examples)
    record = _checked_record(extractor, examples, request)
    has_layers = record is not None and record.layout.layers > 1 and all(each.has_layers for each in examples.stored)
    names = _encoded_names(extractor, request, record) if request.names else None

    # The method comes before the long work, so that a wrong option is refused at once.
    takes_lda = (wants_layers and has_layers) or (bool(request.names) and choice.wants_layers)
    width = encoder.width if encoder else examples.stored[0].width
    device = choose_device(choice.device)
    asked = choice.method or (DEFAULT_WITH_LAYERS if takes_lda else None)
    method = extractor.method(asked, width)
    is_trained = encoder is not None and method is encoder.network and method.run_config is not None

    if request.metadata:
        support = extractor.of_metadata(request.metadata)
    elif examples:
        support = extractor.extract(examples, layers=has_layers and method.takes_layers)
        if extractor.skip_broken and examples.files:
            check_skipping_keeps_classes(examples.classes, support.classes)
    else:
        assert names is not None
        support = names
    return Fitted(
        request.task,
        with_backend(method, request.backend),
        Prior.of(method, is_trained=is_trained),
        support,
        device,
        choice.seed,
        request.unknown,
        names=names,
        is_tuned=encoder is not None and encoder.is_tuned,
        progress=extractor.progress,
        trust_good=request.trust_good,
        inspection=request.inspection,
    )


def _check(extractor: FeatureExtractor, request: FitRequest) -> None:
    """Refuse what cannot work, before anything is loaded."""
    choice = extractor.request
    check_fraction("unknown", request.unknown)
    check_choice("precision", choice.precision, PRECISIONS)
    dispatch.resolve(request.backend, choose_device(choice.device))
    method_type = method_class(choice.method or DEFAULT_METHOD)
    uses: dict[Use, bool] = {
        "names": bool(request.names),
        "fine-tuning": bool(request.tuning),
        "unknown": request.unknown is not None,
        "inspection": request.inspection.has_settings,
    }
    for use, is_asked in uses.items():
        if is_asked:
            request.task.check_use(use)
    method_type.check_use(with_names=bool(request.names), with_fine_tuning=bool(request.tuning))
    request.task.check_method(method_type)
    if request.inspection.ignored is not None and not method_type.validates_itself:
        raise InputError("Only the patches method can ignore a part of the picture. Leave out --method.")
    if request.names and (request.tuning or choice.model):
        raise InputError("--classes needs an image-text encoder as it is. Leave out --finetune and --model.")
    if request.tuning and (request.examples.stored or not request.examples):
        raise InputError("--finetune needs support images. Stored embeddings and metadata are none.")


def _checked_record(extractor: FeatureExtractor, examples: Examples, request: FitRequest) -> EncoderRecord | None:
    """Return the record of the features' encoder, and refuse a support set that it cannot take."""
    encoder = extractor.encoder
    is_zero_shot = encoder is not None and encoder.network.zero_shot
    if is_zero_shot and examples:
        raise InputError("A zeroshot run takes --metadata FILE in place of a support set.")
    if request.metadata and not is_zero_shot:
        raise InputError("--metadata is for a zeroshot run. Give that as --model.")
    if encoder:
        return encoder.record
    first = examples.stored[0]
    if first.layout.roles > 1:
        raise InputError(f"{first.source} holds the embeddings of two encoders. Give their run as --model.")
    return first.encoder


def _encoded_names(extractor: FeatureExtractor, request: FitRequest, record: EncoderRecord | None) -> FeatureSet:
    """Return the class names as features. The labels of the examples are names too."""
    labels = request.examples.classes
    names = extractor.of_names(sorted({*map(str, labels), *spelt_like(request.names, labels)}), record)
    if len(labels) == 1:
        warnings.warn("Examples count only when two classes have some, so the names alone decide.", stacklevel=4)
    return names


def _fine_tuned(extractor: FeatureExtractor, request: FitRequest, untuned: Fitted) -> Fitted:
    """Fine-tune the encoder on the support set, and fit the head again."""
    assert extractor.encoder is not None and request.tuning is not None
    untuned.method.check_use(with_fine_tuning=True)
    # The tuned encoder will have seen the support set, so the scale is that from before, and nothing tells the unknown.
    before = Calibration.of(untuned.held_out, untuned.prior)
    calibration = Calibration(before.scale, torch.empty(0), "prior" if before.source == "prior" else "untuned")
    extractor.encoder = tuned_encoder(
        extractor.encoder,
        untuned.support,
        request.tuning,
        seed=extractor.request.seed,
        backend=request.backend,
        progress=extractor.progress,
    )
    return replace(fit_head(extractor, request), precomputed=Precomputed(calibration))
