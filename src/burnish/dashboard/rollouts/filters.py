"""What a visitor asked for, which is all in the URL, and which episodes answer to it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from burnish.dashboard.rollouts.episodes import LARGEST_NUMBER, Episode
from burnish.dashboard.rollouts.marking import folded
from burnish.dashboard.rollouts.transcript import BETWEEN_TEXTS, entries_of, transcript_of

Status = Literal["scored", "unscored", "cut-off", "reinforced", "mixed", "flat"]
Order = Literal["newest", "oldest", "advantage", "best", "worst", "longest", "shortest"]


class Digest(NamedTuple):
    """As much of an episode as any filter needs."""

    task: str
    environment: str | None
    reward: float | None
    advantage: float  # its turns' highest
    metrics: tuple[str, ...]  # those that are not zero
    tokens: int
    is_unscored: bool
    is_cut_off: bool
    spread: Literal["mixed", "flat"] | None  # of its group, if any of that was scored
    replies: str  # what the model wrote, folded
    context: str  # and what it was told


def digests_of(group: Sequence[Episode]) -> list[Digest]:
    rewards = len({episode.reward for episode in group} - {None})
    is_mixed = rewards > 1 or any(any(episode.advantages) for episode in group)
    prompt = folded(BETWEEN_TEXTS.join(map(str, entries_of(group[0].input))))

    def digest(episode: Episode) -> Digest:
        replies, context = [turn.text for turn in episode.turns], [episode.error or ""]
        if episode.messages:
            told = transcript_of(episode)
            for entry in (*told.opening, *told.rest, *told.rewritten):
                if entry.turn is None:
                    context.append(str(entry))
                for call in entry.calls if entry.turn is not None else ():
                    replies += [value for _, value in call.arguments]  # without JSON's escapes
        own = folded(BETWEEN_TEXTS.join(filter(None, context)))
        return Digest(
            sys.intern(str(episode.task)),
            episode.environment,
            episode.reward,
            max(episode.advantages),
            tuple(name for name, value in episode.metrics.items() if value),
            episode.tokens,
            episode.error is not None,
            episode.is_cut_off,
            "mixed" if is_mixed else "flat" if rewards else None,
            folded(BETWEEN_TEXTS.join(replies)),
            prompt + BETWEEN_TEXTS + own if own else prompt,
        )

    return [digest(episode) for episode in group]


_STATUSES: dict[Status, Callable[[Digest], bool]] = {
    "scored": lambda one: one.reward is not None,
    "unscored": lambda one: one.is_unscored,
    "cut-off": lambda one: one.is_cut_off,
    "reinforced": lambda one: one.advantage > 0,
    "mixed": lambda one: one.spread == "mixed",
    "flat": lambda one: one.spread == "flat",
}
_RANKS: dict[Order, Callable[[Digest], float]] = {  # the lowest comes first
    "advantage": lambda one: -one.advantage,
    "best": lambda one: float("inf") if one.reward is None else -one.reward,
    "worst": lambda one: float("inf") if one.reward is None else one.reward,
    "longest": lambda one: -one.tokens,
    "shortest": lambda one: one.tokens,
}


class Filters(BaseModel):
    """A group is listed if one of its episodes passes them all."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    q: str = Field("", max_length=200, pattern=r"^[^\x00]*$", description="A phrase, in any case.")
    within: Literal["replies", "context"] = "replies"
    status: Status | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    metric: str = Field("", max_length=1000, description="One that must not be zero.")
    environment: str = Field("", max_length=1000)
    task: str = Field("", max_length=1000)
    from_step: int | None = Field(None, ge=1, le=LARGEST_NUMBER)
    to_step: int | None = Field(None, ge=1, le=LARGEST_NUMBER)
    order: Order = "newest"
    page: int = Field(1, ge=1, le=10**6)

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A form sends its empty fields too."""
        return {name: value for name, value in given.items() if value != ""}

    @property
    def backward_range(self) -> str | None:
        for low, high in (("from_step", "to_step"), ("min_reward", "max_reward")):
            ends = getattr(self, low), getattr(self, high)
            if None not in ends and ends[0] > ends[1]:
                return f"{low} is above {high}, so nothing could match. Swap them."
        return None

    @property
    def is_ranked(self) -> bool:
        return self.order in _RANKS

    @property
    def picks_episodes(self) -> bool:
        return bool(self._tests())

    def covers(self, step: int) -> bool:
        return (self.from_step or 1) <= step <= (self.to_step or step)

    def passing(self, digests: Sequence[Digest]) -> Sequence[Digest]:
        for test in self._tests():
            digests = list(filter(test, digests))
        return digests

    def rank(self, digest: Digest) -> float:
        return _RANKS[self.order](digest) if self.is_ranked else 0

    def but(self, **changes: Any) -> Self:
        """On its first page, unless `changes` name another."""
        return self.model_copy(update={"page": 1} | changes)

    def query(self, **changes: Any) -> dict[str, Any]:
        return self.but(**changes).model_dump(exclude_defaults=True)

    def _tests(self) -> list[Callable[[Digest], bool]]:
        phrase, low, high = folded(self.q), self.min_reward, self.max_reward
        tests = [_STATUSES[self.status]] if self.status else []
        if self.task:
            tests.append(lambda one: one.task == self.task)
        if self.environment:
            tests.append(lambda one: one.environment == self.environment)
        if self.metric:
            tests.append(lambda one: self.metric in one.metrics)
        if low is not None:
            tests.append(lambda one: one.reward is not None and one.reward >= low)
        if high is not None:
            tests.append(lambda one: one.reward is not None and one.reward <= high)
        if phrase and self.within == "replies":
            tests.append(lambda one: phrase in one.replies)
        elif phrase:
            tests.append(lambda one: phrase in one.context)
        return tests
