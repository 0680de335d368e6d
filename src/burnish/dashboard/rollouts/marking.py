"""A text in pieces, so that a page can mark what was searched for, left out or invisible."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Literal, NamedTuple, TypeVar

from burnish.experiments.reports.text import redacted

_MATCHES_KEPT, _AROUND_A_MATCH = 3, 80  # in a text that is clipped; characters
_SPACES = str.maketrans({" ": "·", "\t": r"\t", "\n": r"\n"})
# Controls, unusual spaces, fillers, and whatever has no width, reorders text or is not Unicode.
_UNSEEN = re.compile(
    "([\x00-\x08\x0b-\x1f\x7f-\xa0\xad\u034f\u061c\u115f\u1160\u180e\u2000-\u200f\u2028-\u202f"
    "\u205f-\u206f\u2800\u3164\ud800-\udfff\ufe00-\ufe0e\ufeff\uffa0\ufff9-\ufffb\ufffe\uffff"
    "\U000e0000-\U000e01ef]+)"
)

Item = TypeVar("Item")


class Piece(NamedTuple):
    kind: Literal["text", "unseen", "gap"]
    text: str
    is_match: bool = False


def folded(text: str) -> str:
    """In lower case, with each character in its place, wherever in a word it stands."""
    dotless = text.replace("\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}", "i")
    return dotless.lower().replace("ς", "\N{GREEK SMALL LETTER SIGMA}")


@dataclass(frozen=True)
class Excerpt:
    """How much of a conversation is shown. Its start, its end and its first matches always are."""

    phrase: str = ""
    characters: int = 50_000  # of a text
    items: int = 200  # messages, and calls or arguments within one

    def pieces(self, text: str) -> Iterator[Piece]:
        text, phrase = redacted(text), folded(self.phrase)  # half a secret would not be known
        lower = folded(text) if phrase else ""
        body, shown = (len(text) - len(text.lstrip()), len(text.rstrip())), 0
        for start, end in self._windows(len(text), lower, phrase):
            if start > shown:
                yield Piece("gap", f"{start - shown:,} characters left out")
            for match_start, match_end in _matches(lower, phrase, start, end):
                yield from _spelled(text, start, match_start, body, is_match=False)
                yield from _spelled(text, match_start, match_end, body, is_match=True)
                start = match_end
            yield from _spelled(text, start, end, body, is_match=False)
            shown = end

    def some(self, items: Sequence[Item]) -> list[Item | int]:
        """A number stands for so many that are left out."""
        if len(items) <= self.items + 1:
            return list(items)
        half, phrase = self.items // 2, folded(self.phrase)
        middle = range(half, len(items) - half)
        matching = (at for at in middle if phrase and phrase in folded(str(items[at])))
        left_out = set(middle) - set(islice(matching, _MATCHES_KEPT))
        shown: list[Item | int] = []
        for is_left_out, run in groupby(enumerate(items), lambda pair: pair[0] in left_out):
            own = [item for _, item in run]
            shown += [len(own)] if is_left_out else own
        return shown

    def _windows(self, length: int, lower: str, phrase: str) -> list[list[int]]:
        half = self.characters // 2
        first = islice(_matches(lower, phrase, max(half - len(phrase), 0), length), _MATCHES_KEPT)
        around = [(start - _AROUND_A_MATCH, end + _AROUND_A_MATCH) for start, end in first]
        windows = [[0, min(half, length)]]
        for start, end in sorted([*around, (length - half, length)]):
            if start > windows[-1][1] + _AROUND_A_MATCH:
                windows.append([start, start])
            windows[-1][1] = max(windows[-1][1], min(end, length))
        return windows


def _matches(lower: str, phrase: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    while phrase and (start := lower.find(phrase, start, end)) >= 0:
        yield start, (start := start + len(phrase))


def _spelled(
    text: str, start: int, end: int, body: tuple[int, int], *, is_match: bool
) -> Iterator[Piece]:
    """White space shows where it would go unnoticed: before and after the text's `body`."""
    first = min(max(body[0], start), end)
    last = min(max(body[1], first), end)
    before, after = (
        _escaped(edge.translate(_SPACES)) for edge in (text[start:first], text[last:end])
    )
    if before:
        yield Piece("unseen", before, is_match)
    for place, part in enumerate(_UNSEEN.split(text[first:last].replace("\r\n", "\n"))):
        if place % 2:
            yield Piece("unseen", _escaped(part), is_match)
        elif part:
            yield Piece("text", part, is_match)
    if after:
        yield Piece("unseen", after, is_match)


def _escaped(text: str) -> str:
    return _UNSEEN.sub(lambda unseen: unseen[0].encode("unicode_escape").decode(), text)
