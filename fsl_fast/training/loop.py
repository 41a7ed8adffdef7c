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

REPORT_EVERY = 25  # steps; only then does the host wait for the device
VALIDATE_EVERY = 1000  # steps, and after the last
VALIDATE_FROZEN_EVERY = 100  # a small head overfits sooner
VALIDATION_EPISODES = 500
MIN_PAUSE, PAUSE_PER_SAVE = 5.0, 50  # between checkpoints: in seconds, and in times that one takes


@dataclass(frozen=True)
class Progress:
    """One line of metrics.jsonl."""

    step: int
    episodes: int
    images: int
    seconds: float
    lr: float
    loss: float  # the mean since the last report
    accuracy: float  # on one episode of the training classes
    val_accuracy: float | None  # on one-shot episodes of the validation classes
    val_way: int | None
    val_shot: int | None = None
    resumed_from: int | None = None
    parts: dict[str, float] = field(default_factory=dict)  # of a loss that names them, as means likewise


@dataclass
class Loop:
    step: Step
    first_weights: dict[str, Tensor]  # for those of a frozen encoder, which the step's model may lack
    validation: EvaluationSampler | None
    writer: RunWriter | None  # of a group, only the main process has one
    checkpoint_every: int | None  # steps; None goes by the clock
    progress: Callable[[Progress], None] | None
    stop: Callable[[], bool] | None

    def __post_init__(self) -> None:
        self._done, self._seconds = 0, 0.0
        self._losses = torch.zeros((), device=self.step.device)  # summed since the last report
        self._resumed_from: int | None = None
        self._next_save = 0.0
        self.reports: list[dict[str, Any]] = []

    def restore(self, tensors: dict[str, Tensor], position: dict[str, Any]) -> None:
        """Episodes, the schedule and random numbers all follow from the step's number."""
        self._done = self._resumed_from = position["step"]
        self._seconds = position["seconds"]
        self._losses.fill_(position["losses"])
        self.step.restore(self._done, tensors)

    def run(self, *, cuda_graph: bool) -> Progress:
        """Up to the last step, whose report it returns."""
        step, started = self.step, time.perf_counter() - self._seconds
        with self._seeded():
            advance = graphed(step) if cuda_graph else step
        while True:
            with self._seeded():
                self._losses += advance()
                self._done += 1
                is_last = self._done == step.recipe.episodes
                report = self._report(started) if is_last or self._done % REPORT_EVERY == 0 else None
            if report:
                self.reports.append(asdict(report))
                if self.writer:
                    self.writer.report(asdict(report))
                if self.progress:
                    self.progress(report)
                if is_last:
                    return report
            stops, saves = step.group.any(bool(self.stop and self.stop()), self._is_time_to_save())
            if stops or saves:
                with self._seeded():
                    self._save(time.perf_counter() - started)
            if stops:
                step.group.any(False)  # nobody leaves before the main process has saved
                raise StoppedError(f"Stopped at step {self._done} of {step.recipe.episodes}.")

    def _seeded(self) -> AbstractContextManager:
        """For one step, so that other threads get their turn at PyTorch's generators."""
        return seeded_torch(self.step.sampler.seed, self.step.device, f"step {self._done}", self.step.group.rank)

    def _report(self, started: float) -> Progress:
        step, recipe, validation = self.step, self.step.recipe, self.validation
        loss = self._checked_losses() / ((self._done - 1) % REPORT_EVERY + 1)
        self._losses.zero_()
        parts = {name: float(own[0] / own[1]) for name, own in step.parts.items() if own[1]}
        for own in step.parts.values():
            own.zero_()
        val_accuracy = None
        every = VALIDATE_FROZEN_EVERY if recipe.freeze else VALIDATE_EVERY
        if validation and (self._done % every == 0 or self._done == recipe.episodes):
            episodes = EmbeddedEpisodes.of(step.model, validation, step.group)
            val_accuracy = episodes.accuracies(VALIDATION_EPISODES, step.group).mean().item()
        return Progress(
            step=self._done,
            episodes=recipe.episodes,
            images=self._done * recipe.images_a_step * step.group.size,
            seconds=time.perf_counter() - started,
            lr=step.lr.item(),
            loss=loss,
            accuracy=step.accuracy(),
            val_accuracy=val_accuracy,
            val_way=validation.way if validation else None,
            val_shot=validation.shot if validation else None,
            resumed_from=self._resumed_from,
            parts=parts,
        )

    def _is_time_to_save(self) -> bool:
        if self.writer is None:
            return False
        if self.checkpoint_every:
            return self._done % self.checkpoint_every == 0
        return self._done >= REPORT_EVERY and time.perf_counter() >= self._next_save

    def _save(self, seconds: float) -> None:
        began, losses = time.perf_counter(), self._checked_losses()
        if not self.step.is_sound():  # the loss is from before the last update
            raise self._diverged("The model was no longer finite")
        if self.writer:
            position = {"step": self._done, "seconds": seconds, "losses": losses}
            weights = self.first_weights | stored_weights(self.step.model)
            self.writer.checkpoint(weights | self.step.optimizer_tensors(), position)
        self._next_save = time.perf_counter() + max(MIN_PAUSE, PAUSE_PER_SAVE * (time.perf_counter() - began))

    def _checked_losses(self) -> float:
        if not math.isfinite(losses := self._losses.item()):
            raise self._diverged(f"The loss became {losses}")
        return losses

    def _diverged(self, what: str) -> DivergedError:
        kept = " The last good checkpoint is kept, for --init." if self.writer and self.writer.has_checkpoint else ""
        return DivergedError(f"{what} by step {self._done}. Try a lower --lr than {self.step.recipe.lr:g}.{kept}")
