"""All that `FewShotClassifier` does. The commands use this class, since scikit-learn takes a second to import."""

import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from fsl_fast._utils.arguments import check_types
from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError, check_count, listed
from fsl_fast._utils.process_group import ProcessGroup
from fsl_fast.classifier.arrays import ARRAY
from fsl_fast.classifier.embedder import Embedder
from fsl_fast.classifier.embedding_job import write_embedded
from fsl_fast.classifier.encoder_choice import EncoderRequest
from fsl_fast.classifier.examples import (
    Examples,
    classes_of,
    joined,
    read_examples,
    read_unlabelled,
    read_with_any_labels,
)
from fsl_fast.classifier.fitting import fit
from fsl_fast.classifier.good_examples import read_good, read_test
from fsl_fast.classifier.onnx_graph import export_onnx
from fsl_fast.classifier.patch_fitting import PATCHES, decoder_for, embed_for, patches_trial
from fsl_fast.classifier.predictions import Predictions
from fsl_fast.classifier.saving import load_classifier, save_classifier
from fsl_fast.classifier.suggesting import suggestions
from fsl_fast.evaluation.advice import advise
from fsl_fast.evaluation.inspection import evaluate_inspector, good_rows
from fsl_fast.evaluation.test_set import evaluate_test_set
from fsl_fast.inference.answers import answer, best_classes, class_probabilities
from fsl_fast.inference.fitted import Fitted
from fsl_fast.inference.patches import PatchFitted
from fsl_fast.io.class_names import read_class_names
from fsl_fast.io.decoding import Decoded
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.load_options import KEYWORDS, LoadOptions, ValueMapping
from fsl_fast.methods import MethodSource, merged_options, method_class, method_name
from fsl_fast.methods.base import Method
from fsl_fast.store.embeddings import Embeddings, Label
from fsl_fast.training.fine_tuning import FineTuning

SHORT_FORMS = ("metric", "k", "prototypes")


