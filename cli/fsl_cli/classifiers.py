"""What `predict`, `fit` and `eval --test` share: from their flags to a classifier."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fsl_fast.classifier.tuning import Tuning
    from fsl_fast.encoders.encoder import Choices
    from fsl_fast.inference.fitted import Fitted


def obtain_classifier(
    choices: "Choices",
    *,
    support: list[Path] | None,
    metadata: Path | None,
    calibrate: list[Path] | None,
    unknown: float | None,
    classifier: Path | None = None,
    tuning: "Tuning | None" = None,
) -> "Fitted":
    from fsl_fast._utils.errors import InputError
    from fsl_fast.classifier.examples import classes_of, read_labelled
    from fsl_fast.classifier.saving import load_classifier
    from fsl_fast.inference.fitted import fit

    if bool(metadata) == bool(support or classifier):
        raise InputError(
            "Give one source of classes: a support set, or --classifier, or for a zeroshot run --metadata."
        )
    if classifier is None:
        examples = metadata or read_labelled(support or [])
        real = read_labelled(calibrate or [], [] if isinstance(examples, Path) else classes_of(examples))
        return fit(choices, examples, real=real, unknown=unknown, tuning=tuning)
    if choices.names_encoder or choices.method or choices.options or choices.pad or choices.image_size or tuning:
        raise InputError("A saved classifier has its own encoder and head. Leave out --classifier, or those flags.")
    fitted = load_classifier(classifier, choices)
    if support:
        fitted = fitted.with_further(read_labelled(support, fitted.support.classes))
    if calibrate:
        fitted = fitted.calibrated_on(read_labelled(calibrate, fitted.support.classes))
    fitted.warn_if_guessing()
    return fitted if unknown is None else fitted.with_unknown(unknown)
