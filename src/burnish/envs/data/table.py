"""Finds the header of a table, in text or in a sheet, and names each row's cells by it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.envs.data.names import Columns, fold, trim
from burnish.envs.data.reading import Reading, Records
from burnish.errors import shorten

HEADER_WITHIN = 30  # rows that are not blank

Line = tuple[int, Sequence[Any]]  # a row's number, and its cells; an empty one is ""


@dataclass(frozen=True)
class Header:
    number: int
    cells: Sequence[Any]
    recognised: int
    above: Sequence[Line]

    @property
    def rank(self) -> tuple[int, int]:
        return self.recognised, count_filled(self.cells)

    @property
    def is_only_text(self) -> bool:
        return [fold(str(cell)) for cell in self.cells if _is_filled(cell)] == ["text"]


def is_blank(cells: Iterable[Any]) -> bool:
    return not any(map(_is_filled, cells))


def count_filled(cells: Iterable[Any]) -> int:
    return sum(map(_is_filled, cells))


def find_header(lines: Sequence[Line], columns: Columns) -> Header | None:
    """The row with most known names; failing that the first of the widest, for errors to quote."""
    headers, widest_above = [], 0
    for index, (number, cells) in enumerate(lines):
        width, recognised = count_filled(cells), columns.recognised(cells)
        # Below a row that is as wide, one known word is more likely a label than a name.
        if width > widest_above or recognised > 1:
            headers.append(Header(number, cells, recognised, lines[:index]))
        widest_above = max(widest_above, width)
    best = max(headers, key=lambda header: header.rank, default=None)
    if best and not best.recognised and headers[0].is_only_text:
        return headers[0]  # raw text, which is full of separators
    return best


def name_cells(reading: Reading, header: Header, lines: Iterable[Line]) -> Records:
    """`lines` are the rows below the header that are not blank."""
    names = [trim(str(cell)) for cell in header.cells]
    _check_header(reading, header, names)
    named = [(index, name) for index, name in enumerate(names) if name]
    # pandas saves its index as a first column without a name.
    first = 0 if names[0] else 1
    unnamed = [index for index in range(first, len(names)) if not names[index]]
    last, last_name = named[-1][0], fold(named[-1][1])
    for number, cells in lines:
        if len(cells) <= last:
            cells = [*cells, *[""] * (len(names) - len(cells))]
        if unnamed or len(cells) > len(names):
            for index in [*unnamed, *range(len(names), len(cells))]:
                if index < len(cells) and _is_filled(cells[index]):
                    cause = f"Column {index + 1} has no name, but holds {shorten(cells[index])!r}."
                    raise reading.error(number, cause, "Name it in the header, or delete it.")
        if _is_name(cells[last], last_name) and all(_is_name(cells[i], fold(n)) for i, n in named):
            reading.note("header again", number, "This row repeats the header, and is left out.")
            continue
        yield number, {name: cells[index] for index, name in named}


def _check_header(reading: Reading, header: Header, names: list[str]) -> None:
    name, count = Counter(filter(None, names)).most_common(1)[0]
    if count > 1 and header.recognised:
        cause = f"The header has {count} columns called {shorten(name)!r}."
        raise reading.error(header.number, cause, "Rename or delete all but one.")
    for number, cells in header.above:
        if count_filled(cells) >= count_filled(names):
            note = f"This is taken for a title, since the header is at row {header.number}."
            reading.note("title", number, note)


def _is_filled(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def _is_name(cell: Any, folded_name: str) -> bool:
    if not isinstance(cell, str) or not 0 <= len(cell) - len(folded_name) < 10:
        return False
    return fold(cell) == folded_name
