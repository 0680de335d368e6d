"""The file that a report goes to. Its suffix picks the format, and only a report is replaced."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from burnish.errors import InputError
from burnish.experiments.reports import markdown, page, spreadsheet
from burnish.experiments.reports.document import Report
from burnish.runs.files import PARTIAL, replace_file


@dataclass(frozen=True)
class Format:
    name: str
    opening: str  # by which a report is known
    render: Callable[[Report], str]


_FORMATS = {
    ".html": Format("html", page.OPENING, page.as_html),
    ".md": Format("markdown", markdown.OPENING, markdown.as_markdown),
    ".csv": Format("csv", spreadsheet.OPENING, spreadsheet.as_csv),
}


def rendered(report: Report, suffix: str) -> str:
    return _FORMATS[suffix].render(report)


@dataclass(frozen=True)
class Destination:
    path: Path
    format: Format

    @classmethod
    def checked(cls, to: str | os.PathLike[str]) -> Self:
        """Writes nothing, so that it can come before slow work."""
        path = Path(os.path.expanduser(to)).absolute()  # noqa: PTH111 (never an error)
        if path.suffix.lower() not in _FORMATS or "\0" in str(path):
            raise InputError(
                "A report's format follows from its file's suffix, and this has none of them.",
                where=os.fspath(to),
                mend="End the name in .html, .md or .csv.",
            )
        destination = cls(path, _FORMATS[path.suffix.lower()])
        destination._check()
        return destination

    def write(self, report: Report) -> int:
        """Returns its size in bytes."""
        return self.store(self.format.render(report).encode())

    def store(self, data: bytes) -> int:
        self._check()  # something else may have taken its place meanwhile
        with self._writing():
            target = self._target()
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                replace_file(target, data)
            finally:
                with suppress(OSError):
                    target.with_name(PARTIAL + target.name).unlink()
        return len(data)

    def _target(self) -> Path:
        """A link stays a link."""
        return Path(os.path.realpath(self.path))

    def _check(self) -> None:
        with self._writing():
            target = self._target()
            if os.path.lexists(target) and not self._may_replace(target):
                raise InputError(
                    "Something that is not a Burnish report has the report's name.",
                    where=str(self.path),
                    mend="Name another file, or delete this one. It has been left as it is.",
                )
            folder = next(parent for parent in target.parents if parent.exists())
            if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
                cause = "Cannot write the report: this is not a folder that you may write to."
                raise InputError(cause, where=str(folder), mend="Name another file.")

    def _may_replace(self, target: Path) -> bool:
        if not target.is_file():
            return False
        with target.open(encoding="utf-8", errors="replace") as file:
            return file.read(len(self.format.opening)) in ("", self.format.opening)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write the report: {error.strerror}.",
                where=str(self.path),
                mend="Name another file, or free some disk space.",
            ) from None
