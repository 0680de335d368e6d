"""The file that `predict` writes: a JSON line for each row, in order, and nothing beside it.

Each line names its job, so the file alone says what may be resumed onto it.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from burnish.errors import BurnishError, InputError
from burnish.runs.files import dump, dump_redacted
from burnish.runs.folder import Record
from burnish.runs.locks import try_lock

_PARTS = ("another adapter", "another input file, or an earlier version of it", "other settings")
_LONGEST_LINE = 2**28
_ELSEWHERE = "Name another file with --to, or delete this one. It has been left as it is."


def job_id(adapter: Any, inputs: Any, settings: Any) -> str:
    """Three digests, so that a refusal can say what differs."""
    return "-".join(
        hashlib.sha256(dump(one)).hexdigest()[:10] for one in (adapter, inputs, settings)
    )


@dataclass
class PredictionFile:
    path: Path
    job: str
    _file: BinaryIO
    rows: int = 0
    errors: int = 0
    truncated: int = 0
    first_error: str | None = None

    @classmethod
    @contextmanager
    def open(cls, path: Path, job: str) -> Iterator["PredictionFile"]:
        """Locks it, counts the records that are there, and drops a last one that is torn."""
        try:
            if path.exists() and not path.is_file():
                raise InputError("The output is not a file.", where=str(path), mend="Name another.")
            path.parent.mkdir(parents=True, exist_ok=True)
            file = try_lock(path)
        except OSError as error:
            cause, mend = f"Cannot write the output: {error.strerror}.", "Name another with --to."
            raise InputError(cause, where=str(path), mend=mend) from None
        if file is None:
            cause, mend = "Another command is writing this file.", "Wait for it, or change --to."
            raise InputError(cause, where=str(path), mend=mend)
        try:
            opened = cls(path, job, file)
            opened._recover()
            yield opened
        finally:
            with suppress(OSError):  # what is still buffered has been reported as unwritten
                file.close()

    def append(self, fields: Record) -> None:
        # A tool call's arguments may hold NaN, which JSON has only as text.
        fields = json.loads(json.dumps(fields, default=str), parse_constant=str)
        record = {"job": self.job, "row": self.rows + 1} | fields
        with self._writing():
            self._file.write(dump_redacted(record))
            self._file.flush()
        self._count(record)

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())

    def _recover(self) -> None:
        file, end = self._file, 0
        file.seek(0)
        while (line := file.readline(_LONGEST_LINE)).endswith(b"\n"):
            self._count(self._checked(line))
            end += len(line)
        opening = dump({"job": self.job}).removesuffix(b"}\n")
        torn = line.rstrip(b"\0")  # a power cut can leave zeros
        if not opening.startswith(torn[: len(opening)]) or (line and not (torn or end)):
            self._checked(line)
        with self._writing():
            file.truncate(end)

    def _checked(self, line: bytes) -> Record:
        place = f"{self.path}:{self.rows + 1}"
        try:
            record = json.loads(line)
            parts = list(zip(_PARTS, record["job"].split("-"), self.job.split("-"), strict=True))
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
            cause = "The output holds something that is not a prediction."
            raise InputError(cause, where=place, mend=_ELSEWHERE) from None
        if differences := [part for part, theirs, ours in parts if theirs != ours]:
            cause = f"The output holds predictions made with {' and '.join(differences)}."
            raise InputError(cause, where=place, mend=_ELSEWHERE)
        if record.get("row") != self.rows + 1:
            cause = "The output's lines have been removed or reordered, so it cannot be resumed."
            raise InputError(cause, where=place, mend=_ELSEWHERE)
        return dict(record)

    def _count(self, record: Record) -> None:
        self.rows += 1
        self.truncated += record.get("finish_reason") == "length"
        if error := record.get("error"):
            self.errors += 1
            self.first_error = self.first_error or f"{record.get('id')}: {error}"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BurnishError(
                f"Cannot write the output: {error.strerror}.",
                where=str(self.path),
                mend="Free some disk space. The same command then resumes.",
            ) from None
