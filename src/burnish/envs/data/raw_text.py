"""Rows of raw text, which SFT learns whole, and which nothing asks or scores."""

from collections.abc import Iterable, Mapping
from typing import Any

from burnish.envs.data.names import Columns, fold
from burnish.errors import InputError, shorten
from burnish.types import Task, as_text

_MARK = "_raw_text"  # in a task's metadata


def holds_raw_text(row: Mapping[str, Any], columns: Columns) -> bool:
    """Beside another column, `text` is as likely to be a classifier's input."""
    return len(row) == 1 and fold(*row) == "text" and not (columns.input or columns.output)


def raw_task(row: Mapping[str, Any], id_: str, place: str) -> Task | None:
    """None for a blank row, of which corpora have many."""
    (value,) = row.values()
    if isinstance(value, list | dict):
        cause = f"The row's text is {shorten(as_text(value), 40)}, not text."
        raise InputError(cause, mend="Make it a string. Call a column of messages `messages`.")
    text = "" if value is None else as_text(value)
    return Task(id_, text, metadata={_MARK: True}, _place=place) if text.strip() else None


def is_raw(task: Task) -> bool:
    return _MARK in task.metadata


def check_unmixed(tasks: Iterable[Task]) -> None:
    firsts: dict[bool, Task] = {}
    for task in tasks:
        firsts.setdefault(is_raw(task), task)
        if len(firsts) > 1:
            raise InputError(
                f"The data mixes raw text ({firsts[True].where}) with rows that ask for a reply "
                f"({firsts[False].where}).",
                where=task.where,
                mend="Keep one kind of row, and train on the other in a run of its own.",
            )


def unused_with_raw_text(what: str, key: str = "", where: str = "") -> InputError:
    cause = f"{what} would be ignored, because rows of raw text are neither asked nor scored."
    mend = 'Remove it, or use the rows as prompts with params = { input = "text" }.'
    return InputError(cause, key=key, where=where, mend=mend)
