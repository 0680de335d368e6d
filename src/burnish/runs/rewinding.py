"""Takes a run's folder back to its last whole checkpoint, before an attempt reads anything."""

import shutil
from collections.abc import Callable
from pathlib import Path

from burnish.errors import RunError
from burnish.runs.checkpoints import Checkpoint, by_step
from burnish.runs.files import PARTIAL, dump
from burnish.runs.folder import METRICS_FILE, SCORES_FILE, VERDICT_FILE, Record, RunFolder

_STEP_FOLDERS = ("checkpoints", "rollouts", "eval")


def rewind(
    run: RunFolder, checkpoint: Checkpoint | None, attempt: int, say: Callable[[str], None]
) -> None:
    """What lies beyond the checkpoint moves to the attempt's `set-aside` folder."""
    step, shelf = checkpoint.step if checkpoint else 0, _Shelf(run, attempt)
    # The result goes first: it must never be found beside steps that did not make it.
    if step < run.manifest()["steps"] or not run.has_adapter():
        shelf.move(run.path / VERDICT_FILE)
        if moved := shelf.move(run.adapter):
            say(f"The earlier result was moved to {moved}.")
        if moved and not checkpoint:
            say("warning: no checkpoint is whole, so training starts again from the first step.")
    shelf.cut(SCORES_FILE, [one for one in run.lines(SCORES_FILE) if one["step"] <= step])
    shelf.cut(METRICS_FILE, checkpoint.history() if checkpoint else [])
    for part in _STEP_FOLDERS:
        for later, path in by_step(run.path / part).items():
            if later > step and (moved := shelf.move(path)) and part == "checkpoints":
                say(f"warning: the checkpoint of step {later} is damaged. Moved to {moved}.")
    for part in ("", *_STEP_FOLDERS):
        for unfinished in (run.path / part).glob(f"{PARTIAL}*"):
            run.remove(unfinished)


def set_aside_scores(run: RunFolder, attempt: int) -> None:
    """For when the reward has changed, and they no longer compare with new ones."""
    shelf = _Shelf(run, attempt, "set-aside/earlier-reward")
    for path in (run.path / SCORES_FILE, *run.path.glob("eval/*.jsonl")):
        shelf.move(path)


class _Shelf:
    def __init__(self, run: RunFolder, attempt: int, name: str = "set-aside") -> None:
        self._run, self._folder = run, run.attempt_folder(attempt) / name

    def move(self, path: Path) -> Path | None:
        if not path.exists():
            return None
        if not self._run.holds(path):  # it may be the user's, and would be deleted with the run
            raise RunError(
                "This is in the way of the run, and lies behind a link that leads out of it.",
                where=str(path),
                mend="Move it away yourself. The same command then resumes the run.",
            )
        return Path(shutil.move(path, self._place_for(path)))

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
