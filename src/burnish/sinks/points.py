"""A run's growing metrics and scores, as one ordered series of named numbers."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from burnish.redaction import redact
from burnish.runs.folder import METRICS_FILE, SCORES_FILE, RunFolder


@dataclass(frozen=True)
class Point:
    step: int
    is_evaluation: bool
    values: dict[str, float]

    @property
    def position(self) -> int:
        """Its place in the series, which is the same in every attempt."""
        return 2 * self.step + self.is_evaluation


class PointReader:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._offsets: dict[str, int] = {}
        self._waiting: list[Point] = []
        self._trained_step, self._position = 0, -1

    def read(self) -> Iterator[Point]:
        """The new points. One that would repeat a position, or go back, is left out."""
        # Steps are read first, so every score that was written before one of them is seen too.
        for line in self._new_lines(METRICS_FILE):
            self._trained_step, named = line.pop("step"), line.pop("metrics", None) or {}
            values = _numbers("environments", line.pop("environments", None) or {})
            values |= _numbers("train", line) | _numbers("metrics", named)
            self._waiting.append(Point(self._trained_step, False, values))
        for line in self._new_lines(SCORES_FILE):
            self._waiting.append(Point(line.pop("step"), True, _numbers("eval", line)))
        points, self._waiting = self._waiting, []
        for point in sorted(points, key=lambda point: point.position):
            if point.step > self._trained_step:  # its step was written between the two reads
                self._waiting.append(point)
            elif point.position > self._position:
                self._position = point.position
                yield point

    def _new_lines(self, name: str) -> list[Any]:
        with suppress(FileNotFoundError), (self._run.path / name).open("rb") as file:
            file.seek(self._offsets.get(name, 0))
            *whole, unfinished = file.read().split(b"\n")
            self._offsets[name] = file.tell() - len(unfinished)
            return list(redact([json.loads(line) for line in whole]))
        return []


def _numbers(group: str, record: dict[str, Any]) -> dict[str, float]:
    """The prefix keeps a user's name, such as `loss` or `_step`, from meaning anything else."""
    numbers: dict[str, float] = {}
    for name, value in record.items():
        if isinstance(value, dict):
            numbers |= _numbers(f"{group}/{name}", value)
        elif isinstance(value, int | float):
            numbers[f"{group}/{name}"] = float(value)
    return numbers
