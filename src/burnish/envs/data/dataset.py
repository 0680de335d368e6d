"""A data file, a folder of them or a dataset on the Hub, as train, dev and test tasks."""

import hashlib
import unicodedata
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from burnish.envs.data import hub
from burnish.envs.data.folder import data_files, split_files
from burnish.envs.data.names import Columns, fold, split_named
from burnish.envs.data.parquet import name_labels
from burnish.envs.data.raw_text import check_unmixed, holds_raw_text, is_raw, raw_task
from burnish.envs.data.reading import Reading
from burnish.envs.data.records import read_records
from burnish.envs.data.row_images import Album
from burnish.envs.data.rows import to_task
from burnish.envs.task_images import labelled_input
from burnish.errors import InputError, shorten
from burnish.images.files import BadImage
from burnish.images.sight import SIGHT, seeing
from burnish.types import Task, as_text

HELD_OUT_SHARE = 0.1
# In a Harbor task's metadata. Many share an instruction, and differ in their files.
SCENE = "harbor_environment_digest"
_LIKE_A_PROMPT = {"context", "passage", "document", "choices", "options", "history", "schema"}
_LIKE_MESSAGES = tuple(f"[{{{q}{key}{q}" for key in ("role", "content", "from") for q in "\"'")


@dataclass
class Dataset:
    splits: dict[str, list[Task]] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    _description: str = ""
    _notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path, input_column: str | None, output_column: str | None) -> "Dataset":
        candidates = data_files(path)
        files = split_files(path, candidates) if path.is_dir() else {"train": path}
        used = " and ".join(file.name for split, file in files.items() if split != "test")
        dataset = cls(files=[str(file) for file in files.values()], _description=used)
        unread = [f.name for f in candidates if f not in files.values() and f.suffix != ".json"]
        dataset._pass_over(unread, "files")
        for split, file in files.items():
            dataset._add(split, Reading(file, Columns(input_column, output_column)), file.name, {})
        return dataset._with_dev()

    @classmethod
    def from_hub(
        cls, id: str, commit: str, input_column: str | None, output_column: str | None
    ) -> "Dataset":
        found = hub.download(id, commit)
        dataset = cls(_description=f"{id} at {commit[:7]}")
        dataset._pass_over(found.passed_over, "splits")
        for split, files in found.files.items():
            for file in map(Path, files):
                name = file.as_posix().rpartition(f"{commit}/")[2]
                columns = Columns(input_column, output_column)
                reading = Reading(file, columns, f"{id}, {name}", is_local=False)
                dataset._add(split, reading, name, found.labels)
        return dataset._with_dev()

    def describe(self) -> str:
        return self._description

    @property
    def is_raw_text(self) -> bool:
        return is_raw(self.splits["train"][0])

    def warnings(self) -> Iterator[str]:
        """What the user may expect to be read or shown to the model otherwise than it is."""
        yield from self._notes
        train = self.splits["train"]
        columns = {name for task in train for name in task.metadata}
        if unseen := sorted(name for name in columns if fold(name) in _LIKE_A_PROMPT):
            yield f"The model does not see {', '.join(unseen)}. If it should, put it in the input."
        if all(isinstance(t.input, str) and t.input.startswith(_LIKE_MESSAGES) for t in train):
            yield "The inputs look like messages, but are read as text. Call their column messages."

    def tasks(self, split: str) -> list[Task]:
        return self.splits.get(split, [])

    def _add(self, split: str, reading: Reading, name: str, labels: dict[str, list[str]]) -> None:
        """A row without an id is called after `name`."""
        tasks = self.splits.setdefault(split, [])
        columns, album = reading.columns, Album(reading.image_folder)
        for number, row in read_records(reading):
            place, id_ = reading.place(number), f"{name}:{number}"
            name_labels(labels, row)
            try:
                if not holds_raw_text(row, columns):
                    tasks.append(_task(row, id_, columns, place, album))
                elif task := raw_task(row, id_, place):
                    tasks.append(task)
                else:
                    reading.note("blank", number, "Rows of blank text, like this, are left out.")
            except InputError as error:
                error.where = place
                raise
        if not tasks:
            raise reading.error(None, "The data file has no rows.", "Add some.")
        self._notes += reading.notes.values()

    def _pass_over(self, names: list[str], kind: str) -> None:
        if names:
            listed = shorten(", ".join(names))
            self._notes.append(f"Only train, dev and test {kind} are read, not {listed}.")

    def _with_dev(self) -> "Dataset":
        check_unmixed(chain(*self.splits.values()))
        if "dev" not in self.splits:
            self.splits["train"], self.splits["dev"] = hold_out(self.splits["train"])
        return self


def _task(row: dict[str, Any], id_: str, columns: Columns, place: str, album: Album) -> Task:
    read = partial(to_task, row, id_, columns.input, columns.output, place, album)
    try:
        return read()
    except BadImage:
        if SIGHT.get() != "readable images":
            raise
    with seeing("text"):
        return read()


def read_tasks(
    path: str | Path, split: str, *, input: str | None = None, output: str | None = None
) -> list[Task]:
    """The tasks of one split of a data file or folder, for an environment's own `tasks`.

        def tasks(self, split):
            return read_tasks(Path(__file__).parent, split)

    Files are read as for an environment without code, and only once while they do not change.
    `input` and `output` name the columns, where they have unusual names. A split that is missing
    is empty. A single file gives nine tenths as "train" and the rest as "dev", unless it is itself
    called dev or test: then it is that split, whole. A relative path starts at the current folder.

    Raises `InputError`, with the file and line, for data that cannot be read.
    """
    path = Path(path).expanduser().absolute()
    files = data_files(path) if path.is_dir() else [path]
    stats = [(file, file.stat()) for file in files if file.exists()]
    version = (SIGHT.get(), *((file, stat.st_size, stat.st_mtime_ns) for file, stat in stats))
    return list(_read_once(path, input, output, version).tasks(split_named(split) or split))


@lru_cache(maxsize=8)
def _read_once(path: Path, input: str | None, output: str | None, version: object) -> Dataset:
    if path.is_file() and (split := split_named(path.stem)) in ("dev", "test"):
        dataset = Dataset()
        dataset._add(str(split), Reading(path, Columns(input, output)), path.name, {})
    else:
        dataset = Dataset.read(path, input, output)
    for note in dataset._notes:
        warnings.warn(note, stacklevel=3)
    return dataset


def input_hash(task: Task, purpose: str) -> float:
    """A stable number in [0, 1), the same for inputs that differ only in case or spacing."""
    text = unicodedata.normalize(
        "NFC", as_text(labelled_input(task)) + task.metadata.get(SCENE, "")
    )
    text = " ".join(text.split()).casefold()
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


def choose(tasks: list[Task], limit: int | None) -> list[Task]:
    """At most `limit` tasks, from all over the file (it may be sorted), the same every time."""
    if limit is None or limit >= len(tasks):
        return tasks
    ranked = sorted(range(len(tasks)), key=lambda index: input_hash(tasks[index], "sample"))
    return [tasks[index] for index in sorted(ranked[:limit])]
