"""fslfast beside easyfsl: the same network, weights and episode shape, in one process.

Each function needs a process of its own. It times easyfsl as shipped first, because `tune_process` cannot be undone;
all that follows shares the tuning, and takes turns.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import easyfsl_peer as peer
import torch
from torch.nn import functional

from fsl_cli.process import tune_process
from fsl_fast.bench.jobs import Job, Testing, time_jobs, training_job, training_step
from fsl_fast.datasets.episodes import EpisodeSampler
from fsl_fast.datasets.images import Data
from fsl_fast.training.step import Step

WAY, TEST_SHOT, TEST_QUERY = 20, 5, 15
TRAINING_CLASSES = 400  # written as files; a step's cost does not depend on how many there are
CHECKED_EPISODES = 3


def training(data: Data, device: torch.device, folder: Path, episodes: int = 100) -> list[dict[str, Any]]:
    rounds = 4
    each = episodes if device.type == "cuda" else max(1, episodes // rounds)  # a loader's workers need a long pass
    make_step = partial(training_step, "proto", data, device, way=WAY)
    step = make_step()
    sampler, backbone, precision = step.sampler, copy.deepcopy(step.model.backbone), step.precision
    check_same_loss(step)
    files = peer.ImageFiles(sampler.data.select(range(min(TRAINING_CLASSES, len(sampler.data.counts)))), folder)
    sources = {"loader": partial(peer.loader, files, sampler), "no loader": partial(_ready, sampler)}

    def theirs(name: str, source: str, *, as_published: bool, precision: str = "float32") -> Job:
        model = peer.classifier(backbone, as_published=as_published)
        train = partial(peer.trainer, model, device=device, fused=not as_published, precision=precision)
        return _peer_job(f"easyfsl {name}, {source}", train, sources[source], each, sampler, precision)

    def ours(name: str, step: Step) -> Job:
        job = training_job(step)
        details = job.details | {"graphed": job.name != "step"}
        return Job(name, lambda: [job.call() for _ in range(each)], each, details)

    rows = time_jobs([theirs("as shipped", source, as_published=True) for source in sources], device, rounds)
    tune_process()
    jobs = [ours("fslfast", step), ours("fslfast, float32", make_step(precision="float32"))]
    jobs.append(theirs("in a tuned process", "loader", as_published=True))
    jobs += [theirs("fully tuned", source, as_published=False, precision=precision) for source in sources]
    return rows + time_jobs(jobs, device, rounds)


def evaluation(
    data: Data, device: torch.device, folder: Path, episodes: int = 100, our_episodes: int = 10_000
) -> list[dict[str, Any]]:
    rounds = 5
    each = episodes if device.type == "cuda" else max(1, episodes // rounds)
    testing = Testing("proto", data, device, way=WAY, shot=TEST_SHOT, query=TEST_QUERY)
    images = testing.images
    sampler = testing.sampler
    backbone = testing.model.backbone
    embeddings = testing.episodes.query.embedding
    on_features = EpisodeSampler(replace(images, images=embeddings), WAY, TEST_SHOT, TEST_QUERY)
    check_same_accuracy(testing, on_features)
    published, tuned, bare = (
        peer.classifier(backbone, as_published=True),
        peer.classifier(backbone),
        peer.classifier(None),
    )
    files = partial(peer.loader, peer.ImageFiles(images, folder), sampler)
    features = partial(peer.loader, peer.stored_features(images, embeddings), sampler)

    def theirs(name: str, model: torch.nn.Module, source: Callable[[int], peer.Tasks]) -> Job:
        return _peer_job(f"easyfsl {name}", partial(peer.evaluator, model, device=device), source, each, sampler)

    shipped = [
        theirs("as shipped, from images, loader", published, files),
        theirs("as shipped, from features, loader", bare, features),
    ]
    rows = time_jobs(shipped, device, rounds)
    tune_process()
    ours = [replace(job, name=f"fslfast, {job.name}") for job in testing.jobs(our_episodes)]
    if device.type == "cuda":
        ours[0].call()  # cuDNN now searches for its fastest kernels, once
    jobs = [
        theirs("fully tuned, from images, loader", tuned, files),
        theirs("fully tuned, from images, no loader", tuned, partial(_ready, sampler)),
        theirs("fully tuned, from features, loader", bare, features),
        theirs("fully tuned, from features, no loader", bare, partial(_ready, on_features)),
    ]
    return rows + time_jobs(ours + jobs, device, rounds)


def _peer_job(
    name: str,
    work: Callable[[peer.Tasks], Callable[[], object]],
    source: Callable[[int], peer.Tasks],
    episodes: int,
    like: EpisodeSampler,
    precision: str = "float32",
) -> Job:
    call = work(source(episodes))
    (call if like.device.type == "cuda" else work(source(2)))()  # the warm-up; on a GPU it starts the workers too
    return Job(name, call, episodes, {"way": like.way, "shot": like.shot, "query": like.query, "precision": precision})


def _ready(sampler: EpisodeSampler, episodes: int) -> peer.Tasks:
    return peer.ready_tasks(sampler.sample(range(episodes)))


def check_same_loss(step: Step) -> None:
    """easyfsl's distance is not squared, and its batch norm sees support and queries apart: hence fixed statistics."""
    episode, model = step.sampler.sample(0), copy.deepcopy(step.model)
    for _ in range(30):  # until the running statistics fit the data, all embeddings are nearly the same
        model.embed_episodes(episode)
    (task,), expected = peer.ready_tasks(episode), model.eval().loss(episode)
    for as_published in (True, False):
        distances = peer.scores(peer.classifier(model.backbone, as_published=as_published).eval(), task, step.device)
        torch.testing.assert_close(functional.cross_entropy(-distances.square(), task[3]), expected, rtol=1e-2, atol=0)


def check_same_accuracy(testing: Testing, on_features: EpisodeSampler) -> None:
    backbone = testing.model.backbone
    expected = testing.accuracies(CHECKED_EPISODES).mean().item()
    models = [peer.classifier(backbone, as_published=True), peer.classifier(backbone), peer.classifier(None)]
    for model, sampler in zip(models, (testing.sampler, testing.sampler, on_features), strict=True):
        accuracy = peer.evaluator(model, _ready(sampler, CHECKED_EPISODES), testing.device)()
        torch.testing.assert_close(accuracy, expected, rtol=0, atol=0.01)  # rounding may turn a few near ties
