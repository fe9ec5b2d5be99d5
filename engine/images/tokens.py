"""The ids that image tokens have inside the engine.

Placeholders are the same for every image, so the scheduler replaces them with an id that holds the whole digest.
Whatever compares token ids, as the prefix cache and KVFlash do, then tells any two images apart.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, Self

from luce.engine.runtime.library import GIVEN_EMBEDDING


def image_token(digest: bytes) -> int:
    """The id is negative, and too large for an int32."""
    return GIVEN_EMBEDDING - 1 - int.from_bytes(digest)


def outside_image(tokens: Sequence[int], length: int) -> int:
    """Returns `length`, or the start of the image that a prefix of that length would divide."""
    while 0 < length < len(tokens) and tokens[length - 1] == tokens[length] < GIVEN_EMBEDDING:
        length -= 1
    return length


class PackedTokens(NamedTuple):
    """Token ids as int32, for storage. In `ids`, GIVEN_EMBEDDING + i stands for `images[i]`.

    Images are numbered as they first appear, so a prefix of the tokens packs to a prefix of both fields.
    """

    ids: "array[int]"
    images: tuple[int, ...] = ()

    @classmethod
    def of(cls, tokens: Sequence[int]) -> Self:
        try:
            return cls(array("i", tokens))
        except OverflowError:
            images = tuple(token for token in dict.fromkeys(tokens) if token < GIVEN_EMBEDDING)
            numbers = {image: GIVEN_EMBEDDING + index for index, image in enumerate(images)}
            return cls(array("i", map(numbers.get, tokens, tokens)), images)

    def unpacked(self) -> list[int]:
        ids, images = self.ids.tolist(), dict(enumerate(self.images, GIVEN_EMBEDDING))
        return list(map(images.get, ids, ids)) if images else ids
