"""The rows that `predict` is given, as the questions that training would have made of them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.envs.data.names import Columns, fold
from burnish.envs.data.reading import Reading
from burnish.envs.data.records import read_records
from burnish.envs.data.row_images import Album
from burnish.envs.data.rows import to_task
from burnish.envs.episode import Question
from burnish.envs.single_turn import SingleTurn
from burnish.envs.task_images import with_task_images
from burnish.envs.tools import schemas_of
from burnish.errors import InputError, shorten
from burnish.images.parts import without_image_data
from burnish.images.sight import Sight, seeing
from burnish.messages import as_messages, tidy_messages, with_system
from burnish.types import as_text


@dataclass(frozen=True)
class Asking:
    """How a row becomes a prompt."""

    input_column: str | None
    output_column: str | None
    system: str | None  # for a row that has none
    before_own_system: str | None  # for a row that has one
    sight: Sight


@dataclass(frozen=True)
class Row:
    id: str
    input: Any
    question: Question | InputError

    @property
    def characters(self) -> int:
        return len(as_text(self.question.messages)) if isinstance(self.question, Question) else 0


@dataclass(frozen=True)
class Rows:
    """A file that has been read through once, and is never held in memory."""

    path: Path
    asking: Asking
    count: int
    notes: list[str]

    @classmethod
    def survey(cls, path: Path, asking: Asking) -> "Rows":
        """Refuses a file that is malformed anywhere, or in which no row can be asked."""
        reading, count = _reading(path, asking), 0
        first_error, has_question = None, False
        for number, cells in read_records(reading):
            count += 1
            if not has_question:
                question = _row(reading, number, cells, asking).question
                has_question = isinstance(question, Question)
                first_error = first_error or (None if isinstance(question, Question) else question)
        if not has_question:
            raise first_error or reading.error(None, "The data file has no rows.", "Add some.")
        return cls(path, asking, count, list(reading.notes.values()))

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def after(self, skipped: int) -> Iterator[Row]:
        reading = _reading(self.path, self.asking)
        for index, (number, cells) in enumerate(read_records(reading)):
            if index >= skipped:
                yield _row(reading, number, cells, self.asking)


def _reading(path: Path, asking: Asking) -> Reading:
    return Reading(path, Columns(asking.input_column, asking.output_column))


def _row(reading: Reading, number: int, cells: dict[str, Any], asking: Asking) -> Row:
    named = {fold(name): cell for name, cell in cells.items()}
    default_id, place = f"{reading.path.name}:{number}", reading.place(number)
    output = asking.output_column if fold(asking.output_column or "") in named else None
    try:
        with seeing(asking.sight):
            album = Album(reading.image_folder)  # for one row, so that it keeps no others' images
            read = to_task(cells, default_id, asking.input_column, output, place, album)
        (task,) = SingleTurn(lambda _: [read], lambda *_: None).tasks("")
        messages = as_messages(task.input)
        has_own = messages[0]["role"] == "system"
        messages = with_system(messages, asking.before_own_system if has_own else asking.system)
        shown = with_task_images(tidy_messages(messages), task)
        question = Question(shown, schemas_of(task.metadata.get("tools")))
    except InputError as error:
        error.where = place
        if "params" in error.cause + error.mend:  # they belong to a config
            error.cause = error.cause.replace(", which params.input names", "")
            error.mend = (
                f"Name the input with --input-column, from: {shorten(', '.join(cells))}. "
                "A table must start with its header."
            )
        own_id = as_text(named.get("id", "")).strip() if named.get("id") is not None else ""
        return Row(own_id or default_id, None, error)
    return Row(task.id, without_image_data(task.input), question)
