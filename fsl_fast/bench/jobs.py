"""Whole jobs, through the code that `train` and `eval` run: training steps and test episodes a second."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import DivergedError, check_count
from fsl_fast.bench.contenders import timed_backends
from fsl_fast.bench.machine import describe_machine
from fsl_fast.bench.timing import Timing, time_calls, time_interleaved
from fsl_fast.datasets.evaluation_sampler import EvaluationSampler
from fsl_fast.datasets.images import Data
from fsl_fast.datasets.sources import load_data
from fsl_fast.encoders.network import embed_images
from fsl_fast.evaluation.episodes import Evaluator
from fsl_fast.inference.episodes import EmbeddedEpisodes
from fsl_fast.methods.models import build_model
from fsl_fast.training.graph import graphed
from fsl_fast.training.recipes import choose_recipe
from fsl_fast.training.step import Step

WARM_UP_STEPS = 5


@dataclass(frozen=True)
class Job:
    name: str
    call: Callable[[], Any]
    episodes: int  # that one call works through
    details: dict[str, Any]

    def as_json(self, timing: Timing) -> dict[str, Any]:
        rates = {"median_ms": timing.seconds * 1000, "episodes_per_second": self.episodes / timing.seconds}
        counts = {"episodes": self.episodes, "spread": timing.spread, "samples": timing.samples}
        return {"impl": self.name, **self.details, **rates, **counts}


def training_step(
    method: str,
    data: Data,
    device: torch.device,
    *,
    backend: str = "auto",
    precision: str = "auto",
    seed: int = 0,
    **settings: Any,
) -> Step:
    """The step of `train` with its default recipe; `settings` such as `way` replace the recipe's."""
    timed_backends(device, backend)
    recipe = choose_recipe("fast", method, data, **settings)
    images = data.split(recipe.train_on, rotations=recipe.rotations).to(device)
    model = build_model(method, images, seed=seed, way=recipe.way)
    model.backend = backend
    return Step(model, images, recipe, seed=seed, precision=precision)


def training_job(step: Step, *, cuda_graph: bool = True) -> Job:
    """Warmed up. A call samples, augments, goes forward and backward, and moves the weights."""
    advance: Callable[[], Tensor] = graphed(step) if cuda_graph else step
    for _ in range(WARM_UP_STEPS):
        loss = advance()
    if not loss.isfinite():
        raise DivergedError("The loss is not finite, so the step's time would mean nothing.")
    recipe = step.recipe
    details = {"way": recipe.way, "shot": recipe.shot, "query": recipe.query, "precision": step.precision}
    return Job("step" if advance is step else "step as a CUDA graph", advance, 1, details)


def bench_training(method: str, data: str | None, seconds: float, *, device: str, **settings: Any) -> dict[str, Any]:
    where, whole = choose_device(device), load_data(data)
    step = training_step(method, whole, where, **settings)
    jobs = [training_job(step, cuda_graph=False)]
    if where.type == "cuda":
        jobs.append(training_job(training_step(method, whole, where, **settings)))
    timings = time_interleaved([job.call for job in jobs], step.device, seconds)
    rows = [job.as_json(timing) for job, timing in zip(jobs, timings, strict=True)]
    rows = [row | {"images_per_second": step.recipe.images_a_step * row["episodes_per_second"]} for row in rows]
    return describe_machine(where) | {"method": method, "dataset": whole.name, "rows": rows}


def bench_evaluation(
    method: str, data: str | None, episodes: int, repeats: int, *, device: str, **settings: Any
) -> dict[str, Any]:
    where, whole = choose_device(device), load_data(data)
    rows = time_jobs(Testing(method, whole, where, **settings).jobs(episodes), where, repeats)
    return describe_machine(where) | {"method": method, "dataset": whole.name, "rows": rows}


class Testing:
    """The test split, a sampler and a model. The model is untrained, which takes the same time as a trained one."""

    def __init__(
        self, method: str, data: Data, device: torch.device, *, backend: str = "auto", seed: int = 0, **shape: Any
    ) -> None:
        timed_backends(device, backend)
        self.device, self.images = device, data.split("test").to(device)
        self.sampler = EvaluationSampler(self.images, seed=seed, **shape)
        self.model = build_model(method, self.images, seed=seed, way=self.sampler.way).eval()
        self.model.backend = backend
        self.features = embed_images(self.model, self.images.images)

    def jobs(self, episodes: int) -> list[Job]:
        """Warmed up. A call from images embeds the whole split anew."""
        check_count("episodes", episodes)
        sampler = self.sampler
        details = {"way": sampler.way, "shot": sampler.shot, "query": sampler.query, "precision": "float32"}
        jobs = [
            Job("from images", lambda: self.accuracies(episodes, embed_again=True), episodes, details),
            Job("from features", lambda: self.accuracies(episodes), episodes, details),
        ]
        jobs[1].call()
        return jobs

    def accuracies(self, episodes: int, *, embed_again: bool = False) -> Tensor:
        features = embed_images(self.model, self.images.images) if embed_again else self.features
        return Evaluator(EmbeddedEpisodes(self.model, self.sampler, features, features)).measure(episodes).accuracies


def time_jobs(jobs: list[Job], device: torch.device, rounds: int) -> list[dict[str, Any]]:
    """For long calls: one of each in every round."""
    check_count("repeats", rounds)
    samples = [[time_calls(job.call, 1, device) for job in jobs] for _ in range(rounds)]
    return [job.as_json(Timing.of(taken)) for job, taken in zip(jobs, zip(*samples, strict=True), strict=True)]
