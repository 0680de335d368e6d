"""A data file or folder, as train, dev and test tasks."""

import hashlib
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from burnish.envs.data.records import SUFFIXES, read_records
from burnish.envs.data.rows import to_task
from burnish.errors import InputError, shorten
from burnish.types import Task, as_text

HELD_OUT_SHARE = 0.1
_NAMES = {"train": ("train",), "dev": ("dev", "validation", "valid", "val"), "test": ("test",)}
# Found so that they can be refused: a dev.csv must not be passed over in silence.
_OTHER_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")
_LIKE_A_PROMPT = {"context", "passage", "document", "choices", "options", "history", "schema"}


@dataclass
class Dataset:
    splits: dict[str, list[Task]] = field(default_factory=dict)
    _files: list[Path] = field(default_factory=list)
    _passed_over: list[Path] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path, input_column: str | None, output_column: str | None) -> "Dataset":
        candidates = _data_files(path)
        files = _split_files(path, candidates) if path.is_dir() else {"train": path}
        dataset = cls(_files=[file for split, file in files.items() if split != "test"])
        dataset._passed_over = [file for file in candidates if file not in files.values()]
        for split, file in files.items():
            tasks = dataset.splits[split] = []
            for line, row in read_records(file):
                try:
                    columns = (input_column, output_column)
                    tasks.append(to_task(row, f"{file.name}:{line}", *columns, f"{file}:{line}"))
                except InputError as error:
                    error.where = f"{file}:{line}"
                    raise
            if not tasks:
                raise InputError("The data file has no rows.", where=str(file), mend="Add some.")
        if "dev" not in dataset.splits:
            dataset.splits["train"], dataset.splits["dev"] = hold_out(dataset.splits["train"])
        return dataset

    def describe(self) -> str:
        return " and ".join(file.name for file in self._files)

    def warnings(self) -> Iterator[str]:
        """What the user may expect the model to see, and it will not."""
        if unread := [file.name for file in self._passed_over if file.suffix != ".json"]:
            yield f"Only train, dev and test files are read, not {shorten(', '.join(unread))}."
        columns = {name for task in self.splits["train"] for name in task.metadata}
        if unseen := sorted(name for name in columns if name.lower() in _LIKE_A_PROMPT):
            yield f"The model does not see {', '.join(unseen)}. If it should, put it in the input."

    def tasks(self, split: str) -> list[Task]:
        return self.splits.get(split, [])


def input_hash(task: Task, purpose: str) -> float:
    """A stable number in [0, 1), the same for inputs that differ only in case or spacing."""
    text = unicodedata.normalize("NFC", as_text(task.input))
    text = re.sub(r"\s+", " ", text).strip().casefold()
    return int.from_bytes(hashlib.sha256(f"{purpose}:{text}".encode()).digest()[:6]) / 2**48


def hold_out(tasks: list[Task]) -> tuple[list[Task], list[Task]]:
    """(train, dev). A row keeps its side when others are added, and duplicates share a side."""
    hashes = [input_hash(task, "dev") for task in tasks]
    # In a tiny file, each side still gets an input, and training comes first.
    cut, last = max(HELD_OUT_SHARE, min(hashes)), max(hashes)
    held = [value <= cut and value != last for value in hashes]
    return (
        [task for task, out in zip(tasks, held, strict=True) if not out],
        [task for task, out in zip(tasks, held, strict=True) if out],
    )


def _data_files(folder: Path) -> list[Path]:
    files = sorted([*folder.glob("*"), *folder.glob("dataset/*")])
    return [file for file in files if file.suffix.lower() in SUFFIXES + _OTHER_SUFFIXES]


def _split_files(folder: Path, candidates: list[Path]) -> dict[str, Path]:
    found = {}
    for split, names in _NAMES.items():
        files = [file for file in candidates if file.stem.lower() in names]
        files = [file for file in files if file.suffix.lower() in SUFFIXES] or files
        if len(files) > 1:
            raise InputError(
                f"Two files could be the {split} split: {files[0]} and {files[1]}.",
                where=str(folder),
                mend="Keep one of them.",
            )
        if files:
            found[split] = files[0]
    if "train" not in found:
        raise InputError(
            f"The folder {folder} has no train.jsonl.",
            key="environment.id",
            mend="Add one, there or in dataset/, or name the data file itself.",
        )
    return found


def choose(tasks: list[Task], limit: int | None) -> list[Task]:
    """At most `limit` tasks, from all over the file (it may be sorted), the same every time."""
    if limit is None or limit >= len(tasks):
        return tasks
    ranked = sorted(range(len(tasks)), key=lambda index: input_hash(tasks[index], "sample"))
    return [tasks[index] for index in sorted(ranked[:limit])]


def read_tasks(
    path: str | Path, split: str, *, input: str | None = None, output: str | None = None
) -> list[Task]:
    return Dataset.read(Path(path), input, output).tasks(split)
