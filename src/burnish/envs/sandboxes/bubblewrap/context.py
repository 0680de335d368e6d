"""The files beside a Dockerfile, as COPY sees them."""

import posixpath
import re
from pathlib import Path

from burnish.config.text import read_text

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class Context:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        listing = self.folder / ".dockerignore"
        lines = read_text(listing, "ignore", 2**20).split("\n") if listing.is_file() else []
        rules = [line.strip() for line in lines if line.strip() and not line.startswith("#")]
        self._rules = [(_pattern(rule.lstrip("! ")), rule.startswith("!")) for rule in rules]

    def includes(self, path: Path) -> bool:
        """The last rule that matches it, or a folder above it, decides."""
        name = path.relative_to(self.folder).as_posix()
        decisions = [is_kept for pattern, is_kept in self._rules if pattern.fullmatch(name)]
        return decisions[-1] if decisions else True

    def find(self, source: str) -> list[Path]:
        """As in Docker, neither `..` nor a link leads out of the folder."""
        if not (name := _within(source)):
            return [self.folder]
        is_pattern = re.search(r"[*?[]", name)
        found = (
            sorted(self.folder.glob(re.sub(r"\*+", "*", name)))
            if is_pattern
            else [self.folder / name]
        )
        return [
            path
            for path in found
            if path.exists() and path.resolve().is_relative_to(self.folder) and self.includes(path)
        ]


def _within(name: str) -> str:
    return posixpath.normpath(f"/{name}").lstrip("/")


def _pattern(rule: str) -> re.Pattern[str]:
    pieces = re.findall(r"\*\*/?|\[\^?[\w.]+(?:-\w[\w.]*)*\]|.", _within(rule))
    spelled = (_WILDCARDS.get(one) or (one if len(one) > 2 else re.escape(one)) for one in pieces)
    try:
        return re.compile("".join(spelled) + "(?:/.*)?", re.DOTALL)
    except re.error:  # such as [z-a], which matches nothing
        return re.compile("(?!)")
