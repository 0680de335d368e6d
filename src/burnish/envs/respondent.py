"""The trainer's side of an episode: whatever answers the environment, within the episode's caps."""

from abc import ABC, abstractmethod
from dataclasses import replace

from burnish.envs.episode import Question
from burnish.errors import Unscored
from burnish.messages import make_reply
from burnish.types import Limit, Reply, Turn

# Enough for a game to run out its own turns, and few enough to end a loop that never would.
MAX_EMPTY_REPLIES = 100


class Capped(Exception):
    """There is no room for another reply. Its text names the limit."""

    def __init__(self, text: str, limit: Limit) -> None:
        super().__init__(text)
        self.limit = limit


class Declined(Exception):
    """The context lacks a question's `spare_tokens`. That costs no turn, and cuts nothing off."""


class Respondent(ABC):
    """Past a cap it gives empty, cut-off replies, so that the episode still ends with a score."""

    def __init__(self, max_turns: int) -> None:
        self._max_turns, self.starts = max_turns, 0
        self.start()

    def start(self) -> None:
        """Called again if the episode starts over, because another one took down its worker."""
        self.starts += 1
        self.asked = 0
        self.turns: dict[int, Turn] = {}  # those that were sampled, by their number
        self.cap: str | None = None
        self._empty_replies = 0

    async def answer(self, question: Question) -> Reply:
        turn, self.asked = self.asked, self.asked + 1
        try:
            if turn >= self._max_turns:
                raise Capped(f"train.max_turns = {self._max_turns}", "turns")
            return _counted(await self._reply(question, turn), self.turns.get(turn))
        except Declined:
            self.asked -= 1
            return _empty(question, "context")
        except Capped as cap:
            self.cap, self._empty_replies, limit = str(cap), self._empty_replies + 1, cap.limit
        if self._empty_replies > MAX_EMPTY_REPLIES:
            raise Unscored(
                f"The episode reached {self.cap}, and was still asking {MAX_EMPTY_REPLIES} empty "
                'replies later. End it when reply.finish_reason is "length", or raise the limit.'
            )
        return _empty(question, limit)

    @abstractmethod
    async def _reply(self, question: Question, turn: int) -> Reply: ...


def _empty(question: Question, limit: Limit) -> Reply:
    reply = make_reply(question.prefill or "", finish_reason="length", prefill=question.prefill)
    return replace(reply, _limit=limit)


def _counted(reply: Reply, turn: Turn | None) -> Reply:
    if turn is None:
        return reply
    return replace(reply, _prompt_tokens=len(turn.prompt), _thinking_tokens=turn.thinking_tokens)
