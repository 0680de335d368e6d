"""Finds the tasks in a folder, and their splits."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from burnish.envs.data.dataset import SCENE, hold_out
from burnish.envs.data.names import split_named
from burnish.envs.harbor import task_file
from burnish.envs.harbor.oracle import transcript
from burnish.envs.harbor.settings import Settings
from burnish.envs.harbor.task_folder import INSTRUCTION, TaskFolder
from burnish.envs.sandboxes.digests import folder_digest
from burnish.errors import InputError
from burnish.types import Task

MAX_FOLDERS = 200_000


def find_splits(root: Path, settings: Settings) -> dict[str, list[Task]]:
    """Tasks in a folder called dev or test are that split, and all others are for training."""
    splits: dict[str, list[Task]] = {"train": [], "dev": [], "test": []}
    for path in _task_folders(root):
        above = path.relative_to(root).parts[:-1]
        split = split_named(above[0]) if above else None
        splits[split or "train"].append(_task(root, TaskFolder(path, settings)))
    if not splits["train"]:
        raise InputError(
            "The folder has no Harbor task to train on.",
            where=str(root),
            mend=f"Name a folder with {INSTRUCTION} and {task_file.NAME}, or a folder of those.",
        )
    if not splits["dev"]:
        splits["train"], splits["dev"] = hold_out(splits["train"])
    return splits


def _task_folders(root: Path) -> Iterator[Path]:
    waiting, seen = [root], set[Path]()
    while waiting:
        if (real := (folder := waiting.pop()).resolve()) in seen:  # through a link
            continue
        seen.add(real)
        if len(seen) > MAX_FOLDERS:
            cause = f"The folder holds more than {MAX_FOLDERS:,} folders."
            raise InputError(cause, where=str(root), mend="Name a part of it.")
        names = {one.name for one in folder.iterdir()}
        if task_file.NAME in names or {INSTRUCTION, "tests"} <= names:
            yield folder
        elif "run.json" not in names:
            inside = (folder / name for name in names if not name.startswith("."))
            waiting += sorted(filter(Path.is_dir, inside), reverse=True)


def _task(root: Path, folder: TaskFolder) -> Task:
    """One that cannot be read is listed all the same, and its gate says why."""
    name = folder.path.relative_to(root).as_posix()
    id_, metadata = root.resolve().name if name == "." else name, {"folder": name, "digest": ""}
    instruction, gold = id_, None
    with suppress(InputError):
        metadata["digest"] = folder_digest(folder.path)
        folder.check()
        if (image := folder.path / "environment").is_dir():
            metadata[SCENE] = folder_digest(image)
        instruction, gold = folder.instruction(), transcript(folder)
    return Task(id_, instruction, gold, metadata, _place=str(folder.path))
