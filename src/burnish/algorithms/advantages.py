"""From a step's rewards to advantages: how much better than its group each rollout did."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from burnish.types import Group, Rollout, Turn

Advantage = float | tuple[float, ...]  # of an episode, or of each of its turns
Compare = Callable[[list[float]], Sequence[float]]  # a group's scores to their advantages

_STEADYING = 1e-4


def centred(scores: Sequence[float]) -> list[float]:
    """Each score less the mean: exactly 0 where the two differ only by rounding."""
    mean = fmean(scores)
    return [0.0 if math.isclose(score, mean, rel_tol=1e-12) else score - mean for score in scores]


def standardised(scores: Sequence[float]) -> list[float]:
    spread = _spread(scores)
    return [score / spread for score in centred(scores)]


COMPARISONS: dict[str, Compare] = {
    "centered": centred,
    "group_std": standardised,
    "batch_std": centred,
}


@dataclass(frozen=True)
class Credit:
    compare: Compare = centred
    by_batch_spread: bool = False
    length_penalty: float = 0.0  # for each token
    thinking_penalty: float = 0.0

    def advantages(self, groups: Sequence[Group]) -> list[Advantage]:
        """For every rollout, in order. Each must have a reward."""
        rows = [[self._scores(rollout) for rollout in group] for group in groups]
        everything = [score for group in rows for row in group for score in row]
        spread = _spread(everything) if self.by_batch_spread else 1.0
        found: list[Advantage] = []
        for group, scores in zip(groups, rows, strict=True):
            for rollout, row in zip(group, self._by_column(scores), strict=True):
                scaled = tuple(value / spread for value in row)
                found.append(scaled if _is_per_turn(rollout) else scaled[0])
        return found

    def _by_column(self, rows: list[list[float]]) -> list[list[float]]:
        """With per-turn rewards, each turn is compared with the same turn of the group's others."""
        columns = [
            iter(self.compare([row[turn] for row in rows if turn < len(row)]))
            for turn in range(max(map(len, rows), default=0))
        ]
        return [[next(column) for column in columns[: len(row)]] for row in rows]

    def _scores(self, rollout: Rollout) -> list[float]:
        assert rollout.reward
        penalties = list(map(self._penalty, rollout.turns))
        if rollout.reward.per_turn is None:
            return [rollout.reward.score - sum(penalties)]
        return [one - less for one, less in zip(rollout.reward.per_turn, penalties, strict=True)]

    def _penalty(self, turn: Turn) -> float:
        tokens = len(turn.sample.tokens)
        return self.length_penalty * tokens + self.thinking_penalty * turn.thinking_tokens


def is_zero(advantage: Advantage) -> bool:
    return not (any(advantage) if isinstance(advantage, tuple) else advantage)


def _is_per_turn(rollout: Rollout) -> bool:
    return bool(rollout.reward and rollout.reward.per_turn is not None)


def _spread(scores: Sequence[float]) -> float:
    return (stdev(scores) if len(scores) > 1 else 0.0) + _STEADYING
