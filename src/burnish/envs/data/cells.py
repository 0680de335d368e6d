"""The value of a spreadsheet's cell, which is not always what it stores."""

import datetime
import re
from functools import lru_cache
from typing import Any

from burnish.envs.data.reading import Reading

_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")  # how a workbook spells a control character
_DECORATION = re.compile(r'\[[^\]]*\]|[_*].|[\\"]')
_PADDED = re.compile(r"[A-Za-z -]*0[0 -]*0")  # 000, 00000-0000, "ID-"0000
_PLAIN = ("general", "@", "0")


def read_cell(reading: Reading, cell: Any) -> Any:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        cause = f"The cell {cell.coordinate} holds the error {value}."
        raise reading.error(cell.row, cause, "Correct its formula, or delete the row.")
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, bool):
        return value
    pattern = _pattern(cell.number_format)
    if isinstance(value, int | float):
        value = _number(value)
        if pattern.lower() in _PLAIN and (pattern != "0" or isinstance(value, int)):
            return value
        if _PADDED.fullmatch(pattern) and isinstance(value, int) and value >= 0:
            return _padded(value, pattern)
    else:
        value = _moment(value, pattern.lower())
        if pattern.lower() == "yyyy-mm-dd":
            return value
    note = f"{cell.coordinate} is read as {value}, without its format {cell.number_format!r}."
    mend = "To keep what the column shows, save the sheet as CSV."
    reading.note(f"format of column {cell.column}", cell.row, f"{note} {mend}")
    return value


def _text(value: str) -> str:
    if "_x00" in value:
        value = _CONTROL.sub(lambda match: chr(int(match[1], 16)), value)
    return value.replace("\r\n", "\n").replace("\r", "\n")


@lru_cache(maxsize=256)
def _pattern(number_format: str | None) -> str:
    """A format's part for positive numbers, without its colours, spacing and quoting."""
    return _DECORATION.sub("", (number_format or "General").partition(";")[0])


def _number(value: float) -> float:
    """Excel has one kind of number, and shows 15 digits: 0.1 + 0.2 is 0.3, and 7.0 is 7."""
    if isinstance(value, int):
        return value
    value = float(f"{value:.15g}")
    return int(value) if value.is_integer() and abs(value) < 1e15 else value


def _padded(value: int, pattern: str) -> str:
    """A code such as 007, which Excel stores as 7."""
    places = pattern.count("0")
    digits = str(value).zfill(places)
    first = len(digits) - places + 1  # the first place takes any digits that have none
    return pattern.replace("0", "{}").format(digits[:first], *digits[first:])


def _moment(value: Any, pattern: str) -> str:
    """A date or a time, in ISO 8601."""
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        sign = "-" * (value < datetime.timedelta())
        return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    at_midnight = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return str((value.date() if at_midnight and "h" not in pattern else value).isoformat())
