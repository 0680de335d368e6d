"""Opens a data file as text, in the encoding that it was saved in."""

import codecs
import re
from typing import Any, TextIO, cast

from burnish.config.text import marked_encoding
from burnish.envs.data.reading import Reading
from burnish.errors import shorten

_CHUNK = 2**20
_MEND = "Save it again with the encoding UTF-8."
_UTF8_CHARACTER = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}"
)
# In Windows-1252, a letter before a closing quote or the like: CAFÉ”, Gruß…, déjà »
_ALSO_WESTERN = re.compile(rb"[\xc4-\xdf][\x85\x92-\x97\x99\xa0\xab\xae\xbb]|[\xe0-\xef]\xa0\xbb")
# What other scripts and code pages look like when they are taken for Windows-1252.
_NOT_WESTERN = re.compile(
    "[^\0-\x7f\xa0«»\u2010-\u2026]{4}|[a-z][\u201aƒ„†‡\u02c6‰ŠŽŸ¡¢£¤¥¦¨¬¯±³¹¼¾¿][a-z]|[a-z]Ž"
)
_UNDECODED = "\ud800"  # no decoder gives half a character, so this can mark where one failed
codecs.register_error("burnish.mark", lambda error: (_UNDECODED, cast(Any, error).end))


def open_text(reading: Reading) -> TextIO:
    """Every kind of line end is read as a newline."""
    with reading.path.open("rb") as file:
        start = file.read(4096)
    encoding = marked_encoding(start) or _unmarked_utf16(start) or "utf-8-sig"
    if line := _first_bad_line(reading, encoding):
        if encoding != "utf-8-sig" or start.startswith(codecs.BOM_UTF8):
            name = encoding.removesuffix("-sig").upper()
            raise reading.error(line, f"The data file is not {name} text throughout.", _MEND)
        _check_western(reading, line)
        encoding = "cp1252"
    return reading.path.open(encoding=encoding)


def _unmarked_utf16(start: bytes) -> str | None:
    """In UTF-16, names, separators and line ends have a zero byte, always on the same side."""
    big, little = start[::2].count(0), start[1::2].count(0)
    if max(big, little) < max(4, len(start) // 40):
        return None
    return "utf-16-be" if big > little else "utf-16-le"


def _first_bad_line(reading: Reading, encoding: str) -> int | None:
    """Where the file stops being text in this encoding."""
    line = 1
    with reading.path.open(encoding=encoding, errors="burnish.mark") as file:
        while chunk := file.read(_CHUNK):
            good, undecoded, _ = chunk.partition(_UNDECODED)
            good, zero, _ = good.partition("\0")
            line += good.count("\n")
            if zero:
                cause = "The data file holds a NUL character, so it is damaged or is not text."
                raise reading.error(line, cause, f"Delete the character. {_MEND}")
            if undecoded:
                return line
    return None


def _check_western(reading: Reading, first: int) -> None:
    """Any bytes can be read as Windows-1252, so this looks for signs that they should not be."""
    if _first_bad_line(reading, "cp1252"):
        raise reading.error(first, "The data file is not UTF-8 text, nor Windows-1252.", _MEND)
    with reading.path.open(encoding="cp1252") as file:
        number = 1
        while line := file.readline(_CHUNK):
            if not line.isascii():
                word = _first_foreign_word(line) if number == first else ""
                if _NOT_WESTERN.search(line):
                    cause = "The data file is not UTF-8 text, and does not read as Windows-1252."
                    raise reading.error(first, cause, _MEND)
                if _UTF8_CHARACTER.search(_ALSO_WESTERN.sub(b"", line.encode("cp1252"))):
                    cause = f"This line is not UTF-8 text, though line {number} has some."
                    raise reading.error(first, cause, f"Type its accents again. {_MEND}")
                if word:
                    note = f"Not UTF-8, so read as Windows-1252. If {word!r} is wrong, use UTF-8."
                    reading.note("encoding", first, note)
            number += line.endswith("\n")


def _first_foreign_word(line: str) -> str:
    found = re.search(r"[a-zA-Z]{0,20}[^\0-\x7f]\w{0,20}", line)
    return shorten(found[0]) if found else ""
