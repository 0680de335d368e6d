"""On-policy distillation: bring the student's own replies towards what a teacher would say."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from burnish.algorithms.grpo import Grpo
from burnish.types import Example, Group, Rollout

if TYPE_CHECKING:
    from torch import Tensor

    from burnish.learner.targets import Targets


@dataclass(frozen=True)
class Opd(Grpo):
    """GRPO's controls all apply. The teacher's signal is added to the reward's, if there is one."""

    whole: bool = True  # whether the teacher's whole distribution is known
    reward_weight: float = 0.0
    forward_share: float = 0.0  # of a teacher's guidance, where it gives any

    def examples(self, groups: Sequence[Group]) -> list[Example]:
        """A teacher can grade an episode that has no score."""
        credited = self._credited(groups) if self.reward_weight else []
        advantages = {id(one.rollout): one.advantage for one in credited}
        graded = [
            Example(rollout, advantages.get(id(rollout), 0.0))
            for group in groups
            for rollout in group
            if rollout.turns and not self.discards(rollout)
        ]
        return self._weighed(graded, graded)

    def discards(self, rollout: Rollout) -> bool:
        return bool(rollout.ungraded) or (self.mask_truncated and rollout.truncated)

    def _pursuit(self, targets: "Targets") -> "Tensor":
        advantages = self.reward_weight * targets.advantages
        if not self.whole:
            share = 0.0 if targets.guidance is None else self.forward_share
            advantages = advantages - (1 - share) * targets.divergence
            sampled = self.policy.of(replace(targets, advantages=advantages))
            return sampled if targets.guidance is None else sampled + share * targets.guidance
        if not self.reward_weight:
            return targets.divergence
        return targets.divergence + self.policy.of(replace(targets, advantages=advantages))
