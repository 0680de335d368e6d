"""Follows a run to its end: reads its log as it grows, or only waits."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from burnish.launch.tracking import Tracker
from burnish.redaction import redact
from burnish.runs.folder import LOG_FILE, RunFolder
from burnish.runs.status import state_of

POLL_SECONDS = 0.1


class LogReader:
    def __init__(self, run: RunFolder, without_error: bool = False) -> None:
        """`without_error` is for a caller that reports the run's failure itself."""
        self._run, self._without_error = run, without_error
        self._offset = 0

    def new_lines(self) -> list[str]:
        text, self._offset = read_lines(self._run.path / LOG_FILE, self._offset)
        if self._without_error and "error: " in text and (error := state_of(self._run)[1]):
            text = text.replace(redact(f"error: {error}\n"), "")
        return text.split("\n")[:-1]

    def until_the_end(self, tracker: Tracker) -> Iterator[str]:
        while tracker.is_going():
            yield from self.new_lines()
            time.sleep(POLL_SECONDS)
        yield from self.new_lines()


def read_lines(path: Path, offset: int, most_bytes: int = -1) -> tuple[str, int]:
    """Whole lines, and the offset after them. A line that is longer than the limit is broken."""
    data = b""
    with suppress(OSError), path.open("rb") as file:
        file.seek(offset)
        data = file.read(most_bytes)
    whole = data[: data.rfind(b"\n") + 1]
    if not whole and len(data) == most_bytes:
        return data.decode(errors="replace") + "\n", offset + len(data)
    return whole.decode(errors="replace"), offset + len(whole)


def wait_for_the_end(run: RunFolder, patience: float) -> None:
    given_up = time.monotonic() + patience
    while (run.is_claimed() or run.has_worker()) and time.monotonic() < given_up:
        time.sleep(POLL_SECONDS)
