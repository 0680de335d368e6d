"""GRPO: make each task's better replies more likely than its worse ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from burnish.types import Example, Group

if TYPE_CHECKING:
    from torch import Tensor

    from burnish.learner.targets import Targets

MAX_RATIO = 5.0


def centred(scores: Sequence[float]) -> list[float]:
    """Each score less the mean: exactly 0 where the two differ only by rounding."""
    mean = fmean(scores)
    return [0.0 if math.isclose(score, mean, rel_tol=1e-12) else score - mean for score in scores]


@dataclass(frozen=True)
class Grpo:
    mask_truncated: bool = False

    def examples(self, groups: Sequence[Group]) -> list[Example]:
        return [example for group in groups for example in self._weigh(group)]

    def loss(self, targets: "Targets") -> "Tensor":
        """The policy gradient, with each token weighted by how much likelier it is than sampled."""
        ratio = (targets.logprobs.detach() - targets.recorded).exp().clamp(max=MAX_RATIO)
        return -ratio * targets.advantages * targets.logprobs

    def _weigh(self, group: Group) -> list[Example]:
        scored = [
            (rollout, rollout.reward.score)
            for rollout in group
            if rollout.reward and not (self.mask_truncated and rollout.truncated)
        ]
        advantages = centred([score for _, score in scored]) if scored else []
        return [
            Example(rollout, advantage)
            for (rollout, _), advantage in zip(scored, advantages, strict=True)
            if advantage and rollout.turns
        ]
