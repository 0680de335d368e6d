"""Lets tasks hold any object, although the trainer never imports the code that defines it."""

import re
from dataclasses import dataclass, field
from typing import Any

from burnish.errors import InputError, shorten
from burnish.types import Task

_SCALARS = (str, int, float, bool, type(None))
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclass(frozen=True)
class SealedTask(Task):
    """A likeness in plain values. Only a worker opens the original."""

    original: bytes = field(default=b"", kw_only=True, compare=False, repr=False)


def seal(task: Task) -> Task:
    parts = [task.id, task.input, task.output, task.metadata]
    try:
        if type(task) is Task and _is_plain(parts):
            return task
        import cloudpickle

        original = cloudpickle.dumps(task)
        return SealedTask(
            *_likeness(parts), _place=task._place, _images=task._images, original=original
        )
    except Exception as error:  # an object's own code decides how it fails
        raise InputError(
            f"The task holds something that cannot be copied to a worker: {shorten(error)}",
            where=task.where,
            mend="Keep connections, locks and the like on the environment, not in its tasks.",
        ) from None


def unseal(task: Task) -> Task:
    if not isinstance(task, SealedTask):
        return task
    import cloudpickle

    original: Task = cloudpickle.loads(task.original)
    return original


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    return type(value) in _SCALARS or (type(value) is list and all(map(_is_plain, value)))


def _likeness(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, dict):
        return {str(_likeness(key)): _likeness(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_likeness(item) for item in value]
    if isinstance(value, str):
        return "".join(value)
    if hasattr(value, "tolist"):  # numpy's numbers and arrays
        return _likeness(value.tolist())
    return "".join(_ADDRESS.split(str(value)))  # an address would change the tasks' digest
