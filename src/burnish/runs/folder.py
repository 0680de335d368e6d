"""A run's folder: how it is recognised, read and written, and what may be removed from it."""

import errno
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from burnish.errors import InputError, RunError, shorten
from burnish.redaction import redact
from burnish.runs.files import (
    PARTIAL,
    append_line,
    dump,
    dump_redacted,
    parse,
    replace_file,
    staged,
)
from burnish.runs.locks import Lock, is_locked, try_lock

FORMAT_VERSION = 1
MANIFEST_FILE, EVENTS_FILE, METRICS_FILE = "run.json", "events.jsonl", "metrics.jsonl"
VERDICT_FILE, SCORES_FILE, LOG_FILE = "verdict.json", "eval/scores.jsonl", "log.txt"
ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MARK = "burnish run"
_OWNER_LOCK, _WORKER_LOCK, _STOP_MARKER, _RESERVE = ".lock", ".worker-lock", ".stop", ".reserve"
_RESERVE_BYTES = 2**17
_NAME = re.compile(r"\w[\w .+=@,()-]{0,99}")

Record = dict[str, Any]


class NotARun(InputError):
    """Something of the user's own, which Burnish leaves alone."""


def runs_root() -> Path:
    return Path(os.environ.get("BURNISH_RUNS") or "runs").expanduser()


