"""Has images encoded between decode steps, shortly before prefill reaches them, and holds them until it has passed.

So an image in a cached prefix is never encoded, and a long history needs host memory for only a few embeddings.
A preempted request encodes its images again if the prefix cache has lost them.
"""

from collections.abc import Generator, Mapping
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from luce.engine.images.inputs import Image
from luce.engine.runtime.runner import Sequence
from luce.engine.scheduling.auxiliary import AuxiliaryJob, AuxiliaryQueue
from luce.engine.scheduling.jobs import Job
from luce.errors import LuceError

Embeddings = NDArray[np.float32]
# One step checks this many embeddings, which takes a few milliseconds.
_CHECKED_PER_STEP = 1024


class ImageEncoder(Protocol):
    def encode(self, image: Image) -> Generator[None, None, Embeddings]:
        """Returns an embedding for each of the image's tokens. An encoder takes one image at a time."""


class Encodings:
    """Follows the scheduler's `running` jobs, `lookahead` tokens ahead. Jobs that need the same image share it."""

    def __init__(
        self, encoder: ImageEncoder, queue: AuxiliaryQueue, running: Mapping[Job, Sequence], lookahead: int
    ) -> None:
        self._encoder, self._queue, self._running, self._lookahead = encoder, queue, running, lookahead
        # The value is None until the encoder has finished.
        self._results: dict[tuple[bytes, int], Embeddings | LuceError | None] = {}

    def refresh(self) -> None:
        """Queues the images that the jobs have come near, and drops those that no job needs any longer."""
        jobs = [job for job in self._running if job.request.images and not job.decoding]
        wanted = {_key(image): (image, job) for job in jobs for image in self._upcoming(job, self._lookahead)}
        for key in self._results.keys() - wanted.keys():
            del self._results[key]
            self._queue.cancel(self, key)
        for key, (image, job) in wanted.items():
            if key not in self._results:
                self._results[key] = None
                on_done = partial(self._results.__setitem__, key)
                self._queue.submit(self, key, AuxiliaryJob(self._encode(image), on_done, job.prefill_tokens))

    def is_ready(self, job: Job, tokens: int) -> bool:
        """A chunk waits for all its images, since a pass for the text before them would delay the first token."""
        return all(isinstance(self._results[_key(image)], np.ndarray) for image in self._upcoming(job, tokens))

    def error_for(self, job: Job) -> LuceError | None:
        results = (self._results[_key(image)] for image in self._upcoming(job, self._lookahead))
        return next((result for result in results if isinstance(result, LuceError)), None)

    def embeddings_of(self, image: Image) -> Embeddings:
        embeddings = self._results[_key(image)]
        assert isinstance(embeddings, np.ndarray)
        return embeddings

    def _upcoming(self, job: Job, tokens: int) -> list[Image]:
        cached = self._running[job].cached
        return job.images.overlapping(cached, cached + tokens)

    def _encode(self, image: Image) -> Generator[None, None, Embeddings]:
        embeddings = yield from self._encoder.encode(image)
        if len(embeddings) != image.tokens:
            raise LuceError(f"the encoder gave {len(embeddings)} embeddings for an image of {image.tokens} tokens")
        for start in range(0, image.tokens, _CHECKED_PER_STEP):
            if start:
                yield
            # A NaN would reach the KV cache, where even a masked one spoils the next request that gets the page.
            if not np.isfinite(embeddings[start : start + _CHECKED_PER_STEP]).all():
                raise LuceError("the encoder's embeddings are not finite; use another projector file")
        return embeddings


def _key(image: Image) -> tuple[bytes, int]:
    """A model may pad an image by where it lies, so one picture can have several lengths."""
    return image.digest, image.tokens
