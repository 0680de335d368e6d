"""Takes a run's folder back to its last whole checkpoint, before an attempt reads anything."""

import shutil
from collections.abc import Callable
from pathlib import Path

from burnish.runs.checkpoints import Checkpoint, by_step, newest_whole
from burnish.runs.files import PARTIAL, dump
from burnish.runs.folder import METRICS_FILE, SCORES_FILE, VERDICT_FILE, Record, RunFolder

_STEP_FOLDERS = ("checkpoints", "rollouts", "eval")


def rewind(run: RunFolder, attempt: int, say: Callable[[str], None]) -> Checkpoint | None:
    """What lies beyond that checkpoint moves to the attempt's `set-aside` folder."""
    checkpoint = newest_whole(run)
    step, shelf = checkpoint.step if checkpoint else 0, _Shelf(run, attempt)
    # The result goes first: it must never be found beside steps that did not make it.
    if not checkpoint or step < run.manifest()["steps"]:
        shelf.move(run.path / VERDICT_FILE)
        shelf.move(run.adapter)
    shelf.cut(SCORES_FILE, [one for one in run.lines(SCORES_FILE) if one["step"] <= step])
    shelf.cut(METRICS_FILE, checkpoint.history() if checkpoint else [])
    for part in _STEP_FOLDERS:
        for later, path in by_step(run.path / part).items():
            if later > step and (moved := shelf.move(path)) and part == "checkpoints":
                say(f"warning: the checkpoint of step {later} is damaged. Moved to {moved}.")
    for part in ("", *_STEP_FOLDERS):
        for unfinished in (run.path / part).glob(f"{PARTIAL}*"):
            run.remove(unfinished)
    return checkpoint


class _Shelf:
    def __init__(self, run: RunFolder, attempt: int) -> None:
        self._run, self._folder = run, run.attempt_folder(attempt) / "set-aside"

    def move(self, path: Path) -> Path | None:
        return Path(shutil.move(path, self._place_for(path))) if path.exists() else None

    def cut(self, name: str, kept: list[Record]) -> None:
        path = self._run.path / name
        found = path.read_bytes() if path.exists() else b""
        if found != b"".join(map(dump, kept)):
            self._place_for(path).write_bytes(found)
            self._run.write_lines(name, kept)

    def _place_for(self, path: Path) -> Path:
        place = self._folder / path.relative_to(self._run.path)
        place.parent.mkdir(parents=True, exist_ok=True)
        return place
