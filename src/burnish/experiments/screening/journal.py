"""A screening's progress file: its plan, then a JSON line for each attempt. A shard is one too."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import Field

from burnish.config.text import check_size, unreadable
from burnish.errors import BurnishError, InputError
from burnish.experiments.screening.plan import Pending, Plan
from burnish.runs.locks import try_lock
from burnish.training.amending import digest
from burnish.training.screened import (
    FORMAT_VERSION,
    MAX_BYTES,
    Digest,
    Entry,
    Manifest,
    Stored,
    unwrapped,
    validated,
)

MAX_SHARDS = 4096
_KIND, _NAME = "burnish screening", "progress file"
_OPENING = json.dumps({"kind": _KIND}).encode().removesuffix(b"}")
_MOST_BYTES = 16 * MAX_BYTES
_MEND = "Delete that line, and run its `env screen` again. If it is the first, delete the file."


class Header(Stored):
    shard: int = Field(ge=1, le=MAX_SHARDS)
    shards: int = Field(ge=1, le=MAX_SHARDS)
    plan: Plan


class Attempt(Stored):
    """It has a score, or else the error of its last try."""

    task: Digest
    attempt: int
    score: float | None = None
    error: str | None = None
    cut_off: bool = False


class _End(Stored):
    attempts: int  # so that a file that has lost lines does not pass for whole


@dataclass
class Progress:
    header: Header | None = None
    scored: dict[str, dict[int, Attempt]] = field(default_factory=lambda: defaultdict(dict))
    errors: dict[str, str] = field(default_factory=dict)
    attempts: int = 0
    is_finished: bool = False

    @classmethod
    def read(cls, path: Path) -> "Progress":
        progress = cls()
        try:
            check_size(path, "shard", _MOST_BYTES)
            with path.open("rb") as file:
                progress.load(file, path)
        except OSError as error:
            raise unreadable(path, "shard", error) from None
        return progress

    def load(self, file: BinaryIO, path: Path) -> int:
        """Gives the length of its whole lines. A kill may have torn the last."""
        end = number = 0
        while (line := file.readline(MAX_BYTES)).endswith(b"\n"):
            end, number = end + len(line), number + 1
            if line.strip():
                self.add(self._record(line, f"{path}:{number}"))
        torn = line.rstrip(b"\0")  # a power cut can leave zeros
        is_ours = self.header or _OPENING.startswith(torn[: len(_OPENING)])
        if len(line) == MAX_BYTES or not is_ours or (line and not (torn or end)):
            unwrapped(None, _KIND, _NAME, str(path))
        return end

    def add(self, record: Stored) -> None:
        self.is_finished = isinstance(record, _End) and record.attempts == self.attempts
        if isinstance(record, Header):
            self.header = record
        elif isinstance(record, Attempt):
            self.attempts += 1
            if record.score is None:
                self.errors[record.task] = record.error or ""
            else:
                self.scored[record.task].setdefault(record.attempt, record)

    def missing(self, task: Pending, plan: Plan) -> list[int]:
        scored = self.scored[task.digest]
        return [n for n in range(1, plan.settings.attempts + 1) if n not in scored]

    def attempts_at(self, task: Pending, plan: Plan) -> list[Attempt]:
        scored = self.scored[task.digest]
        return [scored[n] for n in range(1, plan.settings.attempts + 1) if n in scored]

    def entry(self, task: Pending, plan: Plan) -> Entry:
        if self.missing(task, plan):
            return Entry(id=task.id, digest=task.digest, error=self.errors.get(task.digest, ""))
        scores = [one.score for one in self.attempts_at(task, plan) if one.score is not None]
        passes = sum(score >= plan.settings.threshold for score in scores)
        return Entry(id=task.id, digest=task.digest, passes=passes)

    def _record(self, line: bytes, where: str) -> Stored:
        try:
            stored = json.loads(line)
        except (ValueError, RecursionError):
            stored = None
        shape: type[Stored] = Attempt
        if self.header is None or (isinstance(stored, dict) and "kind" in stored):
            shape, stored = Header, unwrapped(stored, _KIND, _NAME, where)
        elif isinstance(stored, dict) and "attempts" in stored:
            shape = _End
        if not isinstance(stored, dict) or stored.pop("check", None) != _check(stored):
            cause = f"A line of the {_NAME} is damaged, or was edited."
            raise InputError(cause, where=where, mend=_MEND)
        return validated(shape, stored, _NAME, where, _MEND)


def manifest_of(plan: Plan, shards: list[Progress]) -> Manifest:
    """With one shard's progress, and empty ones for the others, it holds that shard's tasks."""
    lists: dict[str, list[Entry]] = {
        name: list(value) for name, value in plan.settled if isinstance(value, list)
    }
    for place, task in enumerate(plan.pending):
        if (progress := shards[place % len(shards)]).header:
            entry = progress.entry(task, plan)
            if entry.passes is None:
                lists["unscreened"].append(entry)
            else:
                lists[task.side if plan.settings.keeps(entry.passes) else "rejected"].append(entry)
    return plan.settled.model_copy(update={"plan": plan.identity(), **lists})


class Journal:
    """A progress file that this process alone may write."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file, self.progress = path, file, Progress()

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator["Journal"]:
        elsewhere = "Name another manifest with --to."
        try:
            if path.exists() and not path.is_file():
                raise InputError(f"The {_NAME} is not a file.", where=str(path), mend=elsewhere)
            path.parent.mkdir(parents=True, exist_ok=True)
            file = try_lock(path)
        except OSError as error:
            cause = f"Cannot write the {_NAME}: {error.strerror}."
            raise InputError(cause, where=str(path), mend=elsewhere) from None
        if file is None:
            cause = "Another command is screening into this file."
            raise InputError(cause, where=str(path), mend=f"Wait for it. {elsewhere}")
        try:
            journal = cls(path, file)
            file.seek(0)
            end = journal.progress.load(file, path)
            with writing(path):
                file.truncate(end)
            try:
                yield journal
            finally:
                if not journal.progress.attempts and not journal.progress.is_finished:
                    path.unlink(missing_ok=True)
        finally:
            with suppress(OSError):  # what is still buffered has been reported as unwritten
                file.close()

    def begin(self, header: Header) -> None:
        """Scores hold for any plan with the same draws, so the limit or the range may change."""
        old = self.progress.header
        if old and any(self.progress.scored.values()):
            names = ("environment", "policy", "seed")
            if changes := old.plan.settings.differences(header.plan.settings, *names):
                raise InputError(
                    f"An earlier screening's attempts differ from this one's in "
                    f"{', '.join(changes)}.",
                    where=str(self.path),
                    mend="Go back to its settings to resume it. Or delete that file, or name "
                    "another manifest with --to.",
                )
        if header != old:
            self._append(header, {"kind": _KIND, "format": FORMAT_VERSION})

    def record(self, attempt: Attempt) -> None:
        self._append(attempt, {})

    def finish(self) -> None:
        if not self.progress.is_finished:
            self._append(_End(attempts=self.progress.attempts), {})
        self.sync()

    def sync(self) -> None:
        with writing(self.path):
            os.fsync(self._file.fileno())

    def _append(self, record: Stored, head: dict[str, Any]) -> None:
        fields = record.model_dump(exclude_defaults=True)
        with writing(self.path):
            self._file.write(json.dumps(head | fields | {"check": _check(fields)}).encode() + b"\n")
            self._file.flush()
        self.progress.add(record)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BurnishError(
            f"Cannot write the file: {error.strerror}.",
            where=str(path),
            mend="Check the disk's space and the folder's permissions. The same command resumes.",
        ) from None


def _check(fields: dict[str, Any]) -> str:
    return digest(fields)[:8]
