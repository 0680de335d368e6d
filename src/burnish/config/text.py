"""Reads a user's text file, however their editor saved it."""

import codecs
from pathlib import Path

from burnish.errors import InputError, suggest

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, kind: str, max_bytes: int) -> str:
    """The file's text with Unix line ends. `kind` names the file in errors."""
    try:
        check_size(path, kind, max_bytes)
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, kind, error) from None
    encoding = marked_encoding(data) or "utf-8-sig"
    try:
        text = data.decode(encoding)
        bad_line = text.count("\n", 0, text.index("\0")) + 1 if "\0" in text else None
    except UnicodeDecodeError as error:
        bad_line = data.count(b"\n", 0, error.start) + 1
    if bad_line:
        raise InputError(
            f"The {kind} file is not UTF-8 text.",
            where=f"{path}:{bad_line}",
            mend="Save it again with the encoding UTF-8.",
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def marked_encoding(start: bytes) -> str | None:
    """The encoding, other than UTF-8, that a byte order mark names."""
    return next((name for mark, name in _MARKS if start.startswith(mark)), None)


def check_size(path: Path, kind: str, max_bytes: int) -> None:
    if not path.is_file():
        raise missing_file(path, f"{kind} file")
    if path.stat().st_size > max_bytes:
        raise InputError(
            f"The {kind} file is larger than the limit of {max_bytes // 2**20:,} MB.",
            where=str(path),
            mend="Check that this is the right file, or use a part of it.",
        )


def unreadable(path: Path, kind: str, error: OSError) -> InputError:
    return InputError(
        f"Cannot read the {kind} file: {error.strerror}.",
        where=str(path),
        mend="Check its path and permissions.",
    )


def missing_file(path: Path, kind: str, key: str = "") -> InputError:
    """The error for a path that is not there, naming a neighbour with a similar name."""
    neighbours = [entry.name for entry in path.parent.glob("*") if entry.name != path.name]
    hint = suggest(path.name, neighbours)
    mend = hint if hint.startswith("Did") else "Check the path."
    if key:
        mend += " In a config, relative paths start at its folder."
    where = "" if key else str(path.absolute().parent)
    return InputError(f"There is no {kind} at {path}.", where=where, key=key, mend=mend)
