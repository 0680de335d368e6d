"""A long list, a page at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Generic, Self, TypeVar

from fastapi import Query

PageNumber = Annotated[int, Query(ge=1, le=10**9)]
Step = Annotated[int | None, Query(ge=1, le=10**10)]
Search = Annotated[str, Query(max_length=200)]

Item = TypeVar("Item")


@dataclass(frozen=True)
class Page(Generic[Item]):
    items: Sequence[Item]
    number: int
    last: int
    start: int  # the items before it
    total: int

    @classmethod
    def of(cls, items: Sequence[Item], number: int, size: int) -> Self:
        """A page beyond the end is the last, since a list may shrink under a link to it."""
        last = max(math.ceil(len(items) / size), 1)
        start = (min(number, last) - 1) * size
        return cls(items[start : start + size], min(number, last), last, start, len(items))
