"""All that `FewShotClassifier` does. The commands use this class, since scikit-learn takes a second to import."""

import copy
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError, check_count, listed
from fsl_fast.classifier import answering, updating
from fsl_fast.classifier.advice import advise, held_out_answers
from fsl_fast.classifier.answering import Queries
from fsl_fast.classifier.arrays import ARRAY, check_not_a_frame
from fsl_fast.classifier.bad_parts import with_bad_parts, without_bad_parts
from fsl_fast.classifier.encoder_choice import DEFAULT_METHOD, EncoderRequest
from fsl_fast.classifier.examples import Examples
from fsl_fast.classifier.extractor import IS_A_MASK, FeatureExtractor, ImageStream
from fsl_fast.classifier.fitted import Fitted
from fsl_fast.classifier.fitting import FitRequest, default_method, fit, fit_head
from fsl_fast.classifier.inspector import Inspection
from fsl_fast.classifier.measuring import measure
from fsl_fast.classifier.overlap import check_has_groups
from fsl_fast.classifier.parameters import ClassifierParameters, as_list, parameters_of
from fsl_fast.classifier.predictions import Predictions
from fsl_fast.classifier.reading import Given, read_bad_parts, read_further, read_support, read_with
from fsl_fast.classifier.report import evaluation_page
from fsl_fast.classifier.saving import load_classifier, save_classifier
from fsl_fast.classifier.suggesting import suggestions
from fsl_fast.classifier.tasks import task_for
from fsl_fast.classifier.tasks.bad_photos import read_ignored
from fsl_fast.classifier.tasks.base import Task
from fsl_fast.classifier.turned_copies import with_turned_copies
from fsl_fast.classifier.windows import WindowStream
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.io.class_names import read_class_names
from fsl_fast.io.inventory import check_skipping_keeps_classes
from fsl_fast.io.pixel_size import PixelSize
from fsl_fast.methods import MethodSource, method_class
from fsl_fast.store.feature_set import FeatureSet, Label
from fsl_fast.training.fine_tuning import FineTuning


