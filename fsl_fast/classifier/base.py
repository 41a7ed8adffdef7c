"""All that `FewShotClassifier` does. The commands use this class, since scikit-learn takes a second to import."""

import os
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError, listed
from fsl_fast._utils.process_group import ProcessGroup
from fsl_fast.classifier.arrays import ARRAY
from fsl_fast.classifier.embedder import Embedder
from fsl_fast.classifier.embedding_job import write_embedded
from fsl_fast.classifier.examples import classes_of, read_examples, read_unlabelled, read_with_any_labels
from fsl_fast.classifier.fitting import fit
from fsl_fast.classifier.onnx_graph import export_onnx
from fsl_fast.classifier.predictions import Predictions
from fsl_fast.classifier.saving import load_classifier, save_classifier
from fsl_fast.evaluation.advice import advise
from fsl_fast.evaluation.test_set import evaluate_test_set
from fsl_fast.inference.answers import answer, best_classes, class_probabilities
from fsl_fast.inference.fitted import Fitted
from fsl_fast.methods import MethodSource, merged_options, method_name
from fsl_fast.methods.base import Method
from fsl_fast.models.encoders import EncoderRequest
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
        seed: int = 0,
        device: str | torch.device = "auto",
        backend: str = "auto",
        progress: Callable[[str, int, int], None] | None = None,
    ) -> None:
        self.backbone, self.model, self.method = backbone, model, method
        self.metric, self.k, self.prototypes, self.method_options = metric, k, prototypes, method_options
        self.unknown, self.image_size, self.pad = unknown, image_size, pad
        self.finetune, self.finetune_steps, self.finetune_lr = finetune, finetune_steps, finetune_lr
        self.skip_broken, self.seed, self.device, self.backend = skip_broken, seed, device, backend
        self.progress = progress

    def fit(
        self,
        X: Any = None,
        y: Any = None,
        *,
        metadata: str | Path | None = None,
        calibrate: Any = None,
        examples: Any = None,
        labels: Any = None,
    ) -> Self:
        """A zero-shot model takes `metadata` in place of examples. `calibrate` is as that flag: paths with labels."""
        examples, labels = _either(X, examples), _either(y, labels)
        if (examples is None) == (metadata is None):
            raise InputError("Give examples, or for a zero-shot model metadata.")
        support = read_examples(examples, labels, labelled=True) if metadata is None else _path(metadata)
        known = [] if isinstance(support, Path) else classes_of(support)
        real = None if calibrate is None else read_examples(calibrate, labelled=True, known=known)
        tuning = FineTuning.asked(*map(self._plain, ("finetune", "finetune_steps", "finetune_lr")))
        embedder = self._new_embedder()
        fitted = fit(embedder, support, unknown=self._plain("unknown"), tuning=tuning, backend=self.backend)
        fitted = fitted.calibrated_on(embedder.embed(real, fitted.support)) if real else fitted
        _ = fitted.calibration, fitted.threshold  # now, so that their warnings come from `fit`
        self._embedder = embedder
        return self._become(fitted)

    def predict(self, X: Any = None, *, parent: bool = False, examples: Any = None) -> np.ndarray:
        """The labels. With `unknown` set, an array of objects, in which None is unknown."""
        fitted, queries = self._fitted, self._embed(_either(X, examples), labelled=False, lined_up=True)
        if parent:
            answers = answer(fitted, queries, parent=True)
            classes, best = answers.classes, answers.indices[:, 0].masked_fill(answers.is_unknown, -1)
        else:
            classes, best = fitted.support.classes, best_classes(fitted, queries)
        return np.array(classes if fitted.unknown is None else [*classes, None])[best.numpy()]

    def predict_proba(self, X: Any = None, *, examples: Any = None) -> np.ndarray:
        """`[queries, classes]`, in the order of `classes_`."""
        queries = self._embed(_either(X, examples), labelled=False, lined_up=True)
        probabilities = class_probabilities(self._fitted, queries).double()
        return (probabilities / probabilities.sum(1, keepdim=True)).numpy()

    def classify(
        self, examples: Any, *, top: int = 3, min_confidence: float | None = None, parent: bool = False
    ) -> Predictions:
        """What `fslfast predict` gives: each answer with its path, its probability and the runners-up."""
        queries, fitted = self._embed(examples, labelled=False), self._fitted
        return Predictions(fitted, answer(fitted, queries, top=top, min_confidence=min_confidence, parent=parent))

    def score(
        self, X: Any = None, y: Any = None, sample_weight: Any = None, *, examples: Any = None, labels: Any = None
    ) -> float:
        """Accuracy. "Unknown" is right for a label that is none of the classes, and wrong otherwise."""
        test = self._embed(_either(X, examples), _either(y, labels), lined_up=sample_weight is not None)
        is_right = best_classes(self._fitted, test) == test.labels_among(self._fitted.support.classes)
        return float(np.average(is_right.numpy(), weights=sample_weight))

    def add(self, examples: Any, labels: Any = None) -> Self:
        """Further examples, of old or new classes. Only they are embedded."""
        return self._become(self._fitted.with_further(self._embed(examples, labels)))

    def remove(self, classes: Label | Iterable[Label] = (), *, examples: Any = (), ids: Any = ()) -> Self:
        """Whole classes; single `examples` by their path, their position or a mask; or those with these `ids`."""
        support, unwanted = self._fitted.support, _several(classes)
        if missing := [str(label) for label in unwanted if label not in support.classes]:
            raise InputError(f"These are none of the classes: {listed(missing)}.")
        kept = torch.tensor([label not in unwanted for label in support.classes])[support.labels]
        kept[support.indices_of(_several(examples)) + support.indices_of_ids(_several(ids))] = False
        if not kept.any():
            raise InputError("That would remove every example.")
        return self._become(self._fitted.with_support(support.only(kept)))

    def calibrate(self, examples: Any, labels: Any = None) -> Self:
        """Fits the scale and the threshold on labelled examples from real use, in place of the support set."""
        fitted = self._fitted.calibrated_on(self._embed(examples, labels))
        _ = fitted.threshold  # now, for its warning
        return self._become(fitted)

    def summary(self) -> dict[str, Any]:
        """Its classes, encoder, method and calibration."""
        return self._fitted.summary()

    def advice(self) -> dict[str, Any]:
        """The support set's held-out accuracy, confusions, duplicates, uneven classes and likely wrong labels."""
        return asdict(advise(self._fitted))

    def evaluate(self, examples: Any, labels: Any = None, *, report: str | Path | None = None) -> dict[str, Any]:
        """What `fslfast eval --test` gives."""
        return evaluate_test_set(self._fitted, self._embed(examples, labels), None if report is None else _path(report))

    def report(self, examples: Any, path: str | Path, *, min_confidence: float | None = None) -> None:
        self.classify(examples, min_confidence=min_confidence).report(path)

    def sort_into(
        self, examples: Any, folder: str | Path, *, min_confidence: float | None = None, parent: bool = False
    ) -> dict[str, int]:
        """Copies each image file into a folder for its label, or into `_review`."""
        return self.classify(examples, min_confidence=min_confidence, parent=parent).sort_into(folder)

    def embed(self, examples: Any) -> np.ndarray:
        """`[images, width]`. It needs no fit."""
        embeddings = self._current_embedder().embed(read_examples(examples, labelled=False))
        return embeddings.take(torch.arange(len(embeddings))).numpy()

    def save_embeddings(
        self,
        images: str | Path,
        path: str | Path,
        *,
        dtype: str = "float32",
        labels: bool = True,
        overwrite: bool = True,
        distributed: bool = False,
    ) -> dict[str, Any]:
        """What `fslfast embed` writes and says. It needs no fit."""
        (examples,) = read_with_any_labels(_path(images)) if labels else read_unlabelled([images])
        embedder, group = self._current_embedder(), ProcessGroup.of(distributed)
        return write_embedded(embedder, examples, _path(path), dtype=dtype, overwrite=overwrite, group=group)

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
    ) -> Self:
        """Pass `method` or `backbone` again if they were your own."""
        encoder, fitted = load_classifier(_path(path), method, backbone, choose_device(device), backend)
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
            parameters |= {"model": encoder.network} if encoder.is_run else {"backbone": encoder.network.backbone}
        if encoder and (decoding := encoder.decoding):
            parameters |= {"pad": decoding.fit == "pad", "image_size": None if encoder.is_run else decoding.size}
        classifier = cls(**parameters, unknown=fitted.unknown, seed=fitted.seed, device=device, backend=backend)
        classifier._embedder = Embedder(EncoderRequest(seed=fitted.seed, device=device), encoder)
        return classifier._become(fitted)

    def export_onnx(self, path: str | Path) -> dict[str, Any]:
        """Returns what a caller of the graph must know, which the file's metadata holds too."""
        fitted = self._fitted
        return export_onnx(self._embedder.encoder_of(fitted.support), fitted, _path(path))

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
        return encoder.image_shape[0] if encoder and not encoder.decoding else support.width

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

    def _embed(self, examples: Any, labels: Any = None, *, labelled: bool = True, lined_up: bool = False) -> Embeddings:
        """If the answers must be `lined_up` with the examples, none may be skipped."""
        support = self._fitted.support
        several = read_examples(examples, labels, labelled=labelled, known=support.classes)
        rows = several[0]
        if isinstance(rows, Embeddings) and rows.parts[0].source == ARRAY and rows.width != self.n_features_in_:
            raise InputError(
                f"The widths differ: X has {rows.width} features, "
                f"but {type(self).__name__} is expecting {self.n_features_in_} features as input."
            )
        return self._current_embedder().embed(several, support, may_skip=not lined_up)

    def _current_embedder(self) -> Embedder:
        if not hasattr(self, "_embedder"):
            return self._new_embedder()
        self._embedder.skip_broken, self._embedder.progress = self.skip_broken, self.progress
        return self._embedder

    def _new_embedder(self) -> Embedder:
        short_forms = {key: getattr(self, key) for key in SHORT_FORMS if getattr(self, key) is not None}
        given = {
            key: self._plain(key) for key in ("model", "backbone", "image_size", "pad", "seed", "device", "method")
        }
        request = EncoderRequest(**given, options=merged_options(short_forms, self.method_options))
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
