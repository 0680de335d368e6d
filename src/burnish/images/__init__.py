"""Images among token ids, such that equal ids always mean an equal context."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Self

from burnish.types import Ids

# From a sequence's image files to the model's keyword arguments, for a batch of one.
Processor = Callable[[Sequence[bytes]], dict[str, Any]]


class ImageToken(int):
    """Stands where the model's placeholder would. Its value is negative, and digests the image.

    So forests and caches, which compare ids, never take one image for another.
    """

    placeholder: int
    image: bytes
    processor: Processor

    def __new__(cls, placeholder: int, image: bytes, ordinal: int, processor: Processor) -> Self:
        """`ordinal` counts the conversation's images, since one may be shown twice."""
        digest = hashlib.sha256(b"%d:%b" % (ordinal, image)).digest()
        token = super().__new__(cls, -1 - int.from_bytes(digest[:6]))
        token.placeholder, token.image, token.processor = placeholder, image, processor
        return token


def with_placeholders(ids: Sequence[int]) -> Ids:
    return tuple(one.placeholder if isinstance(one, ImageToken) else one for one in ids)


def image_inputs(ids: Sequence[int]) -> dict[str, Any]:
    """What the model needs beside these ids. Nothing, if they hold no image."""
    tokens = list(dict.fromkeys(one for one in ids if isinstance(one, ImageToken)))
    return tokens[0].processor([token.image for token in tokens]) if tokens else {}
