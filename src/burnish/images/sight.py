"""Whether what a row only names, in a column or beside a message, is read as an image.

It is ambient, because an environment's own code reads rows without knowing the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

Sight = Literal["text", "images", "readable images"]  # the last reads other rows as "text" does

SIGHT = ContextVar[Sight]("sight", default="text")


@contextmanager
def seeing(sight: Sight) -> Iterator[None]:
    before = SIGHT.set(sight)
    try:
        yield
    finally:
        SIGHT.reset(before)
