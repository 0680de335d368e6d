"""Tells whether files have changed, without reading them."""

import os
from collections.abc import Iterable
from pathlib import Path

Stamp = tuple[tuple[int, int, int] | None, ...]


def stamp_of(folder: Path | str, names: Iterable[str]) -> Stamp:
    """Take it before reading, so that a write in between counts as a change."""
    return tuple(_of_file(f"{folder}/{name}") for name in names)


def _of_file(path: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns
