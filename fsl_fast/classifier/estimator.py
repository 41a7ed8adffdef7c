"""`FewShotClassifier`: scikit-learn's interface to what `fslfast predict` and `fslfast fit` do."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from torch import nn

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.classifier.advice import advise
from fsl_fast.classifier.embedder import Embedder
from fsl_fast.classifier.embedding_job import write_embedded
from fsl_fast.classifier.examples import Examples, read_given, read_with_any_labels
from fsl_fast.classifier.onnx_graph import export_onnx
from fsl_fast.classifier.pages import assessment_page, prediction_page
from fsl_fast.classifier.predictions import predict, probabilities
from fsl_fast.classifier.saving import load_classifier, save_classifier
from fsl_fast.classifier.tuning import Tuning
from fsl_fast.encoders.encoder import Choices
from fsl_fast.evaluation.test_set import assess
from fsl_fast.inference.fitted import Fitted, fit
from fsl_fast.methods import MethodSource, method_name
from fsl_fast.methods.base import Method
from fsl_fast.store.embeddings import Embeddings, Label

OPTIONS = ("metric", "k", "prototypes")


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Classifies images or embeddings from a few labelled examples. Its parameters match `fslfast fit`'s flags.

    Examples are a sequence of image paths, PIL images or image arrays; a 2-d array of embeddings; or, with no labels,
    the path of a folder, a zip, a CSV file or stored embeddings.
    """

    def __init__(
        self,
        *,
        backbone: str | nn.Module | None = None,
        model: str | Path | Method | None = None,
        method: MethodSource | None = None,
        metric: str | None = None,
        k: int | None = None,
        prototypes: int | None = None,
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
    ) -> None:
        self.backbone, self.model, self.method = backbone, model, method
        self.metric, self.k, self.prototypes = metric, k, prototypes
        self.unknown, self.image_size, self.pad = unknown, image_size, pad
        self.finetune, self.finetune_steps, self.finetune_lr = finetune, finetune_steps, finetune_lr
        self.skip_broken, self.seed, self.device, self.backend = skip_broken, seed, device, backend

    def fit(self, examples: Any = None, labels: Any = None, *, metadata: str | Path | None = None) -> Self:
        """A zero-shot model takes `metadata` in place of examples."""
        if (examples is None) == (metadata is None):
            raise InputError("Give examples, or for a zero-shot model metadata.")
        support = read_given(examples, labels, labelled=True) if metadata is None else _path(metadata)
        tuning = Tuning.asked(*map(self._plain, ("finetune", "finetune_steps", "finetune_lr")))
        return self._become(fit(self._choices(), support, unknown=self._plain("unknown"), tuning=tuning))

    def predict(self, examples: Any, *, parent: bool = False) -> np.ndarray:
        """The labels. With `unknown` set, an array of objects, in which None is unknown."""
        fitted = self._fitted()
        answers = predict(fitted, self._queries(examples), parent=parent)
        labels = np.array(answers.classes)[answers.places[:, 0].numpy()]
        if fitted.unknown is not None:
            labels = labels.astype(object)
            labels[answers.is_unknown.numpy()] = None
        return labels

    def predict_proba(self, examples: Any) -> np.ndarray:
        """`[queries, classes]`, in the order of `classes_`."""
        shares = torch.cat([shares for shares, _ in probabilities(self._fitted(), self._queries(examples))]).double()
        return (shares / shares.sum(1, keepdim=True)).numpy()

    def score(self, examples: Any, labels: Any = None, sample_weight: Any = None) -> float:
        """Accuracy. "Unknown" is right for a label that is none of the classes, and wrong otherwise."""
        fitted = self._fitted()
        test = fitted.embedder.embed(
            self._labelled(examples, labels), fitted.support, skip_broken=sample_weight is None
        )
        answers = predict(fitted, test)
        is_right = answers.places[:, 0].masked_fill(answers.is_unknown, -1) == test.labels_among(answers.classes)
        return float(np.average(is_right.numpy(), weights=sample_weight))

    def add(self, examples: Any, labels: Any = None) -> Self:
        """Further examples, of old or new classes. Only they are embedded."""
        return self._become(self._fitted().with_further(self._labelled(examples, labels)))

    def remove(self, classes: Label | Iterable[Label] = (), *, examples: Any = ()) -> Self:
        """Whole classes, and single `examples` by their path, by their place in the support set, or by a mask."""
        fitted = self._fitted()
        support = fitted.support
        unwanted = _several(classes)
        if missing := [str(label) for label in unwanted if label not in support.classes]:
            raise InputError(f"These are none of the classes: {listed(missing)}.")
        kept = torch.tensor([label not in unwanted for label in support.classes])[support.labels]
        kept[support.indices_of(_several(examples))] = False
        if not kept.any():
            raise InputError("That would remove every example.")
        return self._become(fitted.with_support(support.only(kept)))

    def calibrate(self, examples: Any, labels: Any = None) -> Self:
        """Fits the scale and the threshold on labelled examples from real use, in place of the support set."""
        return self._become(self._fitted().calibrated_on(self._labelled(examples, labels)))

    def advice(self) -> dict[str, Any]:
        """The support set's held-out accuracy, confusions, duplicates, uneven classes and likely wrong labels."""
        return asdict(advise(self._fitted()))

    def evaluate(self, examples: Any, labels: Any = None, *, report: str | Path | None = None) -> dict[str, Any]:
        """What `fslfast eval --test` gives."""
        fitted = self._fitted()
        assessment = assess(fitted, fitted.embed(self._labelled(examples, labels)))
        if report is not None:
            assessment_page(fitted, assessment).write(_path(report))
        return assessment.result

    def report(self, examples: Any, path: str | Path, *, min_confidence: float | None = None) -> None:
        fitted = self._fitted()
        answers = predict(fitted, fitted.embed(read_given(examples, labelled=False)), min_confidence=min_confidence)
        prediction_page(fitted, answers).write(_path(path))

    def sort_into(
        self, examples: Any, folder: str | Path, *, min_confidence: float | None = None, parent: bool = False
    ) -> dict[str, int]:
        """Copies each image file into a folder for its label, or into `_review`."""
        fitted = self._fitted()
        queries = fitted.embed(read_given(examples, labelled=False))
        return predict(fitted, queries, min_confidence=min_confidence, parent=parent).sort_into(_path(folder))

    def embed(self, examples: Any) -> np.ndarray:
        """`[images, width]`. It needs no fit."""
        embeddings = self._embedder().embed(read_given(examples, labelled=False))
        return embeddings.take(torch.arange(len(embeddings))).numpy()

    def save_embeddings(self, images: str | Path, path: str | Path, *, dtype: str = "float32") -> None:
        """What `fslfast embed` writes. It needs no fit."""
        write_embedded(
            self._embedder(), read_with_any_labels(_path(images))[0], _path(path), dtype=dtype, overwrite=True
        )

    def save(self, path: str | Path) -> None:
        save_classifier(self._fitted(), _path(path))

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
        fitted = load_classifier(_path(path), Choices(device=device, backend=backend), method=method, backbone=backbone)
        encoder, options = fitted.embedder.encoder, fitted.head.options
        parameters: dict[str, Any] = {key: options.get(key) for key in OPTIONS}
        # So that a clone is fitted in the same way. Fine-tuning is not repeated.
        if encoder and encoder.is_run:
            parameters["model"] = encoder.model
        elif encoder:
            parameters["backbone"] = encoder.model.backbone
        if encoder and encoder.decoding:
            parameters |= {
                "pad": encoder.decoding.fit == "pad",
                "image_size": None if encoder.is_run else encoder.decoding.size,
            }
        parameters |= {"method": method or method_name(fitted.head), "seed": fitted.embedder.choices.seed}
        return cls(**parameters, unknown=fitted.unknown, device=device, backend=backend)._become(fitted)

    def export_onnx(self, path: str | Path) -> None:
        export_onnx(self._fitted(), _path(path))

    def _choices(self) -> Choices:
        options = {key: self._plain(key) for key in OPTIONS if getattr(self, key) is not None}
        shared = ("model", "backbone", "method", "image_size", "pad", "skip_broken", "seed", "device", "backend")
        return Choices(options=options, **{key: self._plain(key) for key in shared})

    def _plain(self, parameter: str) -> Any:
        """A parameter grid gives NumPy's numbers."""
        value = getattr(self, parameter)
        return value.item() if isinstance(value, np.generic) else value

    def _become(self, fitted: Fitted) -> Self:
        self.scale_, self.threshold_ = fitted.calibration.scale, fitted.threshold
        self.classes_, self._state = np.array(fitted.support.classes), fitted
        return self

    def _fitted(self) -> Fitted:
        if not hasattr(self, "_state"):
            raise NotFittedError("This FewShotClassifier has not been fitted. Call fit or load first.")
        if (share := self._plain("unknown")) != self._state.unknown:
            self._become(self._state.with_unknown(share))
        return self._state

    def _embedder(self) -> Embedder:
        return self._state.embedder if hasattr(self, "_state") else Embedder(self._choices())

    def _labelled(self, examples: Any, labels: Any) -> list[Examples]:
        return read_given(examples, labels, labelled=True, known=self._state.support.classes)

    def _queries(self, examples: Any) -> Embeddings:
        """None is skipped, or the answers would not line up with them."""
        return self._state.embedder.embed(read_given(examples, labelled=False), self._state.support, skip_broken=False)


def _path(path: str | Path) -> Path:
    return Path(path).expanduser()


def _several(given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    return [given] if isinstance(given, str | os.PathLike) or not isinstance(given, Iterable) else list(given)
