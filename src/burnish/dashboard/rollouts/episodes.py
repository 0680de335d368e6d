"""The step files in a run's `rollouts/`, which are added and replaced while they are read."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from burnish.errors import InputError

_STEP_FILE = re.compile(r"step-([1-9][0-9]{0,9})\.jsonl")
_GROUP = re.compile(rb'\{"group": ([0-9]{1,10}),')
LARGEST_NUMBER = 10**10 - 1  # of a step or a group

Number = Annotated[float, Field(gt=-1e300, lt=1e300)]  # sums of these stay finite


class Turn(BaseModel):
    text: str
    finish_reason: str = "stop"
    logprobs: list[float] = Field(
        default_factory=list, exclude=True
    )  # unlike the ids, never redacted
    divergence: list[Number] = Field(default_factory=list, exclude=True)


class Episode(BaseModel):
    """A line of a step file. Leaving the ids unread makes it four times as fast as `json`."""

    group: int = Field(ge=0, le=LARGEST_NUMBER)
    task: str | int
    environment: str | None = None
    input: Any = None
    reward: Number | None = None
    metrics: dict[str, Number] = Field(default_factory=dict)
    per_turn: list[Number] | None = None
    advantage: Number | list[Number] | None = None
    error: str | None = None
    cap: str | None = None
    messages: list[dict[str, Any]] | None = None
    turns: list[Turn]

    @property
    def tokens(self) -> int:
        return sum(len(turn.logprobs) for turn in self.turns)

    @property
    def is_cut_off(self) -> bool:
        return bool(self.cap) or any(turn.finish_reason == "length" for turn in self.turns)

    @property
    def advantages(self) -> list[float]:
        """One for the episode, or one for each turn. Zero if it was not trained on."""
        given = self.advantage or 0.0
        return given if isinstance(given, list) else [given]

    @property
    def divergence(self) -> float | None:
        graded = [value for turn in self.turns for value in turn.divergence]
        return fmean(graded) if graded else None


class StepFile(NamedTuple):
    step: int
    path: str
    version: tuple[int, int, int]  # which changes when a resumed run writes the step again

    def read(self) -> tuple[dict[int, list[Episode]], int]:
        """Its groups by number, and how many of its lines are damaged."""
        groups, damaged = defaultdict(list), 0
        for line in self._lines():
            if episode := _parse(line):
                groups[episode.group].append(episode)
            else:
                damaged += 1
        return dict(groups), damaged

    def group(self, number: int) -> list[tuple[Episode, bytes]]:
        """Its episodes with their lines, without parsing those of other groups."""
        found = []
        for line in self._lines():
            if (start := _GROUP.match(line)) and int(start[1]) != number:
                continue
            if (episode := _parse(line)) and episode.group == number:
                found.append((episode, line))
        return found

    def _lines(self) -> Iterator[bytes]:
        with _reading(f"step {self.step}"), Path(self.path).open("rb", buffering=2**18) as file:
            yield from file


def step_files(run: Path) -> list[StepFile]:
    """Oldest first."""
    found = []
    with _reading("this run"), os.scandir(run / "rollouts") as entries:
        for entry in entries:
            if (name := _STEP_FILE.fullmatch(entry.name)) and entry.is_file():
                with suppress(FileNotFoundError):
                    about = entry.stat()
                    version = (about.st_ino, about.st_mtime_ns, about.st_size)
                    found.append(StepFile(int(name[1]), entry.path, version))
    return sorted(found)


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        return  # not written yet, or set aside by a resumed run since it was listed
    except OSError as error:
        cause = f"Cannot read the rollouts of {what}: {error.strerror}."
        raise InputError(cause, mend="Check the run's folder and its permissions.") from None


def _parse(line: bytes) -> Episode | None:
    try:
        return Episode.model_validate_json(line) if line.endswith(b"\n") else None
    except ValidationError:
        return None
