"""What the readers of every format share: the limits, and how to name a place."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish.envs.data.names import Columns
from burnish.errors import InputError

MAX_FILE_BYTES = 2**30
MAX_UNPACKED_BYTES = 2**31
MAX_ROWS = 10_000_000
MAX_ROW_CHARACTERS = 10_000_000
MAX_NESTING = 64

TOO_LONG = f"A row is longer than {MAX_ROW_CHARACTERS:,} characters."
TOO_DEEP = f"A row is nested more than {MAX_NESTING} levels deep."
TOO_MANY = f"The data file has more than {MAX_ROWS:,} rows."
TOO_LARGE = f"The data file unpacks to more than {MAX_UNPACKED_BYTES // 2**20:,} MB."
USE_A_PART = "Check that this is the right file, or use a part of it."

Records = Iterator[tuple[int, dict[str, Any]]]  # each row, with the number of its line or row


@dataclass
class Reading:
    """One file, while it is read."""

    path: Path
    columns: Columns = field(default_factory=Columns)
    name: str = ""  # what places call it, if not by its path
    unit: str = ":"  # what stands between that and a row's number
    notes: dict[str, str] = field(default_factory=dict)
    is_local: bool = True  # a stranger's rows may not name the user's files

    def __post_init__(self) -> None:
        self.name = self.name or str(self.path)

    @property
    def image_folder(self) -> Path | None:
        return self.path.parent if self.is_local else None

    def place(self, number: int | None) -> str:
        return self.name if number is None else f"{self.name}{self.unit}{number}"

    def error(self, number: int | None, cause: str, mend: str) -> InputError:
        return InputError(cause, where=self.place(number), mend=mend)

    def note(self, topic: str, number: int | None, text: str) -> None:
        """Tells the user, once a topic, how something with two readings was read."""
        self.notes.setdefault(topic, f"{self.place(number)}: {text}")
