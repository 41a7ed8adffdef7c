"""What `predict`, `fit` and `eval --test` share: from their flags to a classifier."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsl_cli.options import Classes, Computing

if TYPE_CHECKING:
    from fsl_fast.classifier.base import BaseFewShotClassifier


def obtain_classifier(
    support: list[Path] | None, classes: Classes, computing: Computing, parts: dict[str, Any], **working: Any
) -> "BaseFewShotClassifier":
    """`parts` choose the encoder and the head. `working` are parameters that a saved classifier takes too."""
    from fsl_fast._utils.errors import InputError
    from fsl_fast.classifier.base import BaseFewShotClassifier

    if bool(classes.metadata) == bool(support or classes.classifier):
        raise InputError(
            "Give one source of classes: a support set, or --classifier, or for a zeroshot run --metadata."
        )
    if classes.classifier is None:
        classifier = BaseFewShotClassifier(**parts, **working, **computing.given(), unknown=classes.unknown)
        return classifier.fit(support or None, metadata=classes.metadata, calibrate=classes.calibrate or None)
    if any(value is not None for value in parts.values()):
        raise InputError("A saved classifier has its own encoder and head. Leave out --classifier, or those flags.")
    classifier = BaseFewShotClassifier.load(
        classes.classifier, device=computing.device, backend=computing.backend.value
    )
    vars(classifier).update(working, **({} if classes.unknown is None else {"unknown": classes.unknown}))
    if support:
        classifier.add(support)
    return classifier.calibrate(classes.calibrate) if classes.calibrate else classifier
