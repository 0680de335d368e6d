"""Puts what the server says of a project's copy in terms of the files on this machine."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from burnish.errors import BurnishError
from burnish.invocation import from_here

_MISSED = re.compile(r"(?:No such file or directory|There is no .+? at):? '?(/[^'\n]+)")


@dataclass(frozen=True)
class Origin:
    root: Path
    top: str  # the root's name on the server
    sent: Collection[Path]
    rewritten: Collection[Path]  # configs whose lines there are not those of the user's

    def as_here(self, text: str, folder: str) -> str:
        """`folder` is where the server has laid the project out."""
        text = text.replace(f"{folder}/{self.top}", str(self.root).rstrip("/"))
        for file in self.rewritten:
            text = re.sub(rf"(?<={re.escape(str(file))}):\d+", "", text)
        return text

    def explained(self, error: BurnishError) -> BurnishError:
        if error.key and Path(error.where) in self.rewritten:
            error.where = ""  # whoever has read the config then finds the key's line
        if unsent := self._unsent_in(f"{error.cause}\n{error.detail}"):
            error.mend = (
                f"{unsent} is here, but was not sent. The server gets the environment's folder, "
                "without hidden files and secrets, or else its one data file."
            )
        elif "ModuleNotFoundError" in error.cause:
            error.mend += " The server has only its own packages and the environment's folder."
        return error

    def _unsent_in(self, text: str) -> str | None:
        """A file that the server misses, which would puzzle a user who can see it."""
        for missed in _MISSED.findall(text):
            path = Path(os.path.normpath(missed.removesuffix(".")))
            if os.path.isfile(path) and path not in self.sent:  # noqa: PTH113 (never an error)
                return str(from_here(path))
        return None
