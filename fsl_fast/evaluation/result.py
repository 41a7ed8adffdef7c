"""The result of a test on episodes."""

from dataclasses import asdict, dataclass, field
from typing import Any

from fsl_fast.evaluation.metrics import with_interval


@dataclass(frozen=True)
class Evaluation:
    """Mean accuracy over the episodes and half the width of its 95% interval, as fractions; then the protocol."""

    accuracy: float
    ci95: float
    calibration_error: float
    auroc: float | None  # of known against unknown classes, with `open_set`
    way: int  # these two are the most, where episodes differ
    shot: int
    query: int  # a class, on average
    episodes: int
    seed: int
    dataset: str
    split: str
    rotations: bool
    method: str
    options: dict[str, Any]  # the method's
    finetune: bool
    fit_scale: bool
    backbone: str
    image_size: int | None  # None for stored embeddings
    trained_on: str | None  # the split of `training_dataset`
    training_dataset: str | None
    accuracies: tuple[float, ...] = field(repr=False)  # of each episode
    min_way: int
    min_shot: int
    imbalance: float | None  # the concentration of the Dirichlet distribution that the queries' classes follow
    is_capped: bool  # classes often had too few images for their shares, so episodes were more even than that
    transductive: bool

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "accuracies"}

    @property
    def shape(self) -> str:
        way, shot = (
            f"{low}–{high}" if low < high else high
            for low, high in ((self.min_way, self.way), (self.min_shot, self.shot))
        )
        return f"{way}-way {shot}-shot"

    def __str__(self) -> str:
        dataset = "glyphs (generated, not Omniglot)" if self.dataset == "glyphs" else self.dataset
        details = [name if value is True else f"{name} {value}" for name, value in self.options.items()]
        details += ["fine-tuned"] * self.finetune + ["transductive"] * self.transductive
        head = self.method + (f" ({', '.join(details)})" if details else "")
        encoder = self.backbone + (f" at {self.image_size} px" if self.image_size else "")
        encoder = "stored embeddings" if encoder == "pixels" else encoder
        training = f"trained on {self.training_dataset} ({self.trained_on} split)" if self.trained_on else "no run"
        scale = "the scale fitted to each support set" if self.fit_scale else "the head's own scale"
        open_set = "" if self.auroc is None else f"; open-set AUROC {self.auroc:.3f}"
        uneven = f" on average, in Dirichlet({self.imbalance:g}) proportions" if self.imbalance else ""
        uneven += " capped by the classes' sizes" * self.is_capped
        alone = " (one episode gives no interval)" * (self.episodes == 1)
        return (
            f"{self.shape} accuracy on {dataset}, {self.split} split: "
            f"{with_interval(self.accuracy, self.ci95, self.episodes, '.2%')}{alone}\n"
            f"  {self.episodes:,} episodes, {self.query} queries a class{uneven}, seed {self.seed}; "
            f"{head} on {encoder}, {training}\n"
            f"  calibration error {self.calibration_error:.2%} with {scale}{open_set}"
        )
