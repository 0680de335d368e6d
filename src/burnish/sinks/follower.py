"""The program that feeds one sink from the run's files, until training ends."""

import os
import select
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

from burnish.errors import shorten
from burnish.redaction import protect
from burnish.runs.folder import RunFolder
from burnish.sinks.points import Point, PointReader
from burnish.sinks.processes import SUCCEEDED, TITLES, exit_with_descendants, tell

_POLL_SECONDS = 1.0


class Sink(Protocol):
    """Each attempt sends a sink the whole run, from its first point."""

    def __init__(self, run: RunFolder, say: Callable[[str], None], **settings: Any) -> None: ...
    def send(self, point: Point) -> None: ...
    def finish(self, succeeded: bool) -> None: ...


def main(name: str, settings: dict[str, Any], path: str, secret_names: list[str]) -> None:
    protect(secret_names)
    keeper, say = _take_over(0), partial(tell, _take_over(1))
    run = RunFolder(Path(path))
    try:
        open_sink: type[Sink] = import_module(f"burnish.sinks.{name}").Sink
        with FileLock(run.path / f".{name}.lock"):  # a killed attempt's sink may still be ending
            _follow(run, open_sink(run, say, **settings), keeper)
    except Exception as error:
        if isinstance(error, ImportError) and (error.name or "").partition(".")[0] == name:
            say(f"warning: {TITLES[name]} is not installed: pip install 'burnish[{name}]'")
        else:
            reason = shorten(f"{type(error).__name__}: {error}", 300)
            say(f"warning: {TITLES[name]} has stopped. Training is unaffected. {reason}")
    exit_with_descendants()


def _take_over(standard: int) -> int:
    """Moves a standard stream out of the libraries' reach: they can neither prompt nor print."""
    private = os.dup(standard)
    os.dup2(os.open(os.devnull, os.O_RDWR), standard)
    return private


def _follow(run: RunFolder, sink: Sink, keeper: int) -> None:
    reader, ended = PointReader(run), False
    while not ended:
        ended = bool(select.select([keeper], [], [], _POLL_SECONDS)[0])
        for point in reader.read():
            sink.send(point)
    sink.finish(os.read(keeper, 1) == SUCCEEDED)
