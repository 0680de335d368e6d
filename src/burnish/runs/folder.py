"""A run's folder: what is stored where, and how it is written so that a kill cannot tear it."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from burnish.errors import InputError, shorten

FORMAT_VERSION = 1
_NAME = re.compile(r"\w[\w .+=@,()-]{0,99}")

Record = dict[str, Any]


def runs_root() -> Path:
    return Path(os.environ.get("BURNISH_RUNS") or "runs")


def is_run_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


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
    def adapter(self) -> Path:
        return self.path / "adapter"

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def check_not_foreign(self) -> None:
        if not self.exists() and (self.path.is_file() or any(self.path.glob("*"))):
            raise InputError(
                "Something that is not a run already has this run's name.",
                where=str(self.path),
                mend="Move it, or choose another --name.",
            )

    def create(self, manifest: Record) -> None:
        """The folder appears whole, or not at all."""
        try:
            with staged(self.path) as folder:
                RunFolder(folder).write("run.json", {"format": FORMAT_VERSION} | manifest)
                RunFolder(folder).set_state("queued")
        except OSError as error:
            raise InputError(
                f"Cannot create the run's folder: {error.strerror}.",
                where=str(self.path),
                mend="Choose another --name, or set BURNISH_RUNS to a folder that you can write.",
            ) from None

    def manifest(self) -> Record:
        manifest: Record = self.read("run.json")
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT_VERSION:
            raise InputError(
                "The run is not in a format that this version of Burnish reads.",
                where=str(self.path / "run.json"),
                mend="Upgrade Burnish, or choose another --name.",
            )
        return manifest

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held by the one process that trains this run. It ends with that process."""
        try:
            held = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another process is training the run {self.path.name!r}.",
                where=str(self.path),
                mend="Wait for it, or choose another --name.",
            ) from None
        with held:
            yield

    def state(self) -> str:
        states = [event["state"] for event in self.lines("events.jsonl") if "state" in event]
        return str(states[-1]) if states else "queued"

    def ended_empty(self) -> bool:
        """Whether the run stopped with nothing learned, so that a mended job may take its name."""
        if not self.exists() or self.checkpoint_steps() or self.adapter.exists():
            return False
        state = self.state()
        return state in ("failed", "cancelled") or (state == "running" and not self._is_held())

    def _is_held(self) -> bool:
        with suppress(InputError), self.locked():
            return False
        return True

    def set_state(self, state: str, **details: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self.append("events.jsonl", {"time": now, "state": state} | details)

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def checkpoint_steps(self) -> list[int]:
        names = (path.name for path in self.path.glob("checkpoints/step-*"))
        return sorted(int(name[5:]) for name in names if name[5:].isdecimal())

    def set_aside(self, path: Path) -> Path:
        """Moves the run, or a part of it, out of the way. Nothing is deleted."""
        shelf = path.parent / ".set-aside"
        shelf.mkdir(exist_ok=True)
        return path.replace(Path(tempfile.mkdtemp(prefix=f"{path.name}-", dir=shelf)) / path.name)

    def read(self, name: str) -> Any:
        """A JSON file's value, or None if there is no such file."""
        path = self.path / name
        return _parse(path.read_bytes(), str(path)) if path.exists() else None

    def write(self, name: str, value: Any) -> None:
        self._replace(name, _dump(value, indent=2))

    def lines(self, name: str) -> list[Record]:
        """A JSON Lines file's records. A last line that a kill cut short is left out."""
        path = self.path / name
        whole = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [_parse(line, f"{path}:{number}") for number, line in enumerate(whole, start=1)]

    def write_lines(self, name: str, records: Iterable[Record]) -> None:
        self._replace(name, b"".join(map(_dump, records)))

    def append(self, name: str, record: Record) -> None:
        with (self.path / name).open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            if file.read() not in (b"", b"\n"):
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
            file.write(_dump(record))
            file.flush()
            os.fsync(file.fileno())

    def log(self, line: str) -> None:
        with (self.path / "log.txt").open("a", encoding="utf-8", errors="replace") as file:
            file.write(line + "\n")

    def _replace(self, name: str, data: bytes) -> None:
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        partial.write_bytes(data)
        _sync(partial)
        partial.replace(path)


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A folder to fill, which then takes its real name in one move."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    holder = Path(tempfile.mkdtemp(prefix=".partial-", dir=destination.parent))
    try:
        folder = holder / destination.name
        folder.mkdir()
        yield folder
        for file in folder.iterdir():
            file.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the user's umask
            _sync(file)
        folder.rename(destination)
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def _sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _dump(value: Any, indent: int | None = None) -> bytes:
    text = json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False, default=str)
    return text.encode(errors="replace") + b"\n"


def _parse(data: bytes, place: str) -> Any:
    try:
        return json.loads(data)
    except ValueError:
        raise InputError(
            "A file of the run is damaged.",
            where=place,
            mend="Restore it, or start again under another --name.",
        ) from None
