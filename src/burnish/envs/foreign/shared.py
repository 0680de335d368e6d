"""What the adapters for other projects' formats have in common."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from burnish.types import Task

T = TypeVar("T")


@dataclass(frozen=True)
class RowTask(Task):
    """Carries the row that the other project's code expects, to whichever worker plays it."""

    row: dict[str, Any] = field(kw_only=True, repr=False)


def row_of(task: Task) -> dict[str, Any]:
    assert isinstance(task, RowTask), "an adapter plays only its own tasks"
    return task.row


def named_apart(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """A repeated name gets a number, so that no value is lost."""
    named: dict[str, T] = {}
    for name, value in pairs:
        free, count = name, 1
        while free in named:
            count += 1
            free = f"{name}_{count}"
        named[free] = value
    return named
