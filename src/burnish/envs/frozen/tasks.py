"""The tasks of a split as JSON lines, which read back exactly."""

import base64
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from burnish.envs.workers.sealing import SealedTask
from burnish.errors import InputError
from burnish.redaction import redact, secrets
from burnish.types import Task

TASKS_FOLDER = "tasks"
SPLITS = ("train", "dev")
# Escapes would not do: two that spell halves of a character are read back as one.
_ENCODING = ("utf-8", "surrogatepass")
_encode = json.JSONEncoder(ensure_ascii=False).encode


def tasks_file(folder: Path, split: str) -> Path:
    return folder / TASKS_FOLDER / f"{split}.jsonl"


def write_tasks(tasks: Iterable[Task], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, _any_integer():
        file.writelines(_lines(tasks))


def stored_bytes(tasks: Iterable[Task]) -> int:
    with _any_integer():
        return sum(map(len, _lines(tasks)))


def any_mentions(tasks: Iterable[Task], text: str) -> bool:
    escaped = _encode(text)[1:-1]
    with _any_integer():
        return any(escaped in _encode([task.output, task.metadata]) for task in tasks)


def stored_tasks(path: Path) -> list[Task]:
    with path.open("rb") as file, _any_integer():
        return [_task(line) for line in file]


def _lines(tasks: Iterable[Task]) -> Iterator[bytes]:
    known = [
        (name, _encode(value)[1:-1], value.encode(*_ENCODING)) for value, name in secrets().items()
    ]
    for task in tasks:
        row = {
            "id": task.id,
            "input": task.input,
            "output": task.output,
            "metadata": task.metadata,
            "place": task._place,
        }
        if task._images:
            row["images"] = task._images
        original = task.original if isinstance(task, SealedTask) else b""
        if original:
            row["original"] = base64.b64encode(original).decode()
        line = _encode(row)
        for name, escaped, raw in known:
            if escaped in line or raw in original:
                raise InputError(
                    f"The task holds the value of {name}, which would be stored with the run.",
                    where=redact(task.where),
                    mend=f"Take it out, and read os.environ[{name!r}] where it is needed.",
                )
        yield f"{line}\n".encode(*_ENCODING)


def _task(line: bytes) -> Task:
    row = json.loads(line.decode(*_ENCODING))
    parts = row["id"], row["input"], row["output"], row["metadata"]
    private = {"_place": row["place"], "_images": tuple(row.get("images", ()))}
    if "original" in row:
        return SealedTask(*parts, **private, original=base64.b64decode(row["original"]))
    return Task(*parts, **private)


@contextmanager
def _any_integer() -> Iterator[None]:
    """Python otherwise refuses to convert one of more than 4,300 digits."""
    limit = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    try:
        yield
    finally:
        sys.set_int_max_str_digits(limit)
