"""A loaded environment, and the part of it that can be sent to another process."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from burnish.errors import InputError, shorten
from burnish.types import Environment, Task


@dataclass(frozen=True)
class Usage:
    """What loading needed of the user's own files."""

    files: list[str] = field(default_factory=list)
    import_roots: list[str] = field(default_factory=list)  # the folders that gave modules


@dataclass(frozen=True)
class Contents:
    """What the trainer knows of an environment, without running its code."""

    train: list[Task]
    dev: list[Task]
    description: str
    system: str | None = None  # the `system` param, where Burnish itself applies it
    reward_chosen: bool = True  # false where exact match is only the default
    warnings: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)


@dataclass(frozen=True)
class LoadedEnvironment:
    environment: Environment
    contents: Callable[[], Contents]  # apart, so that only one worker has to read a large file


def contents_of(environment: Any, place: str, description: str, **details: Any) -> Contents:
    mend = "Return an object with tasks(split), giving burnish.Task objects, and async run()."
    if not all(callable(getattr(environment, method, None)) for method in ("tasks", "run")):
        raise InputError("load_environment() gave no environment.", where=place, mend=mend)
    train, dev = (list(environment.tasks(split) or ()) for split in ("train", "dev"))
    if not train:
        raise InputError("tasks('train') is empty.", where=place, mend=mend)
    for task in train + dev:
        if not isinstance(task, Task) or not isinstance(task.metadata, dict):
            cause = f"tasks() gave {shorten(repr(task))}, not a Task with a dict for metadata."
            raise InputError(cause, where=place, mend=mend)
    return Contents(train, dev, description, **details)
