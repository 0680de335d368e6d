"""TensorBoard's event files: one for each attempt, which supersedes those before it."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from burnish.runs.folder import RunFolder
from burnish.sinks.points import Point


class Sink:
    def __init__(self, run: RunFolder, say: Callable[[str], None], folder: str | None) -> None:
        path = Path(folder, run.path.name) if folder else run.path / "tensorboard"
        path.mkdir(parents=True, exist_ok=True)
        # Files are read in the order of their names.
        self._writer = RecordWriter((path / f"events.out.tfevents.{time.time_ns()}").open("xb"))
        self._write(file_version="brain.Event:2")
        # Purging only the abandoned steps would miss those that a killed attempt never wrote.
        self._write(step=0, session_log=SessionLog(status=SessionLog.START))

    def send(self, point: Point) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in point.values.items()]
        self._write(step=point.step, summary=Summary(value=values))

    def finish(self, succeeded: bool) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()
