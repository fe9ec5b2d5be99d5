"""Where a prompt's images lie, and what that means for its token ids, its RoPE positions and its prefill chunks."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from luce.engine.images.inputs import Image
from luce.engine.images.tokens import image_token
from luce.engine.runtime.batch import ChainImages


class PromptImages:
    """`mrope` and `bidirectional` describe the model, as its manifest does."""

    def __init__(self, images: Sequence[Image] = (), *, mrope: bool = False, bidirectional: bool = False) -> None:
        self.images, self.is_bidirectional, self._mrope = images, bidirectional, mrope
        self._ends = [image.end for image in images]
        # With M-RoPE an image advances the position by its longer side alone. This is the shift before each image.
        self._shifts = list(accumulate((mrope * (max(image.grid) - image.tokens) for image in images), initial=0))

    @property
    def rope_offset(self) -> int:
        """The offset of all text after the last image. It follows from the prompt alone, so nothing need cache it."""
        return self._shifts[-1]

    def with_image_tokens(self, prompt: Sequence[int]) -> list[int]:
        """Replaces the prompt's placeholders. Raises ValueError if the images do not match the prompt."""
        tokens, end = list(prompt), 0
        for image in self.images:
            if not end <= image.start < image.end <= len(prompt):
                raise ValueError("a request's images must lie within its prompt, in order")
            if self._mrope and image.tokens != image.grid[0] * image.grid[1]:
                raise ValueError("an image's tokens must fill its grid")
            tokens[image.start : image.end] = [image_token(image.digest)] * image.tokens
            end = image.end
        return tokens

    def overlapping(self, start: int, end: int) -> list[Image]:
        return [image for image in self.images[bisect_right(self._ends, start) :] if image.start < end]

    def indivisible_tokens(self, start: int) -> int:
        """Returns the fewest tokens that a chunk from `start` can have."""
        images = self.overlapping(start, start + 1) if self.is_bidirectional else []
        return images[0].end - start if images else 1

    def chunk_end(self, start: int, end: int) -> int:
        """Shortens a chunk until it has at most one bidirectional image, and all of that one."""
        images = self.overlapping(start, end) if self.is_bidirectional else []
        if images and images[0].end > end:
            return images[0].start
        return images[1].start if len(images) > 1 else end

    def chain(self, start: int, end: int, embeddings_of: Callable[[Image], NDArray[np.float32]]) -> ChainImages | None:
        """Describes the images for a pass over these tokens. Text after the last image needs no description."""
        if not self.images or start >= self._ends[-1]:
            return None
        images = self.overlapping(start, end)
        embeddings = {
            max(image.start - start, 0): embeddings_of(image)[max(start - image.start, 0) : end - image.start]
            for image in images
        }
        block = range(images[0].start - start, images[0].end - start) if images and self.is_bidirectional else range(0)
        return ChainImages(embeddings, self._rope_offsets(start, end) if self._mrope else None, block)

    def _rope_offsets(self, start: int, end: int) -> NDArray[np.int32]:
        """A token of an image that starts at position s has the positions (s, s + its row, s + its column)."""
        indices = np.arange(start, end)
        shifts = np.array(self._shifts)[np.searchsorted(self._ends, indices, side="right")]
        offsets = np.repeat(shifts[:, None] - self.rope_offset, 3, axis=1)
        for image in self.overlapping(start, end):
            inside = (image.start <= indices) & (indices < image.end)
            numbers = indices[inside] - image.start
            rows, columns = np.divmod(numbers, image.grid[1])
            offsets[inside] += np.stack([-numbers, rows - numbers, columns - numbers], axis=1)
        return offsets.astype(np.int32)
