"""Requests that arrive while the encoder is busy go through it together."""

import asyncio
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.prefetch import decoding_threads
from fsl_fast.classifier.base import BaseFewShotClassifier
from fsl_fast.io.image_files import ImageFile
from fsl_fast.web.decoding_ahead import DecoderPool

MAX_IMAGES = 64  # in a request, and in a batch


@dataclass(eq=False)
class _Job:
    """One request."""

    files: list[ImageFile]
    settings: dict[str, Any]  # of `classify`
    outcome: list[dict[str, Any]] | InputError | torch.OutOfMemoryError | None = None


class Batcher:
    """Nothing waits for a batch to fill: whoever's turn it is takes the waiting requests along."""

    def __init__(self, classifier: BaseFewShotClassifier) -> None:
        self._classifier = classifier
        self._turn = asyncio.Lock()
        self._waiting: list[_Job] = []
        self._may_join = not classifier.summary()["transductive"]  # or one caller's photos would sway another's answers
        self._decoders = None
        if classifier.device_.type == "cuda":  # on a CPU, the encoder needs the cores itself
            self._decoders = DecoderPool(classifier.decode, decoding_threads(classifier.device_), 2 * MAX_IMAGES)

    async def classify(self, files: list[ImageFile], **settings: Any) -> list[dict[str, Any]]:
        """Return the answers to one request's files. The settings are those of the classifier's `classify`."""
        if self._decoders is None:
            return await self._in_turn(files, settings)
        async with self._decoders.decoded(files) as decoded:
            return await self._in_turn(decoded, settings)

    async def _in_turn(self, files: list[ImageFile], settings: dict[str, Any]) -> list[dict[str, Any]]:
        job = _Job(files, settings)
        self._waiting.append(job)
        try:
            async with self._turn:
                if job.outcome is None:  # otherwise an earlier request has taken it along
                    await asyncio.to_thread(self._answer, self._batch_with(job))
        finally:
            self._waiting.remove(job)
        if isinstance(job.outcome, Exception):
            raise job.outcome
        assert job.outcome is not None
        return job.outcome

    def _batch_with(self, first: _Job) -> list[_Job]:
        """Return that job, and the waiting ones that can share its call."""
        batch = [first]
        if not self._may_join:
            return batch
        for job in self._waiting:
            fits = sum(len(member.files) for member in (*batch, job)) <= MAX_IMAGES
            if fits and job is not first and job.outcome is None and job.settings == first.settings:
                batch.append(job)
        return batch

    def _answer(self, batch: list[_Job]) -> None:
        """Give each job its outcome."""
        try:
            files = [file for job in batch for file in job.files]
            answers = iter(self._classifier.classify(files, **batch[0].settings))
        except InputError as error:
            if len(batch) == 1:
                batch[0].outcome = error
            else:  # a broken image fails only its own request
                for job in batch:
                    self._answer([job])
            return
        except torch.OutOfMemoryError as error:
            for job in batch:  # a new error, since this one's traceback would hold on to the GPU's memory
                job.outcome = torch.OutOfMemoryError(str(error))
            return
        for job in batch:
            job.outcome = list(islice(answers, len(job.files)))