class BaseFewShotClassifier:
    """Examples go one way: `_embedder` makes embeddings of them, and `_fitted` probabilities of those.

    `X` and `y`, which scikit-learn asks for, are the same as `examples` and `labels`.
    """

    _embedder: Embedder
    _state: Fitted

    def __init__(
        self,
        *,
        backbone: str | nn.Module | None = None,
        model: str | Path | Method | None = None,
        method: MethodSource | None = None,
        metric: str | None = None,
        k: int | None = None,
        prototypes: int | None = None,
        method_options: dict[str, Any] | None = None,
        unknown: float | None = None,
        image_size: int | None = None,
        pad: bool = False,
        finetune: bool = False,
        finetune_steps: int | None = None,
        finetune_lr: float | None = None,
        skip_broken: bool = False,
        value_range: Any = None,
        bands: Any = None,
        path_column: str | int | None = None,
        label_column: str | int | None = None,
        encoding: str | None = None,
        seed: int = 0,
        device: str | torch.device = "auto",
        backend: str = "auto",
        precision: str = "auto",
        progress: Callable[[str, int, int], None] | None = None,
    ) -> None:
        self.backbone, self.model, self.method = backbone, model, method
        self.metric, self.k, self.prototypes, self.method_options = metric, k, prototypes, method_options
        self.unknown, self.image_size, self.pad = unknown, image_size, pad
        self.finetune, self.finetune_steps, self.finetune_lr = finetune, finetune_steps, finetune_lr
        self.skip_broken, self.seed, self.device, self.backend = skip_broken, seed, device, backend
        self.precision, self.progress, self.value_range, self.bands = precision, progress, value_range, bands
        self.path_column, self.label_column, self.encoding = path_column, label_column, encoding

    def fit(
        self,
        X: Any = None,
        y: Any = None,
        *,
        classes: str | Path | Iterable[str] | None = None,
        good: Any = None,
        metadata: str | Path | None = None,
        calibrate: Any = None,
        examples: Any = None,
        labels: Any = None,
    ) -> Self:
        """`classes` are names, with or without examples. A zero-shot model takes `metadata` in place of both.

        With only `good` photos, it becomes an inspector. `calibrate` is as that flag: paths with labels.
        """
        examples, labels = _either(X, examples), _either(y, labels)
        if (examples is not None or classes is not None) + (metadata is not None) + (good is not None) != 1:
            raise InputError("Give examples or class names; or only good photos; or for a zero-shot model metadata.")
        names = [] if classes is None else read_class_names(classes, self.encoding)
        several = [] if examples is None else self._read(examples, labels, labelled=True)
        several = several if good is None else read_good(good, self._reading)
        support = several if metadata is None else _path(metadata)
        known = [*classes_of(several), *names]
        real = None
        if calibrate is not None:
            real = (
                self._read(calibrate, labelled=True, known=known)
                if good is None
                else read_good(calibrate, self._reading)
            )
        tuning = FineTuning.asked(*map(self._plain, ("finetune", "finetune_steps", "finetune_lr")))
        embedder = self._new_embedder()
        if good is not None:
            if self.method is not None and not method_class(self.method).takes_patches:
                raise InputError("Good photos are matched by patches. Leave out --method.")
            embedder.request = replace(embedder.request, method=PATCHES)
        fitted = fit(
            embedder, support, names=names, unknown=self._plain("unknown"), tuning=tuning, backend=self.backend
        )
        if real:
            embedded = embed_for(fitted, embedder, real)
            fitted = fitted.suited_to(embedded).calibrated_on(embedded)
        _ = fitted.calibration, fitted.threshold  # now, so that their warnings come from `fit`
        self._embedder = embedder
        return self._become(fitted)

    def predict(self, X: Any = None, *, parent: bool = False, examples: Any = None) -> np.ndarray:
        """The labels. With `unknown` set, an array of objects, in which None is unknown."""
        fitted, queries = self._embed(_either(X, examples), labelled=False, lined_up=True)
        if fitted.is_inspector:
            return np.array([x["label"] for x in Predictions(fitted, answer(fitted, queries), None)], dtype=object)
        if parent:
            answers = answer(fitted, queries, parent=True)
            classes, best = answers.classes, answers.indices[:, 0].masked_fill(answers.is_unknown, -1)
        else:
            classes, best = fitted.support.classes, best_classes(fitted, queries)
        return np.array(classes if fitted.unknown is None else [*classes, None])[best.numpy()]

    def predict_proba(self, X: Any = None, *, examples: Any = None) -> np.ndarray:
        """`[queries, classes]`, in the order of `classes_`."""
        if self._fitted.is_inspector:
            raise InputError("Good examples alone give no probabilities. Use score_samples, or predict.")
        fitted, queries = self._embed(_either(X, examples), labelled=False, lined_up=True)
        probabilities = class_probabilities(fitted, queries).double()
        return (probabilities / probabilities.sum(1, keepdim=True)).numpy()

    def score_samples(self, X: Any = None, *, examples: Any = None) -> np.ndarray:
        """How like the examples each is. Below `threshold_` it is unknown. For patches, minus the anomaly score."""
        fitted, queries = self._embed(_either(X, examples), labelled=False, lined_up=True)
        return fitted.similarity(queries).double().numpy()

    def heat_maps(self, examples: Any) -> list[np.ndarray]:
        """For each image, an array of its height and width: what is anomalous, or what speaks for its class."""
        fitted, queries = self._embed(examples, labelled=False, lined_up=True)
        return list(Predictions(fitted, answer(fitted, queries), None).heat_maps())

    def classify(
        self, examples: Any, *, top: int = 3, min_confidence: float | None = None, parent: bool = False
    ) -> Predictions:
        """What `fslfast predict` gives: each answer with its path, its probability and the runners-up."""
        fitted, queries = self._embed(examples, labelled=False)
        return Predictions(
            fitted, answer(fitted, queries, top=top, min_confidence=min_confidence, parent=parent), self.progress
        )

    def score(
        self, X: Any = None, y: Any = None, sample_weight: Any = None, *, examples: Any = None, labels: Any = None
    ) -> float:
        """Accuracy. "Unknown" is right for a label that is none of the classes, and wrong otherwise."""
        fitted, test = self._embed(_either(X, examples), _either(y, labels), lined_up=sample_weight is not None)
        targets = (
            good_rows(fitted, test).long() - 1 if fitted.is_inspector else test.labels_among(fitted.support.classes)
        )
        is_right = best_classes(fitted, test) == targets
        return float(np.average(is_right.numpy(), weights=sample_weight))

    def add(self, examples: Any, labels: Any = None) -> Self:
        """Further examples, of old or new classes. Only they are embedded. An inspector's need no labels."""
        fitted, further = self._embed(self._as_good(examples, labels), labels, are_examples=True)
        names = fitted.names
        if names and (new := fitted.unknown_classes(further)):
            names = self._embedder.of_names([*names.classes, *new], names.encoder)
        return self._become(fitted.with_further(further, names))

    def remove(self, classes: Label | Iterable[Label] = (), *, examples: Any = (), ids: Any = ()) -> Self:
        """Whole classes; single `examples` by their path, their position or a mask; or those with these `ids`."""
        support, unwanted = self._fitted.support, _several(classes)
        if missing := [str(label) for label in unwanted if label not in support.classes]:
            raise InputError(f"These are none of the classes: {listed(missing)}.")
        kept = torch.tensor([label not in unwanted for label in support.classes])[support.labels]
        kept[support.indices_of(_several(examples)) + support.indices_of_ids(_several(ids))] = False
        names = self._fitted.names
        names = names and names.only(names.labels_among(unwanted) < 0)
        if not (kept.any() or names):
            raise InputError("That would remove every example.")
        return self._become(self._fitted.with_support(names if names and not kept.any() else support.only(kept), names))

    def calibrate(self, examples: Any, labels: Any = None) -> Self:
        """Fits the scale and the threshold on labelled examples from real use, in place of the support set."""
        fitted, real = self._embed(self._as_good(examples, labels), labels)
        fitted = fitted.calibrated_on(real)
        _ = fitted.threshold  # now, for its warning
        return self._become(fitted)

    def summary(self) -> dict[str, Any]:
        """Its classes, encoder, method and calibration."""
        return self._fitted.summary()

    def advice(self) -> dict[str, Any]:
        """The support set's held-out accuracy, confusions, duplicates, uneven classes and likely wrong labels."""
        return asdict(advise(self._fitted, patches_trial(self._current_embedder(), self._fitted)))

    def evaluate(self, examples: Any, labels: Any = None, *, report: str | Path | None = None) -> dict[str, Any]:
        """What `fslfast eval --test` gives."""
        measure = evaluate_inspector if self._fitted.is_inspector else evaluate_test_set
        if self._fitted.is_inspector:
            examples, labels = read_test(examples, labels, self._reading), None
        return measure(*self._embed(examples, labels), None if report is None else _path(report))

    def report(self, examples: Any, path: str | Path, *, min_confidence: float | None = None) -> None:
        self.classify(examples, min_confidence=min_confidence).report(path)

    def sort_into(
        self, examples: Any, folder: str | Path, *, min_confidence: float | None = None, parent: bool = False
    ) -> dict[str, int]:
        """Copies each image file into a folder for its label, or into `_review`."""
        return self.classify(examples, min_confidence=min_confidence, parent=parent).sort_into(folder)

    def suggest(self, examples: Any, n: int = 20, *, support: Any = None) -> list[dict[str, Any]]:
        """The `n` that are most worth labelling next, given its support set. With no fit, typical ones.

        `support` is fitted first. Unlike that of `fit`, it may have one class.
        """
        check_count("n", n)
        common = n, self._plain("seed"), self.backend
        given = [] if support is None else self._read(support, labelled=True)
        if len(classes_of(given)) > 1:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The probabilities are a guess")  # only their order counts
                self.fit(given)
        elif given or not hasattr(self, "_state"):
            embedder = self._current_embedder()
            photos = embedder.embed(self._read(examples, labelled=False), layers=True)
            return suggestions(photos, embedder.embed(given, photos) if given else None, None, *common)
        fitted, photos = self._embed(examples, labelled=False)
        guesser = fitted if len(fitted.support.classes) > 1 else None  # the only class would be certain for any photo
        return suggestions(photos, fitted.support if fitted.has_examples else None, guesser, *common)

    def embed(self, examples: Any) -> np.ndarray:
        """`[images, width]`. It needs no fit."""
        embeddings = self._current_embedder().embed(self._read(examples, labelled=False))
        value_mapping = ValueMapping.of((embeddings.encoder or {}).get("decoding"))
        if value_mapping.value_range and self.value_range is None and not (hasattr(self, "_state") or self.model):
            message = f"These images are read with {value_mapping}. Give that as value_range= for others to compare."
            warnings.warn(message, stacklevel=2)
        return embeddings.take(torch.arange(len(embeddings))).numpy()

    def save_embeddings(
        self,
        images: str | Path | Iterable[str | Path],
        path: str | Path,
        *,
        dtype: str = "float32",
        labels: bool = True,
        layers: bool = True,
        overwrite: bool = True,
        distributed: bool = False,
    ) -> dict[str, Any]:
        """What `fslfast embed` writes and says. It needs no fit."""
        if not (paths := _several(images)) or not all(isinstance(x, str | os.PathLike) for x in paths):
            raise InputError("images must be the path of a folder, a zip or a table, or a list of paths.")
        examples = joined((read_with_any_labels if labels else read_unlabelled)(paths, self._reading))
        embedder, group = self._current_embedder(), ProcessGroup.of(distributed)
        return write_embedded(
            embedder, examples, _path(path), dtype=dtype, layers=layers, overwrite=overwrite, group=group
        )

    def save(self, path: str | Path) -> None:
        fitted = self._fitted
        save_classifier(self._embedder.encoder_of(fitted.support), fitted, _path(path))

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        method: MethodSource | None = None,
        backbone: str | nn.Module | None = None,
        device: str | torch.device = "auto",
        backend: str = "auto",
        precision: str | None = None,
    ) -> Self:
        """Pass `method` or `backbone` again if they were your own."""
        encoder, fitted = load_classifier(_path(path), method, backbone, choose_device(device), backend, precision)
        # The parameters are set so that a clone is fitted in the same way. Fine-tuning is not repeated.
        options = dict(fitted.method.options)
        parameters: dict[str, Any] = {key: options.pop(key) for key in SHORT_FORMS if key in options}
        usual = (
            vars(encoder.network)["options"]
            if encoder and encoder.is_run
            else vars(type(fitted.method)).get("untrained_options", {})
        )
        options = {key: value for key, value in options.items() if (key, value) not in usual.items()}
        parameters |= {"method": method or method_name(fitted.method), "method_options": options or None}
        if encoder:
            parameters["precision"] = encoder.precision
            parameters |= {"model": encoder.network} if encoder.is_run else {"backbone": encoder.network.backbone}
        if encoder and (decoding := encoder.decoding):
            parameters |= {"pad": decoding.fit == "pad", "image_size": None if encoder.is_run else decoding.size}
            parameters |= vars(decoding.value_mapping) | (
                {"image_size": fitted.side} if isinstance(fitted, PatchFitted) else {}
            )
        classifier = cls(**parameters, unknown=fitted.unknown, seed=fitted.seed, device=device, backend=backend)
        classifier._embedder = Embedder(EncoderRequest(seed=fitted.seed, device=device), encoder)
        return classifier._become(fitted)

    def export_onnx(self, path: str | Path, *, scores: bool = False) -> dict[str, Any]:
        """Returns what a caller of the graph must know, which the file's metadata holds too."""
        fitted = self._fitted
        return export_onnx(self._embedder.encoder_of(fitted.support), fitted, _path(path), scores=scores)

    @property
    def scale_(self) -> float:
        return float(self._fitted.calibration.scale)

    @property
    def threshold_(self) -> float:
        return self._fitted.threshold

    @property
    def n_features_in_(self) -> int:
        """The width of the embeddings that it takes."""
        support, encoder = self._fitted.support, self._embedder.encoder
        return encoder.image_shape[0] if encoder and not encoder.decoding else support.embedding_width

    @property
    def ids_(self) -> np.ndarray:
        """Of the support examples, in their order. An example keeps its id, and none is given twice."""
        return self._fitted.support.ids.numpy().copy()

    @property
    def _fitted(self) -> Fitted:
        if not hasattr(self, "_state"):
            from sklearn.exceptions import NotFittedError

            raise NotFittedError("This FewShotClassifier has not been fitted. Call fit or load first.")
        if (share := self._plain("unknown")) != self._state.unknown:
            self._state = self._state.with_unknown(share)
        return self._state

    def _become(self, fitted: Fitted) -> Self:
        self.classes_, self._state = np.array(fitted.support.classes), fitted
        return self

    def _embed(
        self,
        examples: Any,
        labels: Any = None,
        *,
        labelled: bool = True,
        lined_up: bool = False,
        are_examples: bool = False,
    ) -> tuple[Fitted, Embeddings]:
        """With the head that takes them. If the answers must be `lined_up` with the examples, none may be skipped."""
        support = self._fitted.support
        several = self._read(examples, labels, labelled=labelled, known=support.classes)
        rows = several[0]
        if isinstance(rows, Embeddings) and rows.parts[0].source == ARRAY and rows.width != self.n_features_in_:
            raise InputError(
                f"The widths differ: X has {rows.width} features, "
                f"but {type(self).__name__} is expecting {self.n_features_in_} features as input."
            )
        how = {"may_skip": not lined_up, "are_examples": are_examples}
        embedded = embed_for(self._fitted, self._current_embedder(), several, **how)
        return self._fitted.suited_to(embedded), embedded

    def _decoder(self) -> Callable[[ImageFile, bytes], Decoded]:
        """Return the function that decodes a query's content, for a caller that does so ahead of `classify`."""
        return decoder_for(self._fitted, self._current_embedder())

    def _as_good(self, examples: Any, labels: Any) -> Any:
        """What an inspector is given without labels is good."""
        if self._fitted.is_inspector and labels is None:
            return read_good(examples, self._reading, self._fitted.support.classes[0])
        return examples

    def _current_embedder(self) -> Embedder:
        if not hasattr(self, "_embedder"):
            return self._new_embedder()
        embedder, value_mapping = self._embedder, self._reading.value_mapping
        embedder.skip_broken, embedder.progress = self.skip_broken, self.progress
        if (
            (encoder := embedder.encoder)
            and encoder.decoding
            and encoder.decoding != encoder.decoding.with_value_mapping(value_mapping)
        ):
            embedder.encoder = replace(encoder, decoding=encoder.decoding.with_value_mapping(value_mapping))
        return embedder

    @property
    def _reading(self) -> LoadOptions:
        return LoadOptions.of(*map(self._plain, KEYWORDS))

    def _read(self, examples: Any, labels: Any = None, **how: Any) -> list[Examples]:
        return read_examples(examples, labels, load_options=self._reading, **how)

    def _new_embedder(self) -> Embedder:
        check_types(BaseFewShotClassifier.__init__, vars(self))
        short_forms = {key: getattr(self, key) for key in SHORT_FORMS if getattr(self, key) is not None}
        names = ("model", "backbone", "image_size", "pad", "seed", "device", "method", "precision")
        given = {key: self._plain(key) for key in names}
        request = EncoderRequest(
            **given, value_mapping=self._reading.value_mapping, options=merged_options(short_forms, self.method_options)
        )
        return Embedder(request, None, self.skip_broken, self.progress)

    def _plain(self, parameter: str) -> Any:
        """A parameter grid gives NumPy's numbers."""
        value = getattr(self, parameter)
        return value.item() if isinstance(value, np.generic) else value


def _either(positional: Any, named: Any) -> Any:
    if positional is not None and named is not None:
        raise TypeError("X is another name of examples, and y of labels. Give each once.")
    return named if positional is None else positional


def _path(path: str | Path) -> Path:
    return Path(path).expanduser()


def _several(given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    several = [given] if isinstance(given, str | os.PathLike) or not isinstance(given, Iterable) else given
    return [one.tolist() if hasattr(one, "tolist") else one for one in several]
