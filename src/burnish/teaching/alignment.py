"""Compares two tokenisations of one text, in the shortest spans that both can express."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from burnish.forest import shared_length
from burnish.types import Ids

_LONGEST_CHARACTER = 4  # in tokens, at one byte each


class Spelling(NamedTuple):
    text: str
    cuts: dict[int, int]  # for each offset in the text at which a token ends, the tokens so far
    tokens: int

    def without(self, gap: str) -> "Spelling":
        """Some templates have the model open its reply with a space."""
        if not self.text.startswith(gap):
            return self
        cuts = {offset - len(gap): count for offset, count in self.cuts.items()}
        return Spelling(self.text.removeprefix(gap), cuts, self.tokens)


def spell(decode: Callable[[Sequence[int]], str], before: Ids, tokens: Ids) -> Spelling:
    """A token is decoded after those `before` it, since alone it may lose a leading space."""
    context, text, cuts, done = before[-1:], "", {}, 0
    for end in range(1, len(tokens) + 1):
        pending = tokens[done:end]
        piece = decode(context + pending)[len(decode(context)) :]
        is_partial = piece.endswith("\ufffd") and len(pending) < _LONGEST_CHARACTER
        if end == len(tokens) or (piece and not is_partial):
            text += piece
            context, done, cuts[len(text)] = pending, end, end
    return Spelling(text, cuts, len(tokens))


def shared_spans(student: Spelling, teacher: Spelling) -> list[tuple[slice, slice]]:
    """From where the texts differ, as when one tokenizer normalises, the rest is one span."""
    agreed = shared_length(student.text, teacher.text)
    cuts = [(0, 0)] + [
        (count, teacher.cuts[offset])
        for offset, count in student.cuts.items()
        if 0 < offset <= agreed and offset in teacher.cuts
    ]
    cuts = [cut for cut in cuts if cut[0] < student.tokens and cut[1] < teacher.tokens] or [(0, 0)]
    pairs = pairwise([*cuts, (student.tokens, teacher.tokens)])
    return [(slice(start[0], end[0]), slice(start[1], end[1])) for start, end in pairs]


def divergences(
    spans: Sequence[tuple[slice, slice]], student: Sequence[float], teacher: Sequence[float]
) -> tuple[float, ...]:
    """Each span's difference in log-probability, shared evenly among the student's tokens."""
    return tuple(
        (sum(student[ours]) - sum(teacher[theirs])) / len(student[ours])
        for ours, theirs in spans
        for _ in student[ours]
    )
