"""Runs a vision encoder in short steps, between which the scheduler can decode.

Each stage of the build runs on every chunk of the image before the next stage starts (codegen/encoder/program.py).
A stage's weights are loaded just before it first runs, so an encoder takes no device memory until an image comes.
A thread fills the large host arrays, since their page faults can take as long as many decode steps.
"""

from array import array
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import perf_counter
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from luce.codegen.encoder.lowering import merged_chunk_tokens
from luce.codegen.encoder.ops import GRID, PIXELS, PROJECTED, patch_bytes
from luce.codegen.encoder.program import EMBEDDING, PROJECTOR
from luce.codegen.plan import PAGE_TOKENS, ceil_div, round_up
from luce.engine.images.encoder_build import PreparedEncoder
from luce.engine.images.inputs import Image
from luce.engine.runtime.batch import Outputs, ScheduledSequence, Sequence
from luce.engine.runtime.executor import Executor
from luce.errors import LuceError
from luce.models.gguf.file import ModelFile
from luce.models.reference.functions import Floats
from luce.models.reference.weights import WeightReader, Weights
from luce.models.vision import vision_network
from luce.models.vision.transformer import ProjectorWeights, framed

Result = TypeVar("Result")
_POLL_SECONDS = 0.001


class VisionEncoder:
    """Encodes one image at a time.

    A `resident` encoder keeps its memory once an image has come. Any other holds only one stage's weights at a time,
    and frees everything after each image. `weights` take the place of the projector's own.
    """

    def __init__(self, prepared: PreparedEncoder, *, resident: bool = True, weights: Weights | None = None) -> None:
        self._prepared, self._is_resident = prepared, resident
        file, manifest = ModelFile(prepared.projector), prepared.build.manifest
        self._network = vision_network(file.header)
        self._weights = weights or ProjectorWeights(file)
        self._stages = manifest.stages[manifest.stages.index(EMBEDDING) :]
        self._thread = ThreadPoolExecutor(1, "luce-encoder")
        self._executor: Executor | None = None
        # The stages whose weights are on the device.
        self._loaded: set[str] = set()
        # The chunk that the executor's batch describes.
        self._chunk: range | None = None

    def encode(self, image: Image) -> Generator[None, None, Floats]:
        """Yields about every `images.step_ms`, and returns an embedding for each of the image's tokens."""
        embeddings = yield from self.encode_pixels(image.pixels)
        return framed(self._network, WeightReader(self._weights), embeddings, image.grid, image.tokens)

    def encode_pixels(self, pixels: NDArray[np.uint8]) -> Generator[None, None, Floats]:
        """Takes [height, width, 3] bytes, and returns the projector's result for each merged patch, in raster order."""
        rows, columns = self._grid_of(pixels)
        merge_size = self._network.merge_size
        tokens = ceil_div(rows, merge_size) * ceil_div(columns, merge_size)
        embeddings = np.empty((tokens, self._network.output_size), np.float32)
        try:
            yield from in_steps(self._work(pixels, (rows, columns), embeddings), self._prepared.step_ms / 1000)
        except LuceError:
            self.release()  # After a failed allocation, the other requests need the memory more.
            raise
        finally:
            if not self._is_resident:
                self.release()
        return embeddings

    def encode_at_once(self, pixels: NDArray[np.uint8]) -> Floats:
        steps = self.encode_pixels(pixels)
        while True:
            try:
                next(steps)
            except StopIteration as end:
                embeddings: Floats = end.value
                return embeddings

    def release(self) -> None:
        """Frees all device memory. The next image allocates it again."""
        if self._executor:
            self._executor.close()
        self._executor, self._loaded, self._chunk = None, set(), None

    def close(self) -> None:
        self.release()
        self._thread.shutdown()

    def _grid_of(self, pixels: NDArray[np.uint8]) -> tuple[int, int]:
        (height, width, _), size, limit = pixels.shape, self._network.patch_size, self._prepared.max_patches
        if height % size or width % size or not 0 < height * width // size**2 <= limit:
            raise LuceError(f"the encoder takes up to {limit} whole patches of {size} pixels, not {width} x {height}")
        return height // size, width // size

    def _work(self, pixels: NDArray[np.uint8], grid: tuple[int, int], embeddings: Floats) -> Iterator[None]:
        """Yields after each tensor that it loads, after each pass, and while it waits for the thread."""
        cutting = self._thread.submit(cut_into_patches, pixels, self._network.patch_size)
        prefaulting = self._thread.submit(embeddings.fill, 0)
        patches = yield from _result_of(cutting)
        max_chunk = self._prepared.build.manifest.limits.tokens
        executor = self._open(self._prepared.max_patches if self._is_resident else len(patches))
        executor.write(GRID, np.array(grid, np.int32).view(np.float32))
        patch_chunks = even_chunks(len(patches), max_chunk)
        token_chunks = even_chunks(len(embeddings), merged_chunk_tokens(max_chunk, self._network.merge_size))
        for stage in self._stages:
            yield from self._load(executor, stage)
            for chunk in token_chunks if stage == PROJECTOR else patch_chunks:
                if stage == EMBEDDING:
                    executor.write(PIXELS, patches[chunk.start : chunk.stop].view(np.float32))
                executor.run_stage(stage, None if chunk == self._chunk else [_as_sequence(chunk)])
                self._chunk = chunk
                if stage == PROJECTOR:
                    yield from _result_of(prefaulting)
                    executor.read_into(PROJECTED, embeddings[chunk.start : chunk.stop])
                yield
            if not self._is_resident:
                executor.set_resident(stage, False)
                self._loaded.remove(stage)

    def _open(self, patches: int) -> Executor:
        if not self._executor:
            prepared, pages = self._prepared, ceil_div(patches, PAGE_TOKENS)
            self._executor = Executor(
                prepared.build, pages=pages, slots=1, threads=prepared.threads, device=prepared.device
            )
        return self._executor

    def _load(self, executor: Executor, stage: str) -> Iterator[None]:
        if stage not in self._loaded:
            executor.set_resident(stage, True)
            for name in (tensor.name for tensor in executor.manifest.tensors if tensor.group == stage):
                executor.load_tensor(name, self._weights.data(name))
                yield
            self._loaded.add(stage)


