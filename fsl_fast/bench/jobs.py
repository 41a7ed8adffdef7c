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
from fsl_fast.evaluation.episodes import Evaluator
from fsl_fast.inference.episodes import EmbeddedEpisodes
from fsl_fast.methods.models import build_model
from fsl_fast.training.graph import graphed
from fsl_fast.training.recipes import DEFAULT_RECIPE, choose_recipe
from fsl_fast.training.step import Step

WARM_UP_STEPS = 5


@dataclass(frozen=True)
class Job:
    """A call to time, with what its row of results says about it."""

    name: str
    call: Callable[[], Any]
    episodes: int  # that one call works through
    details: dict[str, Any]

    def as_json(self, timing: Timing) -> dict[str, Any]:
        return {
            "impl": self.name,
            **self.details,
            "median_ms": timing.seconds * 1000,
            "episodes_per_second": self.episodes / timing.seconds,
            "episodes": self.episodes,
            "spread": timing.spread,
            "samples": timing.samples,
        }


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
    """Return the step of `train` with its default recipe. `settings` such as `way` replace the recipe's."""
    timed_backends(device, backend)  # refuses Triton's interpreter
    recipe = choose_recipe(DEFAULT_RECIPE, method, data, **settings)
    images = data.split(recipe.train_on, rotations=recipe.rotations).to(device)
    model = build_model(method, images, seed=seed, way=recipe.way)
    model.backend = backend
    return Step(model, images, recipe, seed=seed, precision=precision)


def training_job(step: Step, *, cuda_graph: bool = True) -> Job:
    """Return the step as a warmed-up job. A call samples, augments, goes forward and backward, and updates."""
    advance: Callable[[], Tensor] = graphed(step) if cuda_graph else step
    for _ in range(WARM_UP_STEPS):
        loss = advance()
    if not loss.isfinite():
        raise DivergedError("The loss is not finite, so the step's time would mean nothing.")
    recipe = step.recipe
    details = {"way": recipe.way, "shot": recipe.shot, "query": recipe.query, "precision": step.precision}
    return Job("step" if advance is step else "step as a CUDA graph", advance, 1, details)


def bench_training(method: str, data: str | None, seconds: float, *, device: str, **settings: Any) -> dict[str, Any]:
    """Time a method's training step, and on a GPU its CUDA graph too. `settings` are those of `training_step`."""
    chosen_device = choose_device(device)
    dataset = load_data(data)
    step = training_step(method, dataset, chosen_device, **settings)
    jobs = [training_job(step, cuda_graph=False)]
    if chosen_device.type == "cuda":
        jobs.append(training_job(training_step(method, dataset, chosen_device, **settings)))
    timings = time_interleaved([job.call for job in jobs], step.device, seconds)
    rows = [job.as_json(timing) for job, timing in zip(jobs, timings, strict=True)]
    for row in rows:
        row["images_per_second"] = step.recipe.images_a_step * row["episodes_per_second"]
    return describe_machine(chosen_device) | {"method": method, "dataset": dataset.name, "rows": rows}


def bench_evaluation(
    method: str, data: str | None, episodes: int, repeats: int, *, device: str, **settings: Any
) -> dict[str, Any]:
    """Time whole evaluations of the test split. `settings` are those of `Testing`."""
    chosen_device = choose_device(device)
    dataset = load_data(data)
    jobs = Testing(method, dataset, chosen_device, **settings).jobs(episodes)
    rows = time_jobs(jobs, chosen_device, repeats)
    return describe_machine(chosen_device) | {"method": method, "dataset": dataset.name, "rows": rows}


class Testing:
    """The test split, a sampler and a model. The model is untrained, which takes the same time as a trained one."""

    def __init__(
        self, method: str, data: Data, device: torch.device, *, backend: str = "auto", seed: int = 0, **shape: Any
    ) -> None:
        timed_backends(device, backend)  # refuses Triton's interpreter
        self.device = device
        self.images = data.split("test").to(device)
        self.sampler = EvaluationSampler(self.images, seed=seed, **shape)
        self.model = build_model(method, self.images, seed=seed, way=self.sampler.way).eval()
        self.model.backend = backend
        self.episodes = EmbeddedEpisodes.of(self.model, self.sampler)

    def jobs(self, episodes: int) -> list[Job]:
        """Return the warmed-up jobs. The one from images embeds the whole split anew in each call."""
        check_count("episodes", episodes)
        sampler = self.sampler
        details = {"way": sampler.way, "shot": sampler.shot, "query": sampler.query, "precision": "float32"}
        from_images = Job("from images", lambda: self.accuracies(episodes, embed_again=True), episodes, details)
        from_features = Job("from features", lambda: self.accuracies(episodes), episodes, details)
        from_features.call()
        return [from_images, from_features]

    def accuracies(self, episodes: int, *, embed_again: bool = False) -> Tensor:
        embedded = EmbeddedEpisodes.of(self.model, self.sampler) if embed_again else self.episodes
        return Evaluator(embedded).measure(episodes).accuracies


def time_jobs(jobs: list[Job], device: torch.device, rounds: int) -> list[dict[str, Any]]:
    """Time long jobs, with one call of each in every round, and return their rows of results."""
    check_count("repeats", rounds)
    samples: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds):
        for job, times in zip(jobs, samples, strict=True):
            times.append(time_calls(job.call, 1, device))
    return [job.as_json(Timing.of(times)) for job, times in zip(jobs, samples, strict=True)]
