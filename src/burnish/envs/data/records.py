"""Reads the JSON objects of a data file, each with the line on which it starts."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from burnish.config.text import read_text
from burnish.errors import InputError, shorten

SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_FILE_BYTES = 2**30
MAX_ROW_CHARACTERS = 10_000_000
MAX_NESTING = 64
_BLANK = re.compile(r"[\s\ufeff]*")
_BETWEEN_ROWS = re.compile(r"[\s\ufeff]*,?\s*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ROW_MEND = 'Write each row as one JSON object, like {"input": "…", "output": "…"}.'


def read_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Takes JSON Lines, or one JSON array."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(
            "This version reads data only from .jsonl and .json files.",
            where=str(path),
            mend=_ROW_MEND,
        )
    text = read_text(path, "data", MAX_FILE_BYTES).rstrip()
    start, stop = _skip(_BLANK, text, 0), len(text)
    if text.startswith("[", start):
        if not text.endswith("]"):
            last = text.count("\n") + 1
            raise _broken(path, last, "The file opens a JSON array and does not close it.")
        start, stop = _skip(_BLANK, text, start + 1), stop - 1
    decoder = json.JSONDecoder()
    line, counted = 1, 0
    while start < stop:
        line, counted = line + text.count("\n", counted, start), start
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            at = f"column {error.colno}" + (f" of line {error.lineno}" * (error.lineno != line))
            reason = error.msg.removesuffix(" at")
            raise _broken(path, line, f"A row is not valid JSON: {reason} at {at}.") from None
        except (ValueError, RecursionError):
            raise _broken(
                path, line, "A row is nested too deeply, or holds a huge number."
            ) from None
        if end - start > MAX_ROW_CHARACTERS:
            raise _broken(path, line, f"A row is longer than {MAX_ROW_CHARACTERS:,} characters.")
        if not isinstance(row, dict):
            raise _broken(
                path, line, f"A row is {shorten(json.dumps(row), 40)}, not a JSON object."
            )
        if flaw := _flaw(row, MAX_NESTING):
            raise _broken(path, line, flaw)
        yield line, row
        start = _skip(_BETWEEN_ROWS, text, end)


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _flaw(value: Any, depth_left: int) -> str | None:
    if isinstance(value, str):
        return "A row holds half of a Unicode character." if _SURROGATE.search(value) else None
    if not isinstance(value, dict | list):
        return None
    if not depth_left:
        return f"A row is nested more than {MAX_NESTING} levels deep."
    children = [*value, *value.values()] if isinstance(value, dict) else value
    return next(filter(None, (_flaw(child, depth_left - 1) for child in children)), None)


def _broken(path: Path, line: int, cause: str) -> InputError:
    return InputError(cause, where=f"{path}:{line}", mend=_ROW_MEND)
