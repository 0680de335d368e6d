"""Reads JSON Lines or a JSON array, a piece at a time."""

import json
import re
from itertools import chain, islice
from typing import Any, TextIO

from burnish.envs.data.encoding import open_text
from burnish.envs.data.reading import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, Reading, Records
from burnish.envs.data.values import DECODER, RepeatedKey, flaw_in
from burnish.errors import InputError, shorten
from burnish.messages import is_message

_CHUNK = 2**20
_SPACE = r"[\s\ufeff]*"
_BLANK = re.compile(_SPACE)
_BETWEEN_ROWS = re.compile(rf"{_SPACE},?{_SPACE}")
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|examples|records|items)"\s*:\s*\[(?=\s*\{)', re.I)
_MEND = 'Write each row as one JSON object, like {"input": "…", "output": "…"}.'


def read_json(reading: Reading) -> Records:
    with open_text(reading) as file:
        rows = _Scanner(file, reading).rows()
        first = list(islice(rows, 2))
        if len(first) == 1 and _holds_columns(first[0][1]):
            cause = "The file holds one object of columns, not rows."
            raise reading.error(first[0][0], cause, f'{_MEND} In pandas: orient="records".')
        yield from chain(first, rows)


def _holds_columns(row: dict[str, Any]) -> bool:
    """As pandas writes by default. It would pass for one row with a very long input."""
    columns = list(row.values())
    if len(columns) < 2 or not all(isinstance(column, list | dict) for column in columns):
        return False
    if all(isinstance(column, dict) for column in columns):
        return all(column and all(map(str.isdecimal, column)) for column in columns)
    same_length = len({len(column) for column in columns}) == 1
    return same_length and len(columns[0]) > 1 and not any(map(is_message, chain(*columns)))


class _Scanner:
    def __init__(self, file: TextIO, reading: Reading) -> None:
        self._file, self._reading = file, reading
        self._text, self._at, self._line = "", 0, 1

    def rows(self) -> Records:
        self._skip(_BLANK)
        wrapper = self._reading.path.suffix.lower() == ".json" and _WRAPPER.match(
            self._text, self._at
        )
        if wrapper:
            self._advance(wrapper.end())
        closers = "]}" if wrapper else "]" if self._take("[") else ""
        while (character := self._skip(_BETWEEN_ROWS)) and character != closers[:1]:
            yield self._line, self._row()
        for closer in closers:
            if not self._take(closer):
                if self._skip(_BLANK):
                    raise self._broken("The file has more than its array of rows.")
                raise self._broken("The file opens a JSON array and does not close it.")
        if self._skip(_BLANK):
            raise self._broken("The file goes on after its array of rows has ended.")

    def _row(self) -> dict[str, Any]:
        row, end = self._decode()
        length = end - self._at
        if length > MAX_ROW_CHARACTERS:
            raise self._broken(TOO_LONG)
        if not isinstance(row, dict):
            raise self._broken(f"A row is {shorten(json.dumps(row), 40)}, not a JSON object.")
        if flaw := flaw_in(row, self._text[self._at : end]):
            raise self._broken(flaw)
        self._advance(end)
        return row

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # Nothing in JSON but space spans lines, so a later line shows the fault to be real.
                settled = self._text.find("\n", error.pos) >= 0
                held = len(self._text) - self._at
                if not settled and held > MAX_ROW_CHARACTERS:
                    raise self._broken(TOO_LONG) from None
                if settled or not self._read_more(held):
                    raise self._invalid(error) from None
            except RepeatedKey as error:
                raise self._broken(f"A row has the key {shorten(error)!r} twice.") from None
            except RecursionError:
                raise self._broken(TOO_DEEP) from None
            except ValueError:
                raise self._broken("A row holds a number with thousands of digits.") from None

    def _invalid(self, error: json.JSONDecodeError) -> InputError:
        start = self._text[self._at : self._at + 200].partition("\n")[0]
        if not start.startswith(("{", "[")):
            mend = f"{_MEND} If the file is a table, rename it to end in .csv."
            cause = f"A row is not valid JSON: it starts {shorten(start, 40)!r}."
            return self._reading.error(self._line, cause, mend)
        lines = self._text.count("\n", self._at, error.pos)
        at = f"column {error.colno}" + (f" of line {self._line + lines}" if lines else "")
        return self._broken(f"A row is not valid JSON: {error.msg.removesuffix(' at')} at {at}.")

    def _take(self, character: str) -> bool:
        if found := self._skip(_BLANK) == character:
            self._at += 1
        return found

    def _skip(self, pattern: re.Pattern[str]) -> str:
        """Moves past the pattern, and gives the next character, if there is one."""
        while True:
            match = pattern.match(self._text, self._at)
            self._advance(match.end() if match else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self, size: int = 0) -> bool:
        if more := self._file.read(max(size, _CHUNK)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _broken(self, cause: str) -> InputError:
        return self._reading.error(self._line, cause, _MEND)
