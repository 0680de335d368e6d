"""What the adapters for other projects' formats have in common."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from burnish.envs.data.dataset import hold_out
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


def hold_out_games(tasks: list[Task]) -> tuple[list[Task], list[Task]]:
    train, dev = hold_out(tasks)
    if dev:
        return train, dev
    # A game may open every row with the same words, and differ only in what it keeps secret.
    held = {task.id for task in hold_out([Task(t.id, _fingerprint(t)) for t in tasks])[1]}
    return [t for t in tasks if t.id not in held], [t for t in tasks if t.id in held]


def _fingerprint(task: Task) -> str:
    return json.dumps([task.input, row_of(task).get("output"), task.metadata], default=str)
