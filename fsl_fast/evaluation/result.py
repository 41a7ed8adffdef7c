"""The result of a test on episodes."""

from dataclasses import asdict, dataclass, field
from typing import Any

from fsl_fast.evaluation.metrics import with_interval
from fsl_fast.evaluation.report.notebook import MAX_NOTE, html_table, text_cell
from fsl_fast.evaluation.report.text import counted, shortened


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`: the accuracy, and the protocol that gave it. Printing it gives a summary.

    A notebook shows it as a table.

    Parameters
    ----------
    accuracy : float
        The mean accuracy over the episodes, as a fraction.
    ci95 : float
        Half the width of its 95% interval.
    calibration_error : float
        The expected calibration error of the answers' probabilities.
    auroc : float or None
        The AUROC of known against unknown classes, with `open_set`.
    way, shot : int
        The classes in an episode and the support images of each. Where episodes differ, they are the most.
    query : int
        The queries of a class, on average.
    episodes : int
        The number of episodes.
    seed : int
        The seed that drew them.
    dataset, split : str
        The data set and the split that they were drawn from.
    rotations : bool
        Whether quarter turns were added as classes.
    method : str
        The name of the method.
    options : dict
        The options of the method.
    finetune : bool
        Whether the encoder was fine-tuned in each episode.
    fit_scale : bool
        Whether the scale of the probabilities was fitted to each support set.
    backbone : str
        The name of the encoder's network.
    image_size : int or None
        The side of an image in pixels, or None for stored embeddings.
    trained_on, training_dataset : str or None
        The split and the data set that the model was trained on, or None with no run.
    accuracies : tuple of float
        The accuracy of each episode.
    min_way, min_shot : int
        The fewest classes and shots that an episode may have.
    imbalance : float or None
        The concentration of the Dirichlet distribution that the queries' classes follow.
    is_capped : bool
        Whether classes often had too few images for their shares, so that episodes were more even than that.
    transductive : bool
        Whether each answer depends on the episode's other queries.
    groups : int or None
        The number of groups that the examples were drawn from, if the images have groups.

    Examples
    --------
    >>> result = evaluate(data="glyphs", backbone="pixels", episodes=20)
    >>> result.shape, len(result.accuracies)
    ('5-way 1-shot', 20)
    """

    accuracy: float
    ci95: float
    calibration_error: float
    auroc: float | None
    way: int
    shot: int
    query: int
    episodes: int
    seed: int
    dataset: str
    split: str
    rotations: bool
    method: str
    options: dict[str, Any]
    finetune: bool
    fit_scale: bool
    backbone: str
    image_size: int | None
    trained_on: str | None
    training_dataset: str | None
    accuracies: tuple[float, ...] = field(repr=False)
    min_way: int
    min_shot: int
    imbalance: float | None
    is_capped: bool
    transductive: bool
    groups: int | None = None

    def as_json(self) -> dict[str, Any]:
        """Return what `fslfast eval --json` prints.

        Returns
        -------
        dict
            Every field but `accuracies`.

        Examples
        --------
        >>> evaluate(data="glyphs", backbone="pixels", episodes=20).as_json()["method"]
        'proto'
        """
        return {key: value for key, value in asdict(self).items() if key != "accuracies"}

    @property
    def shape(self) -> str:
        """The way and the shots in words, such as "5-way 1-shot" or "5–20-way 1-shot"."""
        return f"{_as_range(self.min_way, self.way)}-way {_as_range(self.min_shot, self.shot)}-shot"

    def __str__(self) -> str:
        return (
            f"{self._describe_accuracy()}\n"
            f"  {self._describe_episodes()}; {self._describe_model()}\n"
            f"  {self._describe_calibration()}"
        )

    def __repr__(self) -> str:
        return f"<Evaluation of {shortened(self.method, 40)}: {shortened(self._describe_accuracy(), 200)}>"

    def _repr_html_(self) -> str:
        cells = {
            "accuracy": self._accuracy_with_interval(),
            "calibration error": f"{self.calibration_error:.2%} with {self._describe_scale()}",
        }
        if self.auroc is not None:
            cells["open-set AUROC"] = f"{self.auroc:.3f}"
        cells["episodes"] = self._describe_episodes()
        cells["model"] = self._describe_model()
        rows = [[f"<b>{name}</b>", text_cell(value, MAX_NOTE)] for name, value in cells.items()]
        notes = ["± is the 95% interval of the mean over the episodes."] if self.episodes > 1 else []
        return html_table(f"{self.shape} on {self._describe_data()}", [], rows, notes=notes)

    def _describe_accuracy(self) -> str:
        return f"{self.shape} accuracy on {self._describe_data()}: {self._accuracy_with_interval()}"

    def _describe_data(self) -> str:
        dataset = "glyphs (generated, not Omniglot)" if self.dataset == "glyphs" else self.dataset
        return f"{dataset}, {self.split} split"

    def _accuracy_with_interval(self) -> str:
        accuracy = with_interval(self.accuracy, self.ci95, self.episodes, ".2%")
        if self.episodes == 1:
            accuracy += " (one episode gives no interval)"
        return accuracy

    def _describe_episodes(self) -> str:
        queries = f"{counted(self.query, 'query', 'queries')} a class"
        if self.imbalance:
            queries += f" on average, in Dirichlet({self.imbalance:g}) proportions"
        if self.is_capped:
            queries += " capped by the classes' sizes"
        if self.groups is not None:
            queries += " from other groups than the examples"
        return f"{counted(self.episodes, 'episode')}, {queries}, seed {self.seed}"

    def _describe_model(self) -> str:
        details = [name if value is True else f"{name} {value}" for name, value in self.options.items()]
        if self.finetune:
            details.append("fine-tuned")
        if self.transductive:
            details.append("transductive")
        method = f"{self.method} ({', '.join(details)})" if details else self.method

        encoder = self.backbone
        if self.image_size:
            encoder += f" at {self.image_size} px"
        elif encoder == "pixels":
            encoder = "stored embeddings"
        training = f"trained on {self.training_dataset} ({self.trained_on} split)" if self.trained_on else "no run"
        return f"{method} on {encoder}, {training}"

    def _describe_scale(self) -> str:
        return "the scale fitted to each support set" if self.fit_scale else "the method's own scale"

    def _describe_calibration(self) -> str:
        text = f"calibration error {self.calibration_error:.2%} with {self._describe_scale()}"
        if self.auroc is not None:
            text += f"; open-set AUROC {self.auroc:.3f}"
        return text


def _as_range(low: int, high: int) -> str:
    return f"{low}–{high}" if low < high else str(high)
