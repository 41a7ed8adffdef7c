"""What every task defines."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.answers import Answers, HeatMap
from fsl_fast.classifier.examples import Examples
from fsl_fast.classifier.inspector import Inspection, Inspector
from fsl_fast.evaluation.report.findings import Finding
from fsl_fast.evaluation.report.page import Measured, Query
from fsl_fast.inference.calibration import Calibration, Prior
from fsl_fast.inference.defects import KnownDefects
from fsl_fast.inference.folds import Folds, calibration_sample
from fsl_fast.inference.regions import RegionFinder
from fsl_fast.inference.suggestions import Doubt
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.methods.base import Method
from fsl_fast.methods.scores import HeldOut, Scores
from fsl_fast.store.feature_set import FeatureSet, Label

UNREADABLE = "unreadable"  # the status of a photo that could not be read as the examples were
TRANSDUCTIVE = "The method is transductive: each answer depends on the other queries."

# What a user may ask of a classifier, and some task has no use for.
Use: TypeAlias = Literal[
    "unknown",
    "names",
    "fine-tuning",
    "scale",
    "parent",
    "labels",
    "probabilities",
    "masks",
    "test masks",
    "mask names",
    "good parts",
    "bad parts",
    "good class",
    "inspection",
    "pixel size",
    "removing classes",
]
WHOLE_PHOTOS = "This classifier labels whole photos, and has no use for masks. Fit a new one with --masks."
NOT_A_SEGMENTER: Mapping[Use, str] = {
    "masks": WHOLE_PHOTOS,
    "test masks": WHOLE_PHOTOS,
    "mask names": "Here, classes name the classes of masks, and this classifier has none. Leave them out.",
}
NOT_AN_INSPECTOR: Mapping[Use, str] = {
    "good parts": "An inspector takes more examples as --good, and any other classifier as a support set.",
    "bad parts": "Bad parts are for an inspector. Fit one on good parts first.",
    "good class": "--good-class is for the test of an inspector. Leave it out.",
    "inspection": "--pass-bad, --anomaly-threshold and --ignore are for an inspector. Give --good.",
}


class Fit(Protocol):
    """What a task sees of a `Fitted`. The properties may be costly, and are computed when they are first read."""

    support: FeatureSet
    calibration_set: FeatureSet | None
    inspection: Inspection
    unknown: float | None
    device: torch.device
    seed: int

    @property
    def folds(self) -> Folds: ...

    @property
    def held_out(self) -> HeldOut: ...

    @property
    def on_calibration_set(self) -> HeldOut | None: ...

    @property
    def calibration(self) -> Calibration: ...

    @property
    def defects(self) -> KnownDefects | None: ...

    @property
    def share(self) -> float | None: ...

    @property
    def threshold(self) -> float: ...


class Guesses(NamedTuple):
    """What a classifier makes of photos that have no labels yet."""

    doubt: Doubt
    label_of: Callable[[int], str]  # by the photo's index
    probabilities: Tensor  # of those answers


class Table(NamedTuple):
    """What a terminal shows."""

    header: list[str]
    rows: list[list[str]]
    number_column: int  # which is aligned to the right


class Measurement(NamedTuple):
    metrics: dict[str, Any]
    measured: Measured | None = None  # for the report's charts
    is_wrong: Tensor | None = None  # of each query, where its label alone cannot tell
    by_class: Sequence[str] = ()  # lines for a report that has no charts


class Task(ABC):
    """What a classifier is for. It turns scores into answers, columns, metrics and the outputs of a graph.

    A task has no state. No other code asks which one it is. Where a method has a body here, that suits one class a
    photo.
    """

    name: ClassVar[str]
    default_method: ClassVar[str | None] = None  # None leaves the choice to the encoder
    default_shares: ClassVar[Sequence[float]] = ()  # of known queries to turn away: the first with enough examples
    takes_embeddings: ClassVar[bool] = False  # for which it then leaves the choice of a method to the encoder
    needs_fine_patches: ClassVar[bool] = False
    # The CSV files of its answers: what each has a row for, and what its name adds to the one that was asked for.
    table_suffixes: ClassVar[Mapping[str, str]] = {"photos": ""}
    takes_turned_copies: ClassVar[bool] = False  # of its examples, where those lie at any angle
    keeps_calibration: ClassVar[bool] = True  # when it is updated with a few examples more or fewer
    refits_for_graph: ClassVar[bool] = True  # in float32, where its examples were encoded in fewer bits
    support_keyword: ClassVar[str] = "examples"  # by which `add` takes what a command gets as a support set
    pictures: ClassVar[str] = "heat maps"  # what `save_maps` writes
    parameters: ClassVar[Mapping[str, Any]] = {}  # with which a new classifier is sure to have this task too
    refusals: ClassVar[Mapping[Use, str]] = {  # each with its message
        **NOT_A_SEGMENTER,
        **NOT_AN_INSPECTOR,
        "pixel size": "--pixel-size is for the areas of regions, which come with --masks or --good.",
    }

    def check_use(self, use: Use) -> None:
        """Refuse what the task has no use for."""
        if use in self.refusals:
            raise InputError(self.refusals[use])

    # Fitting

    @abstractmethod
    def read_examples(self, given: Any, labels: Any, options: LoadOptions, classes: Sequence[Label] = ()) -> Examples:
        """Read support or calibration examples, for a classifier that has those classes so far."""

    def read_calibration(self, given: Any, labels: Any, options: LoadOptions, classes: Sequence[Label]) -> Examples:
        """Read calibration examples, which a task may take from another part of a set than the support."""
        return self.read_examples(given, labels, options, classes)

    @abstractmethod
    def check_method(self, method: type[Method]) -> None:
        """Refuse a method that does not suit the task."""

    def check_classes(self, classes: Sequence[Label], unknown: float | None) -> None:  # noqa: B027
        """Refuse a number of classes that does not suit the task."""

    def check_support(self, support: FeatureSet) -> None:  # noqa: B027
        """Refuse examples from which it can learn nothing."""

    def classes(self, support: FeatureSet) -> Sequence[Label]:
        """Return what it tells apart."""
        return support.classes

    def scored_classes(self, support: FeatureSet) -> Sequence[Label]:
        """Return the classes for which a photo as a whole gets a probability."""
        return support.classes

    def way(self, support: FeatureSet) -> int:
        """Return how many classes one head tells apart."""
        return len(support.classes)

    def head_method(self, method: Method, support: FeatureSet) -> Method:
        """Return the method that fits the head, given the one that the user chose."""
        return method

    def stratified(self, support: FeatureSet) -> FeatureSet:
        """Return the support set with the classes that each fold is to have its share of."""
        return support

    def are_bad_parts(self, labels: Any, support: FeatureSet) -> bool:
        """Return whether further examples with these labels are known bad parts."""
        return False

    def without_classes(self, support: FeatureSet, unwanted: Sequence[Label]) -> tuple[FeatureSet, Tensor]:
        """Return the support set for a classifier that is to lose these classes, and which of its rows stay."""
        return support, torch.tensor([label not in unwanted for label in support.classes])[support.labels]

    def misleading_examples(self, support: FeatureSet, device: torch.device, backend: str) -> dict[int, str]:
        """Return the rows of the support set that must be left out, each with the reason."""
        return {}

    def misleading_calibration(
        self, photos: FeatureSet, support: FeatureSet, device: torch.device, backend: str
    ) -> dict[int, str]:
        """Return the rows of a calibration set that must be left out, each with the reason."""
        return {}

    # Calibrating

    def counts_for_calibration(self, examples: FeatureSet, support: FeatureSet) -> Tensor:
        """Return which examples of a calibration set count. Those of a class that the support set lacks do not."""
        return examples.labels_among(support.classes) >= 0

    def score_calibration_set(self, fit: Fit, examples: FeatureSet, score: Callable[[Tensor], Scores]) -> HeldOut:
        """Return the answers to a calibration set. `score` takes the indices of some of its examples."""
        classes = fit.support.classes
        targets = examples.labels_among(classes)
        rows = self.counts_for_calibration(examples, fit.support).nonzero()[:, 0]
        indices = calibration_sample(rows, len(classes), fit.seed)
        if not len(indices):  # their classes have been removed
            return HeldOut.empty(len(classes), fit.device)
        scores = score(indices)
        assert scores.similarity is not None
        return HeldOut(indices, targets[indices].to(fit.device), scores.log_probs[None], scores.similarity[None])

    def calibrate(self, fit: Fit, prior: Prior) -> Calibration:
        """Fit the probabilities to the calibration set or, if there is none, to the held-out examples."""
        if fit.on_calibration_set is not None:
            groups = fit.calibration_set.group_firsts if fit.calibration_set else None
            return Calibration.of(fit.on_calibration_set, prior, "real", groups=groups)
        return Calibration.of(fit.held_out, prior, originals=fit.folds.originals, groups=fit.folds.groups)

    def threshold(self, calibration: Calibration, share: float) -> float:
        """Return the similarity below which a query is turned away, and warn if there can be none."""
        return -math.inf

    def thresholds(self, fit: Fit) -> dict[str, float] | None:
        """Return the probability from which each class is given, if each has its own."""
        return None

    def inspector(self, fit: Fit) -> Inspector | None:
        """Return what judges the head's scores before they become answers, if anything does."""
        return None

    # Advising

    def unusual(self, held_out: HeldOut) -> list[tuple[int, float]]:
        """Return the examples that may not belong, the worst first, each with its anomaly score."""
        return []

    def held_out_figures(self, held_out: HeldOut, support: FeatureSet) -> dict[str, Any]:
        """Return the keys that it adds to the advice, or fills in otherwise."""
        return {}

    @abstractmethod
    def describe_held_out(self, advice: Mapping[str, Any]) -> list[str]:
        """Return how well it answers its held-out examples, in sentences."""

    def held_out_answers(self, held_out: HeldOut, support: FeatureSet) -> list[dict[str, Any]] | None:
        """Return the answers to the held-out examples, or None if the best class of each is its answer."""
        return None

    # Answering

    def decision_rule(self, fit: Fit) -> Callable[[Scores], Tensor]:
        """Return the function from scores to what `labels` takes: each query's class, or −1 if it is turned away."""
        threshold = fit.threshold  # the best class needs no calibration, and so a quick fit stays quick

        def best(scores: Scores) -> Tensor:
            indices = scores.log_probs.argmax(1)
            return indices if scores.similarity is None else indices.masked_fill(scores.similarity < threshold, -1)

        return best

    def classes_to_keep(self, top: int, num_classes: int) -> int:
        """Return how many probabilities an answer keeps, if the `top` best are asked for."""
        return min(top, num_classes)

    def sureness(self, answers: Answers) -> Tensor:
        """Return the probability of each answer."""
        return answers.probabilities[:, 0]

    def is_unsure(self, answers: Answers) -> Tensor:
        return self.sureness(answers) < answers.min_confidence

    def guesses(self, fit: Fit, probabilities: Tensor) -> Guesses:
        """Return the answers by which photos are suggested for labelling."""
        classes = fit.support.classes
        values, best = probabilities.max(1)
        return Guesses(Doubt.of(probabilities, fit.support.counts), lambda row: str(classes[int(best[row])]), values)

    def exact_probabilities(self, probabilities: Tensor) -> Tensor:
        """Return what `predict_proba` gives: in float64, and adding up to 1 in that."""
        probabilities = probabilities.double()
        return probabilities.div_(probabilities.sum(1, keepdim=True))

    def labels_of(self, record: Mapping[str, Any]) -> list[Any]:
        """Return the labels under which a query is counted."""
        return [record["label"]]

    def folders_for(self, record: Mapping[str, Any]) -> list[Any]:
        """Return the folders into which a query is sorted."""
        return self.labels_of(record)

    def region_finder(self, fit: Fit) -> RegionFinder | None:
        """Return what makes regions of a head's `pixels`, if it gives any."""
        return None

    def table_paths(self, path: Path) -> dict[str, Path]:
        """Return the files that its answers go to, if `path` is asked for, by what each has a row for."""
        if path.suffix.lower() != ".csv":
            return {"photos": path}
        return {rows: path.with_stem(path.stem + suffix) for rows, suffix in self.table_suffixes.items()}

    @abstractmethod
    def labels(self, best: Tensor, classes: Sequence[Label], threshold: float, *, may_reject: bool) -> np.ndarray:
        """Return what `predict` gives for these indices of classes, in which −1 means "turned away"."""

    @abstractmethod
    def records(self, answers: Answers) -> Iterator[dict[str, Any]]:
        """Yield each query's answer as JSON."""

    @abstractmethod
    def columns(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Return a record's cells in a CSV file, by their headings."""

    @abstractmethod
    def table(self, records: Sequence[Mapping[str, Any]], classes: Sequence[Label]) -> Table:
        """Return the answers as a terminal shows them."""

    def findings(self, answers: Answers, rows: Tensor, is_answered: Tensor) -> list[Finding] | None:
        """Return what was found in those of these rows that have an answer, or None if their `labels` say it."""
        return None

    @abstractmethod
    def card(self, card: Query, record: Mapping[str, Any], classes: Sequence[Label]) -> Query:
        """Return a query's card in the report, with its answer filled in."""

    def colour_scale(self, calibration: Calibration, heat: HeatMap) -> tuple[float, float] | None:
        """Return the values that a heat map shows as cold and as hot, or None for the map's own."""
        return None

    @abstractmethod
    def graph_outputs(self, probabilities: Tensor, similarity: Tensor, fit: Fit) -> dict[str, Tensor]:
        """Return the outputs of an exported graph, by name."""

    # Testing

    @abstractmethod
    def read_test(self, given: Any, labels: Any, options: LoadOptions, classes: Sequence[Label]) -> Examples:
        """Read a labelled test set."""

    @abstractmethod
    def targets(self, test: FeatureSet, support: FeatureSet) -> Tensor:
        """Return each test example's right answer, as `labels` takes it."""

    def are_right(self, best: Tensor, targets: Tensor) -> Tensor:
        """Return whether each test example has got its right answer."""
        return best == targets

    @abstractmethod
    def evaluate(self, answers: Answers, support: FeatureSet, share: float | None) -> Measurement:
        """Measure the answers to a labelled test set."""

    def headline(self, result: Mapping[str, Any], right: int, total: int) -> str:
        """Return the first sentence of a test's report."""
        return f"{right:,} of {total:,} got the right answer: {right / total:.1%}."

    @abstractmethod
    def test_table(self, result: Mapping[str, Any]) -> Table:
        """Return a test's result for each class."""

    @abstractmethod
    def describe_test(self, result: Mapping[str, Any]) -> list[str]:
        """Return a test's result in sentences."""

    # Describing

    def summary(self, threshold: float) -> dict[str, Any]:
        """Return the keys that it adds to a classifier's summary."""
        return {}

    def describe(self, summary: Mapping[str, Any]) -> list[str]:
        """Return what a user must know to read its answers, in sentences."""
        return []

    @abstractmethod
    def describe_support(self, support: FeatureSet) -> str:
        """Return a phrase such as "25 examples of 5 classes"."""

    @abstractmethod
    def describe_classifier(self, classes: Sequence[Label]) -> str:
        """Return a phrase such as "5 classes"."""

    @abstractmethod
    def describe_counts(self, statuses: Mapping[str, int]) -> str:
        """Return a phrase that says how many answers need a look, from the number of each status."""
