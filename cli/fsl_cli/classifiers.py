"""What `predict`, `fit` and `eval --test` share: from their flags to a classifier."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fsl_cli.options import Classes, EncoderRuntime, ModelOptions

if TYPE_CHECKING:
    from fsl_fast.classifier.base import BaseFewShotClassifier


def obtain_classifier(
    support: list[Path] | None,
    classes: Classes,
    model_options: ModelOptions,
    runtime: EncoderRuntime,
    progress: Callable[..., None],
    *,
    has_test: bool = False,
) -> "BaseFewShotClassifier":
    """Fit a classifier, or load a saved one and add to it."""
    from fsl_fast._utils.errors import InputError
    from fsl_fast.classifier.base import BaseFewShotClassifier

    has_names = classes.classes is not None
    if classes.good and (has_names or classes.metadata):
        raise InputError("--good takes no --classes or --metadata. Give known bad parts as a support set.")
    if bool(classes.metadata) == bool(support or classes.classifier or classes.good or has_names):
        raise InputError(
            "Give one source of classes: a support set, --good, --classes or --classifier, "
            "or for a zeroshot run --metadata."
        )
    if classes.groups is not None and not (support or classes.good or classes.calibrate or has_test):
        raise InputError("--groups is for a support set, --good, --calibrate or --test, and none is given.")
    if classes.masks and not (support or has_test):
        raise InputError("--masks are the marks of the support photos, and none are given.")
    limits = {name: getattr(classes, name) for name in ("unknown", "pass_bad", "anomaly_threshold")}
    if classes.classifier is None:
        settings = model_options.given() | runtime.given()
        settings["trust_good"] = bool(classes.trust_good)
        settings["multi_label"] = classes.multi_label
        settings["pixel_size"] = classes.pixel_size
        return BaseFewShotClassifier(**settings, **limits, progress=progress).fit(
            support or None,
            groups=classes.groups,
            classes=classes.classes,
            good=classes.good or None,
            masks=classes.masks or None,
            ignore=classes.ignore,
            metadata=classes.metadata,
            calibrate=classes.calibrate or None,
        )

    if has_names and not (support and classes.masks):
        raise InputError("A saved classifier has its own encoder and method. Leave out --classifier, or --classes.")
    if classes.ignore:
        raise InputError("A saved inspector keeps its own mask. For another --ignore, fit a new one with --good.")
    classifier = _load(classes.classifier, model_options, runtime)
    if classes.multi_label and not classifier.multi_label:
        raise InputError("This classifier was not fitted on several labels a photo. Fit a new one with --multi-label.")
    if classes.multi_label is False:
        if classifier.multi_label:
            raise InputError("This classifier gives a photo several labels. Leave out --no-multi-label.")
        classifier.multi_label = False
    classifier.progress = progress
    if any(limit is not None for limit in limits.values()):  # it takes the place of whichever was saved
        for name, limit in limits.items():
            setattr(classifier, name, limit)
    if classes.pixel_size is not None:
        classifier.pixel_size = classes.pixel_size
    if classes.trust_good:
        classifier.trust_good = True
    task = classifier.task_
    if classes.masks and not support:
        task.check_use("test masks")
    if classes.good:
        task.check_use("good parts")
        classifier.add(classes.good, groups=classes.groups)
    if support:
        examples = {task.support_keyword: support}
        classifier.add(**examples, masks=classes.masks or None, groups=classes.groups, classes=classes.classes)
    if classes.calibrate:
        classifier.calibrate(classes.calibrate, groups=classes.groups)
    return classifier


def _load(path: Path, model_options: ModelOptions, runtime: EncoderRuntime) -> "BaseFewShotClassifier":
    """Load a saved classifier. Of the flags, it takes only those that say where to compute and how to read files."""
    from fsl_fast._utils.errors import InputError
    from fsl_fast.classifier.base import BaseFewShotClassifier
    from fsl_fast.io.load_options import KEYWORDS
    from fsl_fast.methods import METHODS, method_name

    own_method = model_options.method
    if model_options.given().keys() - {"method"} or own_method in METHODS:
        raise InputError("A saved classifier has its own encoder and method. Leave out --classifier, or those flags.")
    classifier = BaseFewShotClassifier.load(
        path, method=own_method, device=runtime.device, backend=runtime.backend.value, precision=runtime.precision
    )
    if own_method and classifier.summary()["method"] != method_name(own_method):
        raise InputError("A saved classifier has its own encoder and method. Leave out --classifier, or --method.")
    for name, value in runtime.given().items():
        if name in (*KEYWORDS, "skip_broken"):
            setattr(classifier, name, value)
    return classifier