class BaseFewShotClassifier(ClassifierParameters):
    """A classifier from a few examples. `FewShotClassifier` describes its parameters and its attributes.

    Examples go one way. The extractor makes features of them, a `Fitted` makes scores of those, and its task puts the
    scores into answers.
    """

    _state: Fitted

    # Fitting

    def fit(
        self,
        X: Any = None,
        y: Any = None,
        *,
        groups: Any = None,
        classes: str | Path | Iterable[str] | None = None,
        good: Any = None,
        masks: Any = None,
        ignore: Any = None,
        metadata: str | Path | None = None,
        calibrate: Any = None,
        examples: Any = None,
        labels: Any = None,
    ) -> Self:
        """Encode the examples, fit the method to them, and calibrate its probabilities by cross-validation.

        Parameters
        ----------
        X, examples : path, sequence or array
            The support set. The two names mean the same.
        y, labels : sequence, optional
            A label for each example, unless the files hold them. For several labels a photo, an indicator matrix in
            which NaN is "not known", a data frame with a column for each label, or a list of labels for each example.
        groups : sequence or str, optional
            The part, patient or slide that each example shows. A group is held out whole, and counts once for a
            threshold. Text names a table's column or, with round brackets, is a regular expression that finds the
            group in a file's name, such as "(.+)_". Text applies to all later examples too.
        classes : list, text with commas, or path, optional
            Class names, with or without examples. With `masks`, they name the classes of those.
        good : path or sequence, optional
            Photos of good parts. The classifier then finds anomalies, and any examples are known bad parts, whose
            labels and masks are optional.
        masks : path or sequence, optional
            What is marked in the examples, in place of labels. It then finds regions, as `FewShotSegmenter` does.
        ignore : path, image or array, optional
            With `good`, a mask that is white where the picture is to be ignored.
        metadata : path, optional
            For a zero-shot `model`, a file with a vector for each class, in place of examples.
        calibrate : path, or several, optional
            Labelled photos from real use, to `calibrate` on.

        Returns
        -------
        self

        Examples
        --------
        >>> classifier = FewShotClassifier().fit("support")
        >>> inspector = FewShotClassifier().fit(good="good")
        >>> inspector = FewShotClassifier().fit("cracked", good="good")
        """
        examples, labels = _either(X, examples), _either(y, labels)
        inspection = Inspection(None, None if ignore is None else read_ignored(ignore), *self._limits[1:])
        unknown = self._parameter("unknown")
        inspection.check(unknown)
        bad = Examples()
        if good is not None and examples is not None:
            if groups is not None and not isinstance(groups, str):
                raise InputError("With good and bad parts, give groups as a column or a pattern, or add the bad later.")
            bad = read_bad_parts(Given(examples, labels, groups), masks, self.load_options)
            examples, labels, masks = None, None, None
        sources = [examples is not None or classes is not None, metadata is not None, good is not None]
        if sum(sources) != 1:
            raise InputError("Give examples or class names; or good photos; or for a zero-shot model metadata.")
        task, examples = task_for(examples, good, masks, multi_label=bool(self.multi_label))
        if inspection.pass_bad is not None:
            task.check_use("inspection")
            inspection.rank_among(len(bad.files))  # too few are refused before the long work
        names = [] if classes is None else read_class_names(classes, self.encoding)
        options, pixel_size = self.load_options, PixelSize.of(self._parameter("pixel_size"))
        if pixel_size:
            task.check_use("pixel size")
        if masks is not None:
            if examples is None or labels is not None or good is not None:
                raise InputError("Masks are the marks of the examples. Give the photos, and no labels.")
            labels, options, names = masks, replace(options, mark_names=tuple(names)), []
        support = Examples()
        if examples is not None:
            task, support = read_support(task, Given(examples, labels, groups), options)
        group_rule = groups if isinstance(groups, str) else None
        calibration_set = None
        if calibrate is not None:  # it is read now, so that a mistake shows before the long work
            given, known = Given(calibrate, groups=group_rule), [*support.classes, *names]
            calibration_set = read_with(task.read_calibration, given, self.load_options, known)

        tuning = FineTuning.asked(*map(self._parameter, ("finetune", "finetune_steps", "finetune_lr")))
        extractor = self._new_extractor_for(task, support)
        vectors = None if metadata is None else Path(metadata).expanduser()
        trusts = bool(self.trust_good)
        request = FitRequest(task, support, self.backend, unknown, names, vectors, tuning, trusts, inspection)
        fitted = fit(extractor, request).with_pixel_size(pixel_size)
        if bad:
            fitted = with_bad_parts(fitted, extractor.extract(bad, fitted.support))
        fitted.group_rule = group_rule
        if calibration_set is not None:
            features = extractor.extract(calibration_set, fitted.support)
            fitted = with_bad_parts(updating.calibrated_on(updating.suited_to(fitted, features), features))
        _ = fitted.calibration, fitted.threshold  # now, so that their warnings come from `fit`
        self._keep(extractor)
        return self._set_fitted(fitted)

    def with_examples(
        self,
        examples: Any = None,
        labels: Any = None,
        *,
        groups: Any = None,
        good: Any = None,
        scale: float | None = None,
    ) -> Self:
        """Return a copy that is fitted on other examples, and that shares the encoder. This one stays as it is.

        It is quick, because the cross-validation waits until it is needed. Nothing is fine-tuned.

        Parameters
        ----------
        examples : path, sequence, or what `encode` returns
            The support set.
        labels : sequence, optional
            A label for each example, unless the files hold them.
        groups : sequence or str, optional
            Each example's group, as in `fit`.
        good : path or sequence, optional
            Photos of good parts, in place of examples.
        scale : float, optional
            The `scale_` to use. No example is then held out, so nothing can be answered with "unknown".

        Returns
        -------
        FewShotClassifier

        Examples
        --------
        >>> features = classifier.encode(paths)
        >>> accuracy = classifier.with_examples(features, labels).advice()["accuracy"]
        """
        if scale is not None and not 0 < scale < math.inf:
            raise InputError(f"scale must be a positive number, not {scale}.")
        task, examples = task_for(examples, good, multi_label=bool(self.multi_label))
        task, support = read_support(task, Given(examples, labels, groups), self.load_options)
        extractor = self._new_extractor_for(task, support)
        method = extractor.request.method
        task.check_method(method_class(method or DEFAULT_METHOD))
        if self._has_extractor_of_parameters() and method in (None, self._extractor.request.method):
            extractor = copy.copy(self._current_extractor())
        request = FitRequest(task, support, self.backend, self._parameter("unknown"), trust_good=bool(self.trust_good))
        fitted = fit_head(extractor, request).with_limits(*self._limits)
        fitted.group_rule = groups if isinstance(groups, str) else None
        other = copy.copy(self)
        other._keep(extractor)
        fitted.method.eval()  # for good, as `load_encoder` leaves the encoder
        if scale is not None:
            return other._set_fitted(fitted.with_scale(scale))
        return other._set_fitted(with_turned_copies(updating.screened(fitted), extractor))

    def updated(self, examples: Any = None, labels: Any = None, *, groups: Any = None, without: Any = ()) -> Self:
        """Return a copy with a few examples more or fewer. It keeps this one's scale and threshold.

        Where `can_update_` is true, the fit is updated and not repeated, so the time hardly grows with the support set.

        Parameters
        ----------
        examples : path, sequence, or what `encode` returns, optional
            The further examples. Unlike in `add`, they are not compared with those that are there.
        labels : sequence, optional
            A label for each, unless the files hold them.
        groups : sequence or str, optional
            The group of each, as in `fit`.
        without : sequence of int, optional
            The `ids_` of the examples to drop.

        Returns
        -------
        FewShotClassifier

        Examples
        --------
        >>> classifier = classifier.updated(classifier.encode(paths[:1]), ["dent"], without=classifier.ids_[:1])
        """
        fitted, further = self._fitted, None
        if examples is not None:
            fitted, further = self._labelled_features(Given(examples, labels, groups))
            check_has_groups(further, fitted.support, "further")
        rows = fitted.support.indices_of_ids(np.asarray(without).reshape(-1).tolist())
        return copy.copy(self)._set_fitted(with_bad_parts(updating.updated(fitted, further, rows)))

    def add(
        self,
        examples: Any = None,
        labels: Any = None,
        *,
        groups: Any = None,
        classes: Any = None,
        bad: Any = None,
        masks: Any = None,
    ) -> Self:
        """Add examples of old or new classes. Only they are encoded.

        An example that is there already takes its new label, and keeps its id and its group.

        Parameters
        ----------
        examples : path, sequence or array
            The further examples.
        labels : sequence, optional
            A label for each, unless the files hold them or they are good parts. For a segmenter, their masks.
        groups : sequence or str, optional
            The group of each, old or new, as in `fit`.
        classes : list, text with commas, or path, optional
            For a segmenter, the names of the classes in these masks, old or new.
        bad : path or sequence, optional
            For an inspector, known bad parts in place of `examples`, which are good ones unless labels name defects.
        masks : path or sequence, optional
            What is marked in those, or in a segmenter's examples.

        Returns
        -------
        self

        Examples
        --------
        >>> classifier.add(["new/3.jpg"], ["scratches"])
        """
        task = self.task_
        if classes is not None:
            task.check_use("mask names")
        if bad is None and task.are_bad_parts(labels, self._fitted.support):
            bad, examples = examples, None
        if bad is not None:
            task.check_use("bad parts")
            if examples is not None:
                raise InputError("An inspector takes bad parts in another call than good ones.")
            given = read_bad_parts(Given(bad, labels, groups), masks, self.load_options, self._fitted)
            features = self._current_extractor().extract(given, self._fitted.support)
            return self._set_fitted(with_bad_parts(self._fitted, features))
        if masks is not None:
            task.check_use("masks")
            if labels is not None:
                raise InputError("Masks are the marks of the examples. Give the photos, and no labels.")
            labels = masks
        mark_names = () if classes is None else read_class_names(classes, self.encoding)
        fitted, further = self._labelled_features(Given(examples, labels, groups), mark_names=mark_names)
        names = fitted.names
        new_classes = further.classes_outside(fitted.support.classes)
        if names and new_classes:
            names = self._extractor.of_names([*names.classes, *new_classes], names.encoder)
        fitted = with_bad_parts(updating.with_further(fitted, further, names))
        return self._set_fitted(with_turned_copies(fitted, self._extractor, further))

    def remove(self, classes: Label | Iterable[Label] = (), *, examples: Any = (), ids: Any = ()) -> Self:
        """Remove whole classes, or single examples.

        Parameters
        ----------
        classes : label, or several
            Classes to remove with all their examples, or an inspector's kinds of defect.
        examples : paths, positions or a mask
            Single examples.
        ids : int, or several
            Single examples, by their `ids_`.

        Returns
        -------
        self

        Examples
        --------
        >>> classifier.remove("scratches").classes_
        array(['crazing', 'inclusion'], dtype='<U9')
        """
        unwanted = as_list(classes)
        if unwanted:
            self.task_.check_use("removing classes")
        fitted, unwanted, examples = without_bad_parts(self._fitted, unwanted, as_list(examples))
        if fitted is not self._fitted and not (unwanted or examples or as_list(ids)):
            return self._set_fitted(fitted)
        support, names = fitted.support, fitted.names
        missing = [str(label) for label in unwanted if label not in fitted.task.scored_classes(support)]
        if missing:
            raise InputError(f"These are none of the classes: {listed(missing)}.")
        support, is_kept = fitted.task.without_classes(support, unwanted)
        is_kept[support.indices_of(as_list(examples)) + support.indices_of_ids(as_list(ids))] = False
        if names:
            names = names.only(names.labels_among(unwanted) < 0)
        if is_kept.any():
            return self._set_fitted(updating.with_support(fitted, support.only(is_kept), names))
        if not names:
            raise InputError("That would remove every example.")
        return self._set_fitted(updating.with_support(fitted, names, names))

    def calibrate(self, examples: Any, labels: Any = None, *, groups: Any = None) -> Self:
        """Fit `scale_` and `threshold_` on labelled photos from real use, in place of the support set.

        Photos that the support set has, or has the group of, are left out.

        Parameters
        ----------
        examples : path, sequence or array
            The photos. They are kept, so the classifier stays calibrated on them when its examples change.
        labels : sequence, optional
            A label for each, unless the files hold them or they are good parts.
        groups : sequence or str, optional
            The group of each, as in `fit`.

        Returns
        -------
        self

        Examples
        --------
        >>> classifier.calibrate("checked").summary()["calibrated_on"]
        'real'
        """
        fitted, features = self._labelled_features(Given(examples, labels, groups), to_calibrate=True)
        fitted = with_bad_parts(updating.calibrated_on(fitted, features))
        _ = fitted.threshold  # now, for its warning
        return self._set_fitted(fitted)

    # Answering

    def predict(self, X: Any = None, *, parent: bool = False, examples: Any = None) -> np.ndarray:
        """Return each query's label.

        Parameters
        ----------
        X, examples : path, sequence or array
            The queries. One that cannot be read is an error even with `skip_broken`, so that the answers line up.
        parent : bool, default=False
            With nested class folders, whether to answer with the parent folder.

        Returns
        -------
        ndarray of shape [queries]
            None stands for no label: the photo is unknown, or it could not be read as the examples were. With several
            labels a photo, it is an indicator matrix of shape [queries, labels], in the order of `classes_`.

        Examples
        --------
        >>> classifier.predict(["new/1.jpg", "new/4.jpg"])
        array(['crazing', None], dtype=object)
        """
        self.task_.check_use("labels")
        fitted, queries = self._queries(_either(X, examples), may_skip=False)
        if parent:
            answers = answering.answer(fitted, queries, parent=True)
            classes, best = answers.classes, answers.indices[:, 0].masked_fill(answers.is_unknown, -1)
        else:
            classes, best = fitted.support.classes, answering.decisions(fitted, queries)
        labels = fitted.task.labels(best, classes, fitted.threshold, may_reject=fitted.unknown is not None)
        return _without_answers(labels, queries, None)

    def predict_proba(self, X: Any = None, *, examples: Any = None) -> np.ndarray:
        """Return each query's calibrated probabilities.

        Parameters
        ----------
        X, examples : path, sequence or array
            The queries.

        Returns
        -------
        ndarray of shape [queries, classes]
            The columns are in the order of `classes_`. A photo that could not be read as the examples were has NaN.
            With several labels a photo, each has its own probability, and a row need not add up to 1.

        Examples
        --------
        >>> classifier.predict_proba("new/3.jpg").round(2)
        array([[0., 0., 1.]])
        """
        self.task_.check_use("probabilities")
        fitted, queries = self._queries(_either(X, examples), may_skip=False)
        probabilities = fitted.task.exact_probabilities(answering.probabilities(fitted, queries))
        return _without_answers(probabilities.numpy(), queries, np.nan)

    def score_samples(self, X: Any = None, *, examples: Any = None) -> np.ndarray:
        """Return how like the examples each query is. Below `threshold_`, it is unknown or anomalous.

        Parameters
        ----------
        X, examples : path, sequence or array
            The queries.

        Returns
        -------
        ndarray of shape [queries]
            With good examples alone, it is minus the anomaly score. A photo that could not be read as the examples
            were has minus infinity, and so passes no threshold.

        Examples
        --------
        >>> anomaly_scores = -inspector.score_samples("new")
        """
        fitted, queries = self._queries(_either(X, examples), may_skip=False)
        return _without_answers(answering.similarity(fitted, queries).double().numpy(), queries, -np.inf)

    def heat_maps(self, examples: Any) -> list[np.ndarray]:
        """Return where each photo is anomalous, or what in it speaks for its class. It needs a method of patches.

        Parameters
        ----------
        examples : path or sequence
            The photos.

        Returns
        -------
        list of ndarray
            Each has its photo's height and width.

        Examples
        --------
        >>> (heat,) = inspector.heat_maps("cell.jpg")
        """
        return list(self._predictions(examples, may_skip=False).heat_maps())

    def classify(
        self, examples: Any, *, top: int = 3, min_confidence: float | None = None, parent: bool = False
    ) -> Predictions:
        """Return what `fslfast predict` gives: each answer with its path, its probability and the runners-up.

        Parameters
        ----------
        examples : path, sequence or array
            The queries.
        top : int, default=3
            How many classes to give for each.
        min_confidence : float, optional
            An answer below this probability gets the status "review".
        parent : bool, default=False
            With nested class folders, whether to answer with the parent folder.

        Returns
        -------
        Predictions

        Examples
        --------
        >>> classifier.classify("new", min_confidence=0.9).save("labels.csv")
        """
        return self._predictions(examples, top=top, min_confidence=min_confidence, parent=parent)

    def report(self, examples: Any, path: str | Path, *, min_confidence: float | None = None) -> None:
        """Classify the queries, and write a page that shows the answers.

        Parameters
        ----------
        examples : path, sequence or array
            The queries.
        path : str or Path
            The HTML file.
        min_confidence : float, optional
            An answer below this probability is marked for review.

        Examples
        --------
        >>> classifier.report("new", "labels.html")
        """
        self.classify(examples, min_confidence=min_confidence).report(path)

    def sort_into(
        self, examples: Any, folder: str | Path, *, min_confidence: float | None = None, parent: bool = False
    ) -> dict[str, int]:
        """Classify image files, and copy each into a folder for its label, or into `_review`.

        Parameters
        ----------
        examples : path or sequence
            The files.
        folder : str or Path
            The folder that gets the classes' folders.
        min_confidence : float, optional
            A photo whose answer is below this probability goes into `_review`.
        parent : bool, default=False
            With nested class folders, whether to sort by the parent folder.

        Returns
        -------
        dict
            How many photos were `sorted`, left for `review`, or `already` there.

        Examples
        --------
        >>> classifier.sort_into("new", "sorted")
        {'sorted': 3, 'review': 1, 'already': 0}
        """
        return self.classify(examples, min_confidence=min_confidence, parent=parent).sort_into(folder)

    def suggest(self, examples: Any, n: int = 20, *, support: Any = None) -> list[dict[str, Any]]:
        """Return the photos that are most worth labelling next. With no support set, they are typical ones.

        A photo that cannot be read as the examples were is never picked.

        Parameters
        ----------
        examples : path, sequence or array
            The photos to choose from.
        n : int, default=20
            How many to pick.
        support : path, or several, optional
            Labelled photos, which are fitted first. Unlike in `fit`, one class is enough.

        Returns
        -------
        list of dict
            Each pick's `path`, `index` and `reason`, and the guessed `label` with its `probability`.

        Examples
        --------
        >>> [pick["path"] for pick in classifier.suggest("new", 2)]
        ['new/4.jpg', 'new/3.jpg']
        """
        check_count("n", n)
        seed = self._parameter("seed")
        given = Examples()
        if support is not None:
            task, support = task_for(support, multi_label=bool(self.multi_label))
            _, given = read_support(task, Given(support), self.load_options)
        if len(given.classes) > 1:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The probabilities are a guess")  # only their order counts
                self.fit(given)
        elif given or not hasattr(self, "_state"):
            extractor = self._plain_extractor()
            photos = extractor.extract(self._read(examples, labelled=False), layers=True, allows_losses=True)
            labelled = extractor.extract(given, photos) if given else None
            return suggestions(photos, n, labelled, seed=seed, backend=self.backend)

        fitted, queries = self._queries(examples)
        guesses = None
        if len(fitted.support.classes) > 1:  # the only class would be certain for any photo
            guesses = fitted.task.guesses(fitted, answering.probabilities(fitted, queries))
        labelled = fitted.support if fitted.has_examples else None
        return suggestions(queries.collected(), n, labelled, guesses, seed=seed, backend=self.backend)

    # Measuring

    def score(
        self, X: Any = None, y: Any = None, sample_weight: Any = None, *, examples: Any = None, labels: Any = None
    ) -> float:
        """Return the accuracy. "Unknown" is right for a label that is none of the classes, and wrong otherwise.

        As in scikit-learn, every example counts. `evaluate` leaves out those that the support set has. With several
        labels a photo, an example is right only if all its labels are.

        Parameters
        ----------
        X, examples : path, sequence or array
            The test set.
        y, labels : sequence, optional
            A label for each example, unless the files hold them.
        sample_weight : array of shape [examples], optional
            How much each counts.

        Returns
        -------
        float

        Examples
        --------
        >>> classifier.score("test")
        1.0
        """
        self.task_.check_use("labels")
        test = self._read_test(Given(_either(X, examples), _either(y, labels)))
        fitted, queries = self._queries(test, may_skip=sample_weight is None, allows_losses=False)
        best = answering.decisions(fitted, queries)
        check_skipping_keeps_classes(test.classes, queries.collected().classes)
        is_right = fitted.task.are_right(best, fitted.task.targets(queries.collected(), fitted.support))
        return float(np.average(is_right.numpy(), weights=sample_weight))

    def evaluate(
        self,
        examples: Any,
        labels: Any = None,
        *,
        groups: Any = None,
        report: str | Path | None = None,
        good_class: Label | Iterable[Label] = (),
    ) -> dict[str, Any]:
        """Measure the classifier on a labelled test set, as `fslfast eval --test` does.

        Examples that the support set or the calibration set has, or has the group of, are left out.

        Parameters
        ----------
        examples : path, sequence or array
            The test set.
        labels : sequence, optional
            A label for each example, unless the files hold them. For a segmenter, their masks.
        groups : sequence or str, optional
            Each example's group, as in `fit`.
        report : str or Path, optional
            An HTML page to write.
        good_class : label, or several, optional
            For an inspector, the test's classes of good parts. By default their names tell.

        Returns
        -------
        dict
            The `accuracy` with its interval, each class's `recall`, the `confusions` and the `calibration_error`. With
            good examples alone, the `auroc`, and the shares of parts that are turned away. `also_in_support`,
            `group_in_support` and `also_in_calibration` count the test examples that were left out.

        Examples
        --------
        >>> classifier.evaluate("test")["recall"]
        {'crazing': 1.0, 'inclusion': 1.0, 'scratches': 1.0}
        """
        test = self._read_test(Given(examples, labels, groups))
        good_classes = [str(label) for label in as_list(good_class)]
        if good_classes:
            self.task_.check_use("good class")
        if not set(good_classes) <= set(map(str, test.classes)):
            raise InputError(
                f"--good-class must be among the test's classes: {listed(sorted(map(str, test.classes)))}."
            )
        fitted, queries = self._queries(test, allows_losses=False)
        answers = answering.answer(fitted, self._in_windows(queries))
        check_skipping_keeps_classes(test.classes, answers.queries.classes)
        answers, result = measure(fitted, answers, good_classes)
        if report is not None:
            evaluation_page(fitted, answers, result).write(Path(report).expanduser())
        return result.metrics | fitted.summary()

    def summary(self) -> dict[str, Any]:
        """Return its task, classes, encoder, method and calibration.

        Examples
        --------
        >>> classifier.summary()["method"]
        'lda'
        """
        return self._fitted.summary()

    def advice(self) -> dict[str, Any]:
        """Return what the support set shows of itself.

        Returns
        -------
        dict
            Its held-out `accuracy`, its `confusions`, `duplicates` and `uneven` classes, and the `suspects` that are
            likely to be mislabelled. For an inspector, `left_out` names the photos that would have misled it.

        Examples
        --------
        >>> classifier.advice()["accuracy"]
        1.0
        """
        return advise(self._fitted)

    def held_out_answers(self) -> list[dict[str, Any]]:
        """Return the answers to the support examples, each from a fit that has not seen it.

        Returns
        -------
        list of dict
            An example's `index`, the best `label` with its `probability`, the `own_probability` of its true label, and
            the `margin` of that one's log-probability, which is 0 if it leads. A large support set gives a sample.

        Examples
        --------
        >>> [answer["index"] for answer in classifier.held_out_answers() if answer["margin"] < 0]
        []
        """
        return held_out_answers(self._fitted)

    # Files

    def save(self, path: str | Path) -> None:
        """Write the classifier with its encoder as one file, and replace one that exists.

        Parameters
        ----------
        path : str or Path
            The file.

        Examples
        --------
        >>> classifier.save("steel.fsl")
        """
        fitted = self._fitted
        save_classifier(self._loaded_encoder(), fitted, Path(path).expanduser())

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
        """Read a classifier that `save` or `fslfast fit` wrote. Nothing is downloaded, and no code in it runs.

        Parameters
        ----------
        path : str or Path
            The file.
        method : class or "FILE.py:Class", optional
            The method, if it was your own.
        backbone : nn.Module, optional
            The backbone, if it was your own.
        device, backend : str, default="auto"
            Where and how to compute.
        precision : str, optional
            The encoder's precision. The default is the one that it was fitted with, if that can run here.

        Returns
        -------
        FewShotClassifier

        Examples
        --------
        >>> FewShotClassifier.load("steel.fsl").predict("new")
        """
        path = Path(path).expanduser()
        encoder, fitted = load_classifier(path, method, backbone, choose_device(device), backend, precision)
        parameters = parameters_of(encoder, fitted)
        if method:
            parameters["method"] = method
        classifier = cls(**parameters, device=device, backend=backend)
        asked = classifier._new_extractor().request  # its encoder is the file's, and so need not be checked
        request = EncoderRequest(seed=asked.seed, device=device, method=asked.method, options=asked.options)
        classifier._keep(FeatureExtractor(request, encoder))
        return classifier._set_fitted(fitted)

    def export_onnx(self, path: str | Path) -> dict[str, Any]:
        """Write the classifier as one ONNX graph, which takes 8-bit RGB photos of any height and width.

        The graph is first run beside the classifier, which needs onnxruntime. If the two disagree, nothing is written.

        Parameters
        ----------
        path : str or Path
            The file.

        Returns
        -------
        dict
            The graph's `input` with its `dtype` and `shape`, its `outputs`, `classes`, `threshold` and `opset`, and the
            largest `difference` that the check found.

        Examples
        --------
        >>> classifier.export_onnx("steel.onnx")["outputs"]
        ['probabilities', 'unknown', 'score']
        """
        from fsl_fast.classifier.onnx_export import export_onnx  # importing onnx would slow every other job

        fitted = self._fitted
        return export_onnx(self._loaded_encoder(), fitted, Path(path).expanduser())

    # What has been fitted

    @property
    def task_(self) -> Task:
        """What it is for. Its `name` is "classification", "anomaly detection", "segmentation", or the like."""
        return self._fitted.task

    @property
    def scale_(self) -> float:
        """The factor on the method's log-probabilities."""
        return float(self._fitted.calibration.scale)

    @property
    def threshold_(self) -> float:
        """The value of `score_samples` below which a query is turned away, or minus infinity."""
        return self._fitted.threshold

    @property
    def thresholds_(self) -> np.ndarray | None:
        """With several labels a photo, the probability from which each is given, in the order of `classes_`."""
        thresholds = self.task_.thresholds(self._fitted)
        return None if thresholds is None else np.array(list(thresholds.values()))

    @property
    def n_features_in_(self) -> int:
        """The width of the embeddings that it takes."""
        support, encoder = self._fitted.support, self._extractor.encoder
        return encoder.image_shape[0] if encoder and not encoder.decoding else support.width

    @property
    def ids_(self) -> np.ndarray:
        """The ids of the support examples, in their order. An example keeps its id, and none is given twice."""
        return self._fitted.support.ids.numpy().copy()

    @property
    def groups_(self) -> np.ndarray:
        """The groups of the support examples as text, in their order. It is empty for an example that has none."""
        return self._fitted.support.group_names.copy()

    @property
    def can_update_(self) -> bool:
        """Whether `updated` is quick however many examples there are, as it is with `lda` on the default encoder."""
        return self._fitted.can_update

    @property
    def has_heat_maps_(self) -> bool:
        """Whether its method compares patches, and so can say where in a photo its answer comes from."""
        return self._fitted.support.has_patches

    @property
    def _fitted(self) -> Fitted:
        if not hasattr(self, "_state"):
            from sklearn.exceptions import NotFittedError

            raise NotFittedError("This FewShotClassifier has not been fitted. Call fit or load first.")
        inspection = self._state.inspection
        if self._limits != (self._state.unknown, inspection.pass_bad, inspection.anomaly_threshold):
            self._state = self._state.with_limits(*self._limits)  # they may be changed after the fit
        pixel_size = PixelSize.of(self._parameter("pixel_size"))
        if pixel_size != self._state.pixel_size:  # and so may this
            self._state = self._state.with_pixel_size(pixel_size)
        return self._state

    @property
    def _limits(self) -> tuple[float | None, float | None, float | None]:
        """The three parameters that can set the threshold."""
        return self._parameter("unknown"), self._parameter("pass_bad"), self._parameter("anomaly_threshold")

    def _new_extractor_for(self, task: Task, examples: Examples) -> FeatureExtractor:
        method = self._parameter("method") or default_method(task, self.model, examples)
        return self._new_extractor(method=method, fine_patches=task.needs_fine_patches)

    def _loaded_encoder(self) -> Encoder | None:
        """Return the encoder. A fit on cached or stored features has not needed it, so it may be loaded now."""
        if not hasattr(self, "_state"):
            return super()._loaded_encoder()
        return self._current_extractor().encoder_of(self._state.support)

    def _set_fitted(self, fitted: Fitted) -> Self:
        self.classes_ = np.array(fitted.classes)
        self._state = fitted
        return self

    def _predictions(self, examples: Any, *, may_skip: bool = True, **settings: Any) -> Predictions:
        fitted, queries = self._queries(examples, may_skip=may_skip)
        return Predictions(fitted, answering.answer(fitted, self._in_windows(queries), **settings), self.progress)

    def _in_windows(self, queries: Queries) -> Queries:
        """Return the queries with the large ones cut into windows, if their pixels get answers."""
        encoder = self._extractor.encoder
        if encoder and encoder.gives_pixels and isinstance(queries, ImageStream):
            return WindowStream(queries, encoder, self._state.support, self.progress)
        return queries

    def _queries(self, examples: Any, *, may_skip: bool = True, allows_losses: bool = True) -> tuple[Fitted, Queries]:
        """Return the queries' features, with the fitted classifier that takes them.

        A photo that cannot be read as the examples were is refused where it would sway a figure or another's answer.
        """
        fitted = self._fitted
        given = self._checked(self._read(examples, labelled=False))
        allows_losses = allows_losses and not fitted.method.transductive
        masks = [file.path for file in given.files if file.is_mask]
        if masks and not allows_losses:
            raise InputError(IS_A_MASK.format(masks[0]))
        extractor = self._current_extractor()
        queries = extractor.queries(given, fitted.support, may_skip=may_skip, allows_losses=allows_losses)
        return updating.suited_to(fitted, queries), queries

    def _read_test(self, given: Given) -> Examples:
        return read_further(self._fitted, self.task_.read_test, given, self.load_options)

    def _labelled_features(
        self, given: Given, to_calibrate: bool = False, mark_names: Sequence[str] = ()
    ) -> tuple[Fitted, FeatureSet]:
        """Return the features of examples that are to be kept, with the fitted classifier that takes them."""
        fitted = self._fitted
        reader = fitted.task.read_calibration if to_calibrate else fitted.task.read_examples
        options = replace(self.load_options, mark_names=tuple(mark_names))
        examples = self._checked(read_further(fitted, reader, given, options))
        features = self._current_extractor().extract(examples, fitted.support)
        if not to_calibrate:  # a calibration needs no class in particular
            check_skipping_keeps_classes(examples.classes, [*features.classes, *fitted.support.classes])
        return updating.suited_to(fitted, features).with_trust(bool(self.trust_good)), features

    def _checked(self, examples: Examples) -> Examples:
        """Refuse an array of another width, in the words that scikit-learn's users know, or a grey image."""
        support = self._fitted.support
        takes_images = support.encoder is not None and support.encoder.decoding is not None
        for features in examples.stored:
            if features.source == ARRAY and takes_images:
                check_not_a_frame(features, support)
            if features.source == ARRAY and features.width != self.n_features_in_:
                raise InputError(
                    f"The widths differ: X has {features.width} features, "
                    f"but {type(self).__name__} is expecting {self.n_features_in_} features as input."
                )
        return examples


def _without_answers(values: np.ndarray, queries: Queries, missing: float | None) -> np.ndarray:
    """Return the values with `missing` for each query that could not be read as the examples were."""
    rows = list(queries.collected().losses)
    if not rows:
        return values
    if missing is None:
        values = values.astype(object)
    values[rows] = missing
    return values


def _either(positional: Any, named: Any) -> Any:
    if positional is not None and named is not None:
        raise TypeError("X is another name of examples, and y of labels. Give each once.")
    return named if positional is None else positional
