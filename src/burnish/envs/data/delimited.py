"""Reads CSV and TSV. Every cell stays the text that it is."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TextIO

from burnish.envs.data.encoding import open_text
from burnish.envs.data.reading import MAX_ROW_CHARACTERS, TOO_LONG, Reading, Records
from burnish.envs.data.table import HEADER_WITHIN, Header, Line, find_header, is_blank, name_cells
from burnish.errors import InputError

_SEPARATORS = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar"}
_DECLARED = re.compile(r'"?sep=([^"\n])"?[,;\t ]*\n', re.IGNORECASE)  # Excel's first line
_QUOTES_MEND = 'Put the whole cell in quotes, and write each quote inside it twice: "a ""b"" c".'


@dataclass(frozen=True)
class _Dialect:
    separator: str
    quoted: bool = True
    spaced: bool = False  # a space follows each separator


def read_delimited(reading: Reading) -> Records:
    # The limit is global, so it is only ever raised. _lines applies Burnish's own.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS + 1))
    with open_text(reading) as file:
        if not (found := _find_dialect(file, reading)):
            return
        dialect, header = found
        if dialect.separator == "\t":
            dialect = _with_or_without_quotes(file, reading, dialect, header)
        yield from name_cells(reading, header, _body(file, reading, dialect, header))


def _find_dialect(file: TextIO, reading: Reading) -> tuple[_Dialect, Header] | None:
    """The separator is the one that splits a row into known names, not the most common one."""
    errors: list[InputError] = []

    def header_in(dialect: _Dialect) -> Header | None:
        top: list[Line] = []
        try:
            for line in islice(_lines(file, reading, dialect, strict=False), HEADER_WITHIN):
                top.append(line)
        except InputError as error:
            errors.append(error)
        return find_header(top, reading.columns)

    declared = _DECLARED.fullmatch(file.readline(100))
    usual = "\t" if reading.path.suffix.lower() == ".tsv" else ","
    found = []
    for separator in [declared[1]] if declared else dict.fromkeys([usual, *_SEPARATORS]):
        header = header_in(dialect := _Dialect(separator))
        if header and {cell[:1] for cell in header.cells[1:] if cell} == {" "}:
            header = header_in(dialect := replace(dialect, spaced=True))
        if header:
            found.append((dialect, header))
    if errors and not found:
        raise errors[0]
    if any(header.recognised for _, header in found):
        return max(found, key=lambda pair: pair[1].rank)
    # The file will be refused for its names, so the error should quote the likeliest ones.
    several = [(dialect, header) for dialect, header in found if len(header.cells) > 1]
    return min(several or found, key=lambda pair: pair[1].number, default=None)


def _with_or_without_quotes(
    file: TextIO, reading: Reading, dialect: _Dialect, header: Header
) -> _Dialect:
    """Spreadsheets quote cells in TSV as in CSV. Scripts often just join them with tabs."""
    try:
        for _ in _body(file, reading, dialect, header):
            pass
    except InputError as error:
        plain = replace(dialect, quoted=False)
        try:
            for _ in _body(file, reading, plain, header):
                pass
        except InputError:
            raise error from None
        reading.note("quotes", None, "Its quotes do not enclose cells, so they are kept as text.")
        return plain
    return dialect


def _body(file: TextIO, reading: Reading, dialect: _Dialect, header: Header) -> Iterator[Line]:
    """The rows below the header. One of another width has lost or gained a cell somewhere."""
    named = max(index for index, cell in enumerate(header.cells, 1) if cell.strip())
    is_read = header.recognised or header.is_only_text  # any other file is refused for its names
    # In raw text, a separator that ends a row is likelier a part of the text.
    widths = {named, len(header.cells)} if is_read and not header.recognised else set()
    for number, cells in _lines(file, reading, dialect, start=header.number):
        if number == header.number:
            continue
        if not widths:  # some programs end every row but the header with a separator
            widths = {len(cells)} if len(cells) > named and is_blank(cells[named:]) else {named}
            widths |= {len(header.cells)}
        if len(cells) not in widths and is_read:
            separator = _SEPARATORS.get(dialect.separator, "separator")
            raise reading.error(
                number,
                f"The row has {len(cells)} cell{'s' * (len(cells) > 1)}, "
                f"but the header on line {header.number} has {len(header.cells)}.",
                f"Put quotes around a cell that holds a {separator} or a line break, give an "
                f"empty cell its {separator}, and delete lines that are not rows.",
            )
        yield number, cells if is_read else cells[:named]


def _lines(
    file: TextIO, reading: Reading, dialect: _Dialect, start: int = 1, strict: bool = True
) -> Iterator[Line]:
    """The rows that are not blank, each with the line on which it starts."""
    number, length = start, 0

    def text() -> Iterator[str]:
        nonlocal length
        while line := file.readline(MAX_ROW_CHARACTERS + 1):
            if (length := length + len(line)) > MAX_ROW_CHARACTERS:
                raise reading.error(number, TOO_LONG, "Shorten it, or close its open quote.")
            yield line.removeprefix("\ufeff")  # from files that were joined

    file.seek(0)
    if start == 1 and _DECLARED.fullmatch(file.readline(100)):
        number = start = 2
    file.seek(0)
    for _ in range(start - 1):
        file.readline()
    rows = csv.reader(
        text(),
        delimiter=dialect.separator,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.spaced,
        strict=strict,
    )
    try:
        for cells in rows:
            if "".join(cells).strip():
                yield number, cells
            number, length = start + rows.line_num, 0
    except csv.Error as error:
        last = start + rows.line_num - 1
        if "end of data" in str(error):
            cause = "A quote opens in this row and is never closed."
        elif last > number:
            cause = f"A quote opens in this row, and the one on line {last} does not end a cell."
        else:
            cause = "A cell goes on after its closing quote."
        raise reading.error(number, cause, _QUOTES_MEND) from None
