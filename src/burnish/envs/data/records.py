"""Reads the rows of a data file, in whichever format its suffix names."""

import re

from burnish.config.text import check_size, unreadable
from burnish.envs.data.delimited import read_delimited
from burnish.envs.data.json_rows import read_json
from burnish.envs.data.names import SUFFIXES, trim
from burnish.envs.data.parquet import read_parquet
from burnish.envs.data.reading import (
    MAX_FILE_BYTES,
    MAX_ROWS,
    TOO_MANY,
    USE_A_PART,
    Reading,
    Records,
)
from burnish.envs.data.workbook import read_workbook

_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json),
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}
_FORMATS = f"{', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}"
# How a file starts, the reader that takes it, what it is, and the mend if it was given to another.
_SIGNS = (
    (rb"PAR1[\0-\x1f]", read_parquet, "a Parquet file", "Rename it to end in .parquet."),
    (
        rb"PK\x03\x04",
        read_workbook,
        "a workbook or a zip archive",
        "Save a workbook as .xlsx, or unpack an archive.",
    ),
    (
        rb"\xd0\xcf\x11\xe0",
        None,
        "an old Excel workbook (.xls), or one with a password",
        "Save it as .xlsx, without a password.",
    ),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY", None, "compressed", "Unpack it."),
    (rb"\s*```", None, "a block of Markdown", "Delete the lines that start with ```."),
    (rb"version https://git-lfs", None, "only a Git LFS pointer", "Run `git lfs pull`."),
    (rb"(?i)\s*<(!doctype|html|\?xml)", None, "a web page or XML", "Fetch or export the raw data."),
    (
        rb'(\xef\xbb\xbf)?\s*\[?\s*\{\s*"[^"]*"\s*:',
        read_json,
        "JSON",
        "Rename it to end in .jsonl.",
    ),
)


def read_records(reading: Reading) -> Records:
    try:
        check_size(reading.path, "data", MAX_FILE_BYTES)
        suffix = trim(reading.path.suffix).lower()
        _check_contents(reading, suffix)
        for count, (number, row) in enumerate(_READERS[suffix](reading)):
            if count == MAX_ROWS:
                raise reading.error(None, TOO_MANY, USE_A_PART)
            yield number, row
    except OSError as error:
        raise unreadable(reading.path, "data", error) from None


def _check_contents(reading: Reading, suffix: str) -> None:
    with reading.path.open("rb") as file:
        start = file.read(1024)
    if not start:
        raise reading.error(None, "The data file is empty, so it has no rows.", "Add some.")
    for sign, reader, kind, mend in _SIGNS:
        if re.match(sign, start):
            if reader and reader is _READERS.get(suffix):
                return
            named = f", though its name ends in {suffix}" if suffix in _READERS else ""
            raise reading.error(None, f"The data file is {kind}{named}.", mend)
    if suffix not in _READERS:
        cause = f"The data file's name does not end in {_FORMATS}."
        raise reading.error(None, cause, "Save it in one of those formats, or rename it if it is.")
    if _READERS[suffix] in (read_parquet, read_workbook):
        cause = f"The data file's name ends in {suffix}, but that is not its format."
        raise reading.error(None, cause, "Give it its true suffix, such as .csv, or save it again.")
