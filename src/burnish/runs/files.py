"""Writing that a kill or a power cut cannot tear, and reading what was written."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from burnish.errors import InputError
from burnish.redaction import redact

PARTIAL = ".partial-"


def replace_file(path: Path, data: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(PARTIAL + path.name)
    partial.unlink(missing_ok=True)  # it might be a link
    partial.write_bytes(data)
    _sync(partial)
    partial.replace(path)
    _sync(path.parent)


def append_line(path: Path, line: bytes) -> None:
    """A last line that a kill cut short is dropped first."""
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read() not in (b"", b"\n"):
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
        file.write(line)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A folder to fill, which then takes its real name in one move."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    holder = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=destination.parent))
    try:
        folder = holder / destination.name
        folder.mkdir()
        yield folder
        for weights in folder.glob("*.safetensors"):  # that library ignores the user's umask
            weights.chmod(folder.stat().st_mode & 0o666)
        for parent, _, names in os.walk(folder):
            for path in (*(Path(parent, name) for name in names), Path(parent)):
                if not path.is_symlink():
                    _sync(path)
        folder.rename(destination)
        _sync(destination.parent)
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def dump(value: Any, indent: int | None = None) -> bytes:
    text = json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False, default=str)
    return text.encode(errors="replace") + b"\n"


def dump_redacted(value: Any, indent: int | None = None) -> bytes:
    return dump(redact(value), indent)


def parse(data: bytes, place: str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise InputError(
            "A file of the run is damaged.",
            where=place,
            mend="Restore it. Or start again under another --name, and remove the folder by hand.",
        ) from None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(*([OSError] if path.is_dir() else [])):  # some file systems cannot
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
