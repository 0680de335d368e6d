"""Follows a reply's text as its tokens arrive, at a cost that does not grow with its length."""

from collections.abc import Callable, Sequence

from burnish.templates.decoding import UNFINISHED
from burnish.types import CLOSE_THINKING, OPEN_THINKING, Ids, split_thinking

_MOST_PENDING, _LONGEST_CHARACTER = 16, 4


class TextStream:
    """Tokens in, whole characters out."""

    def __init__(self, decode: Callable[[Sequence[int]], str], after: Ids = ()) -> None:
        self._decode = decode
        # Decoded without what came before, SentencePiece drops a leading space.
        self._context, self._given = list(after), len(decode(after))
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        if not text.endswith(UNFINISHED):
            new = text[self._given :]
            known = self._pending if new else self._context + self._pending
            self._context, self._pending = known[-_MOST_PENDING:], []
            self._given = len(self._decode(self._context))
        elif len(self._pending) < _MOST_PENDING:
            new = text.rstrip(UNFINISHED)[self._given :]
            self._given += len(new)
        else:  # no token has ended with a character for long, and perhaps none will
            new = text[self._given : -1]
            self._context, self._pending = [], self._pending[-_LONGEST_CHARACTER:]
            self._given = len(self._decode(self._pending)) - 1
        return new


class AnswerStream:
    """Text in, the part that is neither reasoning nor the spacing after it out."""

    def __init__(self, begun: str = "", gap: str = "") -> None:
        reasoning, self.prefilled = split_thinking(begun)
        self.has_thought = CLOSE_THINKING in begun
        self.thinking = reasoning is not None and not self.has_thought
        self.recent = begun.lstrip()[-len(CLOSE_THINKING) :]  # a tag may span tokens
        self._opening = begun.lstrip()  # for as long as it may become the opening tag
        self._spacing = (self.has_thought or bool(gap)) and not self.prefilled

    def add(self, text: str) -> str:
        if OPEN_THINKING.startswith(self._opening):
            self._opening = (self._opening + text).lstrip()
            self.thinking |= not self.has_thought and self._opening.startswith(OPEN_THINKING)
        recent = self.recent + text
        self.recent = recent[-len(CLOSE_THINKING) :]
        if self.thinking:
            _, closed, text = recent.partition(CLOSE_THINKING)
            self.has_thought = self._spacing = bool(closed)
            self.thinking = not closed
        if self._spacing:
            text = text.lstrip()
            self._spacing = not text
        return text


class StopFinder:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._longest, self._recent = stops, max(map(len, stops), default=1), ""

    def add(self, text: str) -> list[tuple[int, str]]:
        """The stop sequences that `text` completes, earliest first, and how far back each began."""
        before, whole = len(self._recent), self._recent + text
        self._recent = whole[-self._longest :]
        starts = [(whole.find(stop, max(0, before - len(stop) + 1)), stop) for stop in self._stops]
        return [(len(whole) - start, stop) for start, stop in sorted(starts) if start >= 0]

    def forget(self) -> None:
        self._recent = ""


def undecided(text: str, stops: Sequence[str]) -> int:
    """How many characters at the end of `text` may be the start of a stop sequence."""
    sizes = (n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
    return max(sizes, default=0)
