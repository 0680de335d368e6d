"""Checkpoints as folders: which there are, whether they are whole, and which are kept."""

import hashlib
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from burnish.errors import InputError
from burnish.runs.folder import METRICS_FILE, SCORES_FILE, Record, RunFolder

STATE_FILE, CHECKSUMS_FILE = "state.json", "SHA256SUMS"
_STEP = re.compile(r"step-([1-9]\d{0,9})(\.jsonl)?")


@dataclass(frozen=True)
class Checkpoint:
    run: RunFolder
    step: int

    @property
    def path(self) -> Path:
        return self.run.path / "checkpoints" / f"step-{self.step}"

    def state(self) -> Record:
        """Empty if it is damaged."""
        with suppress(InputError, TypeError, ValueError):
            return dict(RunFolder(self.path).read(STATE_FILE))
        return {}

    def history(self) -> list[Record]:
        """The metrics of the steps up to this one."""
        return RunFolder(self.path).lines(METRICS_FILE)

    def size(self) -> int:
        with suppress(OSError):  # it may be pruned meanwhile
            return sum(file.stat().st_size for file in self.path.iterdir())
        return 0

    def is_whole(self) -> bool:
        try:
            listed = (self.path / CHECKSUMS_FILE).read_text(errors="replace")
            names = {line.partition("  ")[2] for line in listed.splitlines()}
            present = {file.name for file in self.path.iterdir()}
            # The state is listed last, so a list that was cut short lacks it.
            whole = STATE_FILE in names and listed == _checksums(self.path, names & present)
        except OSError:
            return False
        return whole and self.state().get("step") == self.step


def seal(folder: Path) -> None:
    """Lists the files' checksums, in the form that `sha256sum -c` reads."""
    listed = _checksums(folder, [file.name for file in folder.iterdir()])
    (folder / CHECKSUMS_FILE).write_text(listed)


def by_step(folder: Path) -> dict[int, Path]:
    """A folder's `step-N` entries, in order."""
    named = ((_STEP.fullmatch(path.name), path) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in named if match))


def checkpoints(run: RunFolder) -> list[Checkpoint]:
    return [Checkpoint(run, step) for step in by_step(run.path / "checkpoints")]


def newest_whole(run: RunFolder) -> Checkpoint | None:
    return next(filter(Checkpoint.is_whole, reversed(checkpoints(run))), None)


def best_step(run: RunFolder) -> int | None:
    """Of the checkpoints that were scored on held-out tasks."""
    records = [score["step"] for score in run.lines(SCORES_FILE) if score.get("best")]
    return records[-1] if records else None


def is_out_of_patience(run: RunFolder, patience: int | None) -> bool:
    """Whether so many evaluations in a row have failed to beat the best."""
    marks = [score["best"] for score in reversed(run.lines(SCORES_FILE))]
    return patience is not None and True in marks and marks.index(True) >= patience


def superfluous(
    steps: list[int], temporary: Collection[int], pinned: Collection[int | None], keep: int | None
) -> list[int]:
    """The newest checkpoint stays, as do pinned ones and the last `keep` that are not temporary."""
    lasting = [step for step in steps if step not in temporary]
    kept = {*steps[-1:], *pinned, *lasting[-(keep or len(steps)) :]}
    return [step for step in steps if step not in kept]


def _checksums(folder: Path, names: Collection[str]) -> str:
    lines = []
    for name in sorted(names, key=lambda name: (name == STATE_FILE, name)):
        with (folder / name).open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n")
    return "".join(lines)
