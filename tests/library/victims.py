"""Jobs that the tests of faults run in processes of their own."""

import multiprocessing
import os
import resource
import warnings
from itertools import count
from pathlib import Path

import torch

from fsl_fast import FewShotClassifier, train
from fsl_fast.datasets.sources import load_data
from tests.library.parts import Linear, blobs, clusters

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["fsl_fast.classifier.estimator", "torch._dynamo", "matplotlib.figure"])


def begin(job, folder, *arguments, largest_file=None):
    """Returns the process, once it is about to start the job, and the pipe on which it says how that ended."""
    ours, theirs = PROCESSES.Pipe()
    process = PROCESSES.Process(target=_run, args=(theirs, job, folder, arguments, largest_file), daemon=True)
    process.start()
    theirs.close()
    assert ours.recv() == "ready"
    return process, ours


def _run(pipe, job, folder, arguments, largest_file):
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = str(Path(folder) / "cache")
    torch.set_num_threads(1)
    if largest_file is not None:  # a write past it fails, as one to a full disk does
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    pipe.send("ready")
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            pipe.send((job(*arguments), [str(warning.message) for warning in caught]))
        except Exception as error:
            pipe.send((error, []))


def training(out, episodes=150, **settings):
    settings = {"resume": True, "checkpoint_every": 1} | settings
    model = train("matching", blobs(), backbone=Linear(), episodes=episodes, out=out, device="cpu", **settings)
    return model.backbone.weight.tolist()


def overwriting(out):
    for seed in count():
        training(out, episodes=2 + seed % 2, resume=False, overwrite=True)


def saving(path, times=10**9):
    models = [FewShotClassifier(device="cpu").fit(*clusters(classes, 4, 20_000)) for classes in (2, 3)]
    for number in range(times):
        models[number % 2].save(path)


def embedding(photos, path, times=10**9):
    for _ in range(times):
        FewShotClassifier(backbone="pixels").save_embeddings(photos, path)


def caching(photos):
    """Fills both caches, and returns what they give."""
    rows = FewShotClassifier(backbone="conv4", image_size=16, device="cpu").embed(photos)
    return rows, load_data(photos).images.images.numpy()
