"""Hangs a teacher's grades on the turns of rollouts."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from burnish.errors import InputError
from burnish.teaching.alignment import divergences
from burnish.teaching.translation import Translated, Translator
from burnish.types import Grade, Ids, Rollout, Turn

# For (prompt, reply) pairs, the log-probability of each token of each reply; None if too long.
Score = Callable[[Sequence[tuple[Ids, Ids]]], Awaitable[Sequence[list[float] | None]]]


@dataclass(frozen=True)
class Grader:
    translator: Translator
    context: int  # the teacher's
    teacher: Score | None  # None where the learner reads its whole distribution
    is_off_policy: bool = False  # whether an older adapter, or a server, may have drawn the samples

    async def grade(self, rollouts: Sequence[Rollout], student: Score) -> list[Rollout]:
        """A rollout that the teacher cannot read comes back with the reason, and no grades."""
        read = list(map(self._read, rollouts))
        pairs = [
            pair
            for rollout, translated in zip(rollouts, read, strict=True)
            if not isinstance(translated, str)
            for pair in zip(rollout.turns, translated, strict=True)
        ]
        grades = iter(await self._grades(pairs, student))
        return [
            replace(rollout, ungraded=translated)
            if isinstance(translated, str)
            else _with_grades(rollout, list(islice(grades, len(translated))))
            for rollout, translated in zip(rollouts, read, strict=True)
        ]

    def _read(self, rollout: Rollout) -> list[Translated] | str:
        try:
            translated = list(map(self.translator.translate, rollout.turns))
        except InputError as error:
            return error.cause
        # A server must be left room for one token of its own.
        if any(len(one.prompt) + len(one.reply) >= self.context for one in translated):
            return f"It does not fit the teacher's context of {self.context:,} tokens."
        return translated

    async def _grades(
        self, pairs: list[tuple[Turn, Translated]], student: Score
    ) -> list[Grade | None]:
        if self.teacher is None:
            return [Grade(prompt=translated.prompt) for _, translated in pairs]
        theirs = await self.teacher([(one.prompt, one.reply) for _, one in pairs])
        turns = [turn for turn, _ in pairs]
        ours: Sequence[Sequence[float] | None] = [turn.sample.logprobs for turn in turns]
        if self.is_off_policy or any(map(_is_shaped, turns)):
            ours = await student([(turn.prompt, turn.sample.tokens) for turn in turns])
        return [
            None if taught is None else _grade(turn, one, own or (), taught)
            for (turn, one), own, taught in zip(pairs, ours, theirs, strict=True)
        ]


def _grade(turn: Turn, read: Translated, own: Sequence[float], taught: Sequence[float]) -> Grade:
    divergence = divergences(read.spans, own, taught)
    return Grade(read.prompt, divergence, read.reply, read.starts(len(turn.sample.tokens)))


def _with_grades(rollout: Rollout, grades: list[Grade | None]) -> Rollout:
    if None in grades:
        return replace(rollout, ungraded="It is too long for the teacher's server.")
    turns = (replace(turn, grade=grade) for turn, grade in zip(rollout.turns, grades, strict=True))
    return replace(rollout, turns=tuple(turns))


def _is_shaped(turn: Turn) -> bool:
    """Whether its logprobs are not at temperature 1 and over all tokens, as the teacher's are."""
    sampling = turn.sampling
    return sampling.temperature not in (0, 1) or bool(sampling.min_tokens or turn.sample.allowed)
