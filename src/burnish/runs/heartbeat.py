"""How a worker shows that it is getting somewhere. Output proves nothing: a hang can print."""

import json
import time
from contextlib import suppress
from typing import Literal

from burnish.errors import InputError
from burnish.runs.folder import Record, RunFolder

Phase = Literal["loading", "sampling", "update", "saving", "evaluation"]

_FILE = "progress.json"
_INTERVAL_SECONDS = 0.1


class Heartbeat:
    def __init__(self, run: RunFolder, attempt: int) -> None:
        self._path, self._attempt = run.path / _FILE, attempt
        self._started = self._written = time.monotonic()
        self.step = 0  # the last one that is done
        self.enter("loading")

    def enter(self, phase: Phase) -> None:
        self._phase = phase
        self._write()

    def beat(self) -> None:
        """Some work was finished: a token, a micro-batch or an episode."""
        if time.monotonic() - self._written > _INTERVAL_SECONDS:
            self._write()

    def _write(self) -> None:
        self._written = time.monotonic()
        place = {"attempt": self._attempt, "phase": self._phase, "step": self.step}
        partial = self._path.with_name(f".{_FILE}")
        with suppress(OSError):  # not synced, and not worth a run
            partial.write_text(json.dumps(place | {"seconds": self._written - self._started}))
            partial.replace(self._path)


def last_beat(run: RunFolder, attempt: int) -> Record:
    """Empty until that attempt's worker has started."""
    with suppress(InputError):
        beat = run.read(_FILE)
        if isinstance(beat, dict) and beat.get("attempt") == attempt:
            return beat
    return {}