def is_run_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def has_run(name: str) -> bool:
    """Whether the runs folder has one of that name, which may be any text."""
    return is_run_name(name) and RunFolder.named(name).exists()


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def named(cls, name: str) -> "RunFolder":
        if not is_run_name(name):
            raise InputError(
                f"{shorten(name)!r} cannot name a run.",
                where="--name",
                mend="Use up to 100 letters, digits, dots, dashes and underscores. "
                "To keep runs elsewhere, set BURNISH_RUNS.",
            )
        return cls(runs_root() / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    def has_adapter(self) -> bool:
        return all((self.adapter / name).is_file() for name in (ADAPTER_CONFIG, _ADAPTER_WEIGHTS))

    def attempt_folder(self, attempt: int) -> Path:
        return self.path / "attempts" / str(attempt)

    def exists(self) -> bool:
        return os.path.isfile(self.path / MANIFEST_FILE)  # noqa: PTH113 (never an error)

    def check_not_foreign(self) -> None:
        taken = self.path.is_symlink() or self.path.is_file() or any(self.path.glob("*"))
        if taken and not self.exists():
            raise self._foreign()

    def create(self, fill: Callable[["RunFolder"], Record]) -> Lock | None:
        """The folder appears whole and claimed, or not at all. None if another was quicker."""
        try:
            with staged(self.path) as folder:
                new = RunFolder(folder)
                identity = {"kind": _MARK, "format": FORMAT_VERSION, "id": uuid.uuid4().hex}
                new.write_manifest(identity | fill(new))
                claim = new.claim()
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENOTEMPTY) and self.exists():
                return None
            raise InputError(
                f"Cannot create the run's folder: {error.strerror}.",
                where=str(self.path),
                mend="Choose another --name, or set BURNISH_RUNS to a folder that you can write.",
            ) from None
        return claim

    def manifest(self) -> Record:
        manifest = self.read(MANIFEST_FILE)
        version = manifest.get("format") if isinstance(manifest, dict) else None
        if type(version) is not int or manifest.get("kind") != _MARK:
            raise self._foreign()
        if version != FORMAT_VERSION:
            raise InputError(
                f"The run is in format {version}, and this version of Burnish reads format "
                f"{FORMAT_VERSION}. A newer Burnish made it.",
                where=str(self.path / MANIFEST_FILE),
                mend="Upgrade Burnish. The run has been left as it is.",
            )
        return dict(manifest)

    def write_manifest(self, manifest: Record) -> None:
        replace_file(self.path / MANIFEST_FILE, dump(manifest, indent=2))

    def claim(self) -> Lock | None:
        """The right to launch, change or delete the run. A supervisor holds it while it lives."""
        return try_lock(self.path / _OWNER_LOCK)

    def is_claimed(self) -> bool:
        return is_locked(self.path / _OWNER_LOCK)

    def claim_work(self) -> Lock | None:
        """The right to train. A worker that outlives its supervisor keeps it while it saves."""
        return try_lock(self.path / _WORKER_LOCK)

    def has_worker(self) -> bool:
        return is_locked(self.path / _WORKER_LOCK)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write to the run's folder: {shorten(error.strerror or error)}.",
                where=str(self.path),
                mend="Free some disk space, or check its permissions. Then try again.",
            ) from None

    def ask_to_stop(self) -> None:
        (self.path / _STOP_MARKER).touch()

    def is_asked_to_stop(self) -> bool:
        return (self.path / _STOP_MARKER).exists()

    def submit(self, launcher: str, **details: Any) -> None:
        """Records the intent to run, before anything is started."""
        (self.path / _STOP_MARKER).unlink(missing_ok=True)
        replace_file(self.path / _RESERVE, os.urandom(_RESERVE_BYTES))
        self.record("submitted", state="queued", launcher=launcher, **details)

    def record(self, event: str, **details: Any) -> None:
        entry = {"time": now(), "event": event} | details
        try:
            self.append(EVENTS_FILE, entry)
        except OSError:  # the reserve is there so that a full disk can be reported
            (self.path / _RESERVE).unlink(missing_ok=True)
            self.append(EVENTS_FILE, entry)

    def events(self) -> list[Record]:
        return self.lines(EVENTS_FILE)

    def state(self) -> str:
        """As last recorded. `status` knows whether it is still true."""
        states = [event["state"] for event in self.events() if "state" in event]
        return str(states[-1]) if states else "queued"

    def read(self, name: str) -> Any:
        """A JSON file's value, or None if there is no such file."""
        data = self._bytes(name)
        return None if data is None else parse(data, str(self.path / name))

    def write(self, name: str, value: Any) -> None:
        replace_file(self.path / name, dump_redacted(value, indent=2))

    def lines(self, name: str) -> list[Record]:
        """A JSON Lines file's records, without any that are torn or damaged."""
        records = []
        for line in (self._bytes(name) or b"").split(b"\n")[:-1]:
            with suppress(InputError):
                records.append(parse(line, name))
        return [record for record in records if isinstance(record, dict)]

    def write_lines(self, name: str, records: Iterable[Record]) -> None:
        replace_file(self.path / name, b"".join(map(dump, redact(list(records)))))

    def append(self, name: str, record: Record) -> None:
        append_line(self.path / name, dump_redacted(record))

    def log(self, line: str) -> None:
        """One unbuffered write. A run is never lost for the sake of its log."""
        with suppress(OSError), (self.path / LOG_FILE).open("ab", buffering=0) as file:
            file.write(redact(f"{line}\n").encode(errors="replace"))

    def capture_output(self) -> None:
        """Sends all that this process prints to the log."""
        with suppress(OSError), (self.path / LOG_FILE).open("ab") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)

    def holds(self, path: Path) -> bool:
        return path.parent.resolve().is_relative_to(self.path.resolve())

    def remove(self, path: Path) -> bool:
        """The only way that Burnish deletes: within a folder that it marked, and past no link."""
        self.manifest()
        if not self.holds(path):
            return False
        _discard(path)
        return True

    def delete(self) -> None:
        self.manifest()
        while self.has_worker():  # one that lost its supervisor has a few seconds left
            time.sleep(0.05)
        if self.path.is_symlink():
            raise InputError(
                "The run's name is a link to another folder.",
                where=str(self.path),
                mend=f"Remove the link yourself, or delete the run as {self.path.resolve()}.",
            )
        _discard(self.path.resolve())

    def give_up_name(self) -> Path:
        """Moves the whole run out of the way. Nothing is deleted."""
        shelf = self.path.parent / ".set-aside"
        shelf.mkdir(exist_ok=True)
        return self.path.replace(Path(tempfile.mkdtemp("", f"{self.name}-", shelf), self.name))

    def _bytes(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise InputError(
                f"Cannot read a file of the run: {error.strerror}.",
                where=str(self.path / name),
                mend="Check its permissions.",
            ) from None

    def _foreign(self) -> NotARun:
        return NotARun(
            "Something that is not a Burnish run has this run's name.",
            where=str(self.path),
            mend="Move it, or choose another --name. It has been left as it is.",
        )


def _discard(path: Path) -> None:
    """A folder loses its name first, so that a kill leaves no half of it under that name."""
    if path.is_symlink() or not path.is_dir():
        path.unlink()
    else:
        shutil.rmtree(path.rename(path.with_name(PARTIAL + uuid.uuid4().hex)))
