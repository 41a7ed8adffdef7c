"""What `predict`, `fit` and `eval --test` share: from their flags to a classifier."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsl_cli.options import Classes, EncoderRuntime, ModelOptions

if TYPE_CHECKING:
    from fsl_fast.classifier.base import BaseFewShotClassifier


def obtain_classifier(
    support: list[Path] | None,
    classes: Classes,
    model_options: ModelOptions,
    runtime: EncoderRuntime,
    progress: Callable[..., None],
) -> "BaseFewShotClassifier":
    from fsl_fast._utils.errors import InputError
    from fsl_fast.classifier.base import BaseFewShotClassifier
    from fsl_fast.io.load_options import KEYWORDS
    from fsl_fast.methods import METHODS, method_name

    if classes.good and (support or classes.classes is not None or classes.metadata):
        raise InputError("--good takes the place of a support set. With examples of defects too, use --method patches.")
    if bool(classes.metadata) == bool(support or classes.classifier or classes.good or classes.classes is not None):
        raise InputError(
            "Give one source of classes: a support set, --good, --classes or --classifier, "
            "or for a zeroshot run --metadata."
        )
    if classes.classifier is None:
        settings = model_options.given() | runtime.given()
        classifier = BaseFewShotClassifier(**settings, unknown=classes.unknown, progress=progress)
        sources: dict[str, Any] = {
            "classes": classes.classes,
            "metadata": classes.metadata,
            "good": classes.good or None,
        }
        return classifier.fit(support or None, **sources, calibrate=classes.calibrate or None)
    if model_options.given().keys() - {"method"} or model_options.method in METHODS or classes.classes is not None:
        raise InputError("A saved classifier has its own encoder and head. Leave out --classifier, or those flags.")
    hardware: dict[str, Any] = {
        "device": runtime.device,
        "backend": runtime.backend.value,
        "precision": runtime.precision,
    }
    classifier = BaseFewShotClassifier.load(classes.classifier, method=model_options.method, **hardware)
    if model_options.method and classifier.summary()["method"] != method_name(model_options.method):
        raise InputError("A saved classifier has its own encoder and head. Leave out --classifier, or --method.")
    vars(classifier).update({key: value for key, value in runtime.given().items() if key in KEYWORDS})
    classifier.skip_broken, classifier.progress = runtime.skip_broken, progress
    classifier.unknown = classifier.unknown if classes.unknown is None else classes.unknown
    if (support or classes.good) and bool(classes.good) != ("anomaly_threshold" in classifier.summary()):
        raise InputError("An inspector takes more examples as --good, and any other classifier as a support set.")
    if support or classes.good:
        classifier.add(support or classes.good)
    return classifier.calibrate(classes.calibrate) if classes.calibrate else classifier