def _result_of(future: Future[Result]) -> Generator[None, None, Result]:
    """Yields until the future is done, so that the scheduler can decode meanwhile."""
    while not wait([future], _POLL_SECONDS).done:
        yield
    return future.result()


def in_steps(work: Iterator[None], step_seconds: float) -> Iterator[None]:
    """Joins pieces of work into steps. A step ends where one more piece like the last would make it too long."""
    step_start = piece_start = perf_counter()
    for _ in work:
        now = perf_counter()
        if (now - step_start) + (now - piece_start) >= step_seconds:
            yield
            step_start = now = perf_counter()
        piece_start = now


def even_chunks(count: int, max_size: int) -> list[range]:
    """A short last chunk would leave most of a GPU idle, so the chunks have about the same size."""
    size = min(round_up(ceil_div(count, ceil_div(count, max_size)), PAGE_TOKENS), max_size)
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def cut_into_patches(pixels: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    """Returns a row of the export PIXELS for each patch, in raster order."""
    height, width, channels = pixels.shape
    patches = pixels.reshape(height // size, size, width // size, size * channels).swapaxes(1, 2)
    rows = np.ascontiguousarray(patches).reshape(-1, size * size * channels)
    padding = patch_bytes(size) - rows.shape[1]
    return np.pad(rows, ((0, 0), (0, padding))) if padding else rows


def _as_sequence(chunk: range) -> ScheduledSequence:
    """Only the chunk's place and length matter, so every token id is 0."""
    sequence = Sequence(slot=0, tokens=[0] * chunk.start, pages=array("i", range(ceil_div(chunk.stop, PAGE_TOKENS))))
    return ScheduledSequence(sequence, [0] * len(chunk), outputs=Outputs.NONE)
