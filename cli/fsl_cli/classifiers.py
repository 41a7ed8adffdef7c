"""What `predict`, `fit` and `eval --test` share: from their flags to a classifier."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fsl_cli.options import Classes, ModelOptions, Runtime

if TYPE_CHECKING:
    from fsl_fast.classifier.base import BaseFewShotClassifier


def obtain_classifier(
    support: list[Path] | None,
    classes: Classes,
    model_options: ModelOptions,
    runtime: Runtime,
    progress: Callable[..., None],
) -> "BaseFewShotClassifier":
    from fsl_fast._utils.errors import InputError
    from fsl_fast.classifier.base import BaseFewShotClassifier

    if bool(classes.metadata) == bool(support or classes.classifier):
        raise InputError(
            "Give one source of classes: a support set, or --classifier, or for a zeroshot run --metadata."
        )
    if classes.classifier is None:
        settings = model_options.given() | runtime.given()
        classifier = BaseFewShotClassifier(**settings, unknown=classes.unknown, progress=progress)
        return classifier.fit(support or None, metadata=classes.metadata, calibrate=classes.calibrate or None)
    if model_options.given():
        raise InputError("A saved classifier has its own encoder and head. Leave out --classifier, or those flags.")
    classifier = BaseFewShotClassifier.load(classes.classifier, device=runtime.device, backend=runtime.backend.value)
    classifier.skip_broken, classifier.progress = runtime.skip_broken, progress
    classifier.unknown = classifier.unknown if classes.unknown is None else classes.unknown
    if support:
        classifier.add(support)
    return classifier.calibrate(classes.calibrate) if classes.calibrate else classifier
