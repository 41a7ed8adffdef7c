"""Requests that arrive while the encoder is busy go through it together, and each fails only by its own fault."""

import asyncio
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

from fsl_fast._utils.prefetch import decoding_threads
from fsl_fast.classifier.base import BaseFewShotClassifier
from fsl_fast.io.image_files import ImageFile
from fsl_fast.store.caches import caches_off
from fsl_fast.web.decoding_ahead import DecoderPool
from fsl_fast.web.limits import MAX_DECODED_AT_ONCE, MAX_IMAGES, decoded_sizes
from fsl_fast.web.memory import MemoryReleaser
from fsl_fast.web.refusals import Refusal

Outcome: TypeAlias = list[dict[str, Any]] | Refusal


@dataclass(eq=False)
class _Job:
    """One request, which waits for its outcome."""

    files: list[ImageFile]
    settings: dict[str, Any]  # of `classify`
    outcome: Outcome | None = None


class Batcher:
    """Answers requests in batches. None waits for a batch to fill: the next in turn takes the waiting ones along."""

    def __init__(self, classifier: BaseFewShotClassifier) -> None:
        self._classifier = classifier
        self._turn = asyncio.Lock()
        self._waiting: list[_Job] = []
        self._may_join = not classifier.summary()["transductive"]  # or one caller's photos would sway another's answers
        self._decoders = DecoderPool(
            classifier.decode,
            decoding_threads(classifier.device_),
            max_images=2 * MAX_IMAGES,
            max_bytes=MAX_DECODED_AT_ONCE,
        )
        self._memory = MemoryReleaser()

    async def classify(self, files: list[ImageFile], **settings: Any) -> Outcome:
        """Return the answers to one request's files, or why there are none. The settings are those of `classify`."""
        try:
            sizes = await asyncio.to_thread(decoded_sizes, files)
        except Exception as error:
            return Refusal.of(error)
        async with self._memory.request(sum(sizes)), self._decoders.decoded(files, sizes) as decoded:
            if isinstance(decoded, Refusal):
                return decoded
            return await self._in_turn(_Job(decoded, settings))

    async def _in_turn(self, job: _Job) -> Outcome:
        self._waiting.append(job)
        try:
            async with self._turn:
                if job.outcome is None:  # otherwise an earlier request has taken it along
                    await asyncio.to_thread(self._answer, self._batch_with(job))
        finally:
            self._waiting.remove(job)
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
        """Give each job its outcome. If they cannot be answered together, each is tried alone."""
        if len(batch) > 1 and self._answer_together(batch):
            return
        for job in batch:
            try:
                job.outcome = self._classify(job.files, job.settings)
            except Exception as error:
                job.outcome = Refusal.of(error)

    def _answer_together(self, batch: list[_Job]) -> bool:
        """Answer the jobs in one call, and return whether that has worked."""
        files = [file for job in batch for file in job.files]
        try:
            answers = self._classify(files, batch[0].settings)
        except Exception:
            return False
        if len(answers) != len(files):  # a file was left out, so an answer could go to the wrong client
            return False
        remaining = iter(answers)
        for job in batch:
            job.outcome = list(islice(remaining, len(job.files)))
        return True

    def _classify(self, files: list[ImageFile], settings: dict[str, Any]) -> list[dict[str, Any]]:
        with caches_off():  # nothing of a client's is kept
            return self._classifier.classify(files, **settings).as_json()
