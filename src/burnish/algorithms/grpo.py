"""GRPO: make each task's better replies more likely than its worse ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from burnish.types import Example, Group, Reward, Rollout

if TYPE_CHECKING:
    from torch import Tensor

    from burnish.learner.targets import Targets

MAX_RATIO = 5.0


def centred(scores: Sequence[float]) -> list[float]:
    """Each score less the mean: exactly 0 where the two differ only by rounding."""
    mean = fmean(scores)
    return [0.0 if math.isclose(score, mean, rel_tol=1e-12) else score - mean for score in scores]


def advantages(rewards: Sequence[Reward]) -> Sequence[float | tuple[float, ...]]:
    """With per-turn rewards, each turn is compared with the same turn of the group's others."""
    if all(reward.per_turn is None for reward in rewards):
        return centred([reward.score for reward in rewards]) if rewards else []
    rows = [reward.per_turn or () for reward in rewards]
    columns = [
        iter(centred([row[turn] for row in rows if turn < len(row)]))
        for turn in range(max(map(len, rows)))
    ]
    return [tuple(next(column) for column in columns[: len(row)]) for row in rows]


def is_flat(group: Group) -> bool:
    found = advantages([rollout.reward for rollout in group if rollout.reward])
    return not any(any(one) if isinstance(one, tuple) else one for one in found)


@dataclass(frozen=True)
class Grpo:
    mask_truncated: bool = False

    def examples(self, groups: Sequence[Group]) -> list[Example]:
        return [example for group in groups for example in self._weigh(group)]

    def discards(self, rollout: Rollout) -> bool:
        return self.mask_truncated and rollout.truncated and rollout.reward is not None

    def loss(self, targets: "Targets") -> "Tensor":
        """The policy gradient, with each token weighted by how much likelier it is than sampled."""
        ratio = (targets.logprobs.detach() - targets.recorded).exp().clamp(max=MAX_RATIO)
        return -ratio * targets.advantages * targets.logprobs

    def _weigh(self, group: Group) -> list[Example]:
        scored = [
            (rollout, rollout.reward)
            for rollout in group
            if rollout.reward and not self.discards(rollout)
        ]
        found = advantages([reward for _, reward in scored])
        examples = [Example(rollout, one) for (rollout, _), one in zip(scored, found, strict=True)]
        return [example for example in examples if any(example.turn_advantages)]
