"""What people call their columns, splits and files."""

import re
from collections.abc import Iterable
from functools import lru_cache

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
# Known so that they can be refused: a dev.xls must not be passed over in silence.
OTHER_SUFFIXES = (".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".arrow", ".gz", ".zip", ".zst")

PAIRS = {"input": "output", "prompt": "completion", "question": "answer"}
CONVERSATIONS = ("messages", "conversations")
INPUTS = ("instruction", *PAIRS, *CONVERSATIONS)
OUTPUTS = (*PAIRS.values(), "response")
SYSTEMS = ("system", "system_prompt")
IMAGES = ("image", "images")
IMAGE_PLACES = ("image_path", "image_paths", "image_url", "image_urls")  # in the absence of those
STRUCTURED = (*CONVERSATIONS, "metadata", "tools")

_SPLITS = {"train": "train", "test": "test"} | dict.fromkeys(
    ("dev", "validation", "valid", "val"), "dev"
)
_UNSEEN = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))


def trim(name: str) -> str:
    """A name without what cannot be seen in an editor."""
    return name.translate(_UNSEEN).strip()


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """The same for `System Prompt`, `system-prompt` and `systemPrompt`."""
    return re.sub(r"[\s_-]+", "", trim(name)).casefold()


def folded(*names: str | None) -> frozenset[str]:
    return frozenset(fold(name) for name in names if name)


def split_named(name: str) -> str | None:
    return _SPLITS.get(fold(name))


class Columns:
    """The columns that the user named, if any, and so what a header looks like."""

    def __init__(self, input: str | None = None, output: str | None = None) -> None:
        self.input, self.output = input, output
        self._inputs = folded(input) or folded(*INPUTS)
        self._known = folded(input, output, *INPUTS, *OUTPUTS, *SYSTEMS, *STRUCTURED, "id")

    def recognised(self, cells: Iterable[object]) -> int:
        """How many cells are known names, or 0 if none of them names the input."""
        names = {fold(cell) for cell in cells if isinstance(cell, str) and len(cell) < 200}
        return len(names & self._known) if names & self._inputs else 0
