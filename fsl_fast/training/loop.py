"""The training loop that every method shares."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from fsl_fast._utils.errors import DivergedError, StoppedError
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast.datasets.evaluation_sampler import EvaluationSampler
from fsl_fast.inference.episodes import EmbeddedEpisodes
from fsl_fast.methods.models import stored_weights
from fsl_fast.training.graph import graphed
from fsl_fast.training.run_writer import RunWriter
from fsl_fast.training.step import Step
from fsl_fast.training.untrained import untrained_accuracy

REPORT_EVERY = 25  # steps; only then does the host wait for the device
VALIDATE_EVERY = 1000  # steps, and after the last
VALIDATE_FROZEN_EVERY = 100  # a small head overfits sooner
VALIDATION_EPISODES = 500
MIN_PAUSE = 5.0  # seconds between checkpoints
PAUSE_PER_SAVE = 50  # the pause is also at least this many times as long as the last save took


@dataclass(frozen=True)
class Progress:
    """A report on a training, as `train` gives it to `progress`. It is also one line of metrics.jsonl.

    Attributes
    ----------
    step : int
        The number of steps that have been taken.
    episodes : int
        The number of steps of the whole training.
    images : int
        The number of images that all the processes have trained on so far.
    seconds : float
        The time spent training so far, including that before a resumption.
    lr : float
        The learning rate of the latest step.
    loss : float
        The mean loss since the last report.
    accuracy : float
        The accuracy on one episode of the training classes, from 0 to 1.
    val_accuracy : float or None
        The accuracy on episodes of the validation classes, if they were scored at this step.
    val_way : int or None
        The number of classes in a validation episode. It is None if the training has no validation.
    val_shot : int or None
        The number of support images of each class in a validation episode, likewise.
    resumed_from : int or None
        The step from which this call resumed the run, if it did.
    parts : dict of str to float
        If the method's loss has named parts, the mean of each since the last report.
    untrained_val_accuracy : float or None
        Beside `val_accuracy`, the accuracy on those episodes of plain prototypes on the encoder as it was at the start.

    Examples
    --------
    >>> from fsl_fast import train
    >>> reports = []
    >>> model = train("proto", "glyphs", way=5, episodes=30, progress=reports.append)
    >>> [report.step for report in reports]
    [25, 30]
    """

    step: int
    episodes: int
    images: int
    seconds: float
    lr: float
    loss: float
    accuracy: float
    val_accuracy: float | None
    val_way: int | None
    val_shot: int | None = None
    resumed_from: int | None = None
    parts: dict[str, float] = field(default_factory=dict)
    untrained_val_accuracy: float | None = None


@dataclass
class Loop:
    """The loop that repeats the step. Between steps it reports, validates, saves checkpoints and stops on request."""

    step: Step
    first_weights: dict[str, Tensor]  # for those of a frozen encoder, which the step's model may lack
    validation: EvaluationSampler | None
    writer: RunWriter | None  # of a group, only the main process has one
    checkpoint_every: int | None  # steps; None goes by the clock
    progress: Callable[[Progress], None] | None
    stop: Callable[[], bool] | None

    def __post_init__(self) -> None:
        self._done = 0  # steps
        self._seconds = 0.0  # that were spent before the run was resumed
        self._losses = torch.zeros((), device=self.step.device)  # summed since the last report
        self._resumed_from: int | None = None
        self._untrained_accuracy: float | None = None
        self._next_save = 0.0
        self.reports: list[dict[str, Any]] = []

    def restore(self, tensors: dict[str, Tensor], position: dict[str, Any]) -> None:
        """Go to a checkpoint's step. Episodes, the schedule and random numbers all follow from its number."""
        self._done = self._resumed_from = position["step"]
        self._seconds = position["seconds"]
        self._losses.fill_(position["losses"])
        self._untrained_accuracy = position.get("untrained_val_accuracy")  # an older checkpoint has none
        self.step.restore(self._done, tensors)

    def run(self, *, cuda_graph: bool) -> Progress:
        """Take all the steps that are left, and return the report of the last."""
        step = self.step
        if self.validation is not None and not self._done:
            with self._seeded():
                count = self._validation_episodes
                self._untrained_accuracy = untrained_accuracy(step.model, self.validation, count, step.group)
        started = time.perf_counter() - self._seconds
        with self._seeded():
            advance = graphed(step) if cuda_graph else step
        while True:
            with self._seeded():
                self._losses += advance()
                self._done += 1
                is_last = self._done == step.recipe.episodes
                is_time_to_report = is_last or self._done % REPORT_EVERY == 0
                report = self._report(started) if is_time_to_report else None
            if report:
                self._publish(report)
                if is_last:
                    return report
            is_asked_to_stop = self.stop is not None and bool(self.stop())
            must_stop, must_save = step.group.any(is_asked_to_stop, self._is_time_to_save())
            if must_stop or must_save:
                with self._seeded():
                    self._save(time.perf_counter() - started)
            if must_stop:
                step.group.any(False)  # a barrier: nobody leaves before the main process has saved
                raise StoppedError(f"Stopped at step {self._done} of {step.recipe.episodes}.")

    def _seeded(self) -> AbstractContextManager:
        """Seed PyTorch's generators for one step only, so that other threads get their turn at them."""
        return seeded_torch(self.step.sampler.seed, self.step.device, f"step {self._done}", self.step.group.rank)

    def _report(self, started: float) -> Progress:
        """Measure the training, and start new sums of the loss."""
        step = self.step
        steps_since_report = (self._done - 1) % REPORT_EVERY + 1
        loss = self._checked_losses() / steps_since_report
        self._losses.zero_()
        parts = {name: float(total / count) for name, (total, count) in step.parts.items() if count}
        for total_and_count in step.parts.values():
            total_and_count.zero_()
        val_accuracy = self._validate()
        return Progress(
            step=self._done,
            episodes=step.recipe.episodes,
            images=self._done * step.recipe.images_a_step * step.group.size,
            seconds=time.perf_counter() - started,
            lr=step.lr.item(),
            loss=loss,
            accuracy=step.accuracy(),
            val_accuracy=val_accuracy,
            val_way=self.validation.way if self.validation else None,
            val_shot=self.validation.shot if self.validation else None,
            resumed_from=self._resumed_from,
            parts=parts,
            untrained_val_accuracy=None if val_accuracy is None else self._untrained_accuracy,
        )

    def _validate(self) -> float | None:
        """Return the accuracy on the validation classes, if there are any and it is time to score them."""
        step = self.step
        interval = VALIDATE_FROZEN_EVERY if step.recipe.freeze else VALIDATE_EVERY
        is_due = self._done % interval == 0 or self._done == step.recipe.episodes
        if self.validation is None or not is_due:
            return None
        episodes = EmbeddedEpisodes.of(step.model, self.validation, step.group)
        return episodes.accuracies(self._validation_episodes, step.group).mean().item()

    @property
    def _validation_episodes(self) -> int:
        return min(VALIDATION_EPISODES, self.step.model.test_episodes // 2)  # a slow method is tested on few

    def _publish(self, report: Progress) -> None:
        self.reports.append(asdict(report))
        if self.writer:
            self.writer.report(asdict(report))
        if self.progress:
            self.progress(report)

    def _is_time_to_save(self) -> bool:
        if self.writer is None:
            return False
        if self.checkpoint_every:
            return self._done % self.checkpoint_every == 0
        return self._done >= REPORT_EVERY and time.perf_counter() >= self._next_save

    def _save(self, seconds: float) -> None:
        """Save a checkpoint, unless the model has diverged. Every process checks that, and the main one writes."""
        began = time.perf_counter()
        losses = self._checked_losses()
        if not self.step.is_finite():  # the loss is from before the last update
            raise self._diverged("The model was no longer finite")
        if self.writer:
            position: dict[str, Any] = {"step": self._done, "seconds": seconds, "losses": losses}
            position["untrained_val_accuracy"] = self._untrained_accuracy
            weights = self.first_weights | stored_weights(self.step.model)
            self.writer.checkpoint(weights | self.step.optimizer_tensors(), position)
        ended = time.perf_counter()
        self._next_save = ended + max(MIN_PAUSE, PAUSE_PER_SAVE * (ended - began))

    def _checked_losses(self) -> float:
        """Return the sum of the losses since the last report, which must be finite."""
        losses = self._losses.item()
        if not math.isfinite(losses):
            raise self._diverged(f"The loss became {losses}")
        return losses

    def _diverged(self, symptom: str) -> DivergedError:
        message = f"{symptom} by step {self._done}. Try a lower --lr than {self.step.recipe.lr:g}."
        if self.writer and self.writer.has_checkpoint:
            message += " The last good checkpoint is kept, for --init."
        return DivergedError(message)
