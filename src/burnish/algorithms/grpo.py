"""GRPO: make each task's better replies more likely than its worse ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from burnish.algorithms.advantages import Credit, is_zero
from burnish.algorithms.losses import PolicyLoss
from burnish.types import Example, Group, Rollout

if TYPE_CHECKING:
    from torch import Tensor

    from burnish.learner.targets import Targets


@dataclass(frozen=True)
class Grpo:
    mask_truncated: bool = False
    credit: Credit = field(default_factory=Credit)
    policy: PolicyLoss = field(default_factory=PolicyLoss)
    kl_penalty: float = 0.0
    reply_limit: int = 256
    ranks_tokens: bool = False  # by entropy, among those of all rollouts

    def examples(self, groups: Sequence[Group]) -> list[Example]:
        counted = self._credited(groups)
        moving = [one for one in counted if not is_zero(one.advantage)]
        needs_all = self.kl_penalty or self.ranks_tokens or not self.policy.needs_advantage
        return self._weighed(counted if moving and needs_all else moving, counted)

    def discards(self, rollout: Rollout) -> bool:
        return self.mask_truncated and rollout.truncated and rollout.reward is not None

    def is_flat(self, group: Group) -> bool:
        """Whether its rewards, cut-off replies included, leave nothing to learn from."""
        return all(map(is_zero, self.credit.advantages([[one for one in group if one.reward]])))

    def loss(self, targets: "Targets") -> "Tensor":
        losses = self._pursuit(targets)
        if targets.kept is not None:
            losses = losses * targets.kept
        if self.kl_penalty:
            losses = losses + self.kl_penalty * targets.drift
        return losses * targets.weights

    def _pursuit(self, targets: "Targets") -> "Tensor":
        return self.policy.of(targets)

    def _credited(self, groups: Sequence[Group]) -> list[Example]:
        """The scored rollouts, with their advantages."""
        scored = [[one for one in g if one.reward and not self.discards(one)] for g in groups]
        rollouts = [rollout for group in scored for rollout in group]
        pairs = zip(rollouts, self.credit.advantages(scored), strict=True)
        return [Example(rollout, advantage) for rollout, advantage in pairs if rollout.turns]

    def _weighed(self, trained: list[Example], counted: list[Example]) -> list[Example]:
        """The learner divides by the trained tokens. Weights put the loss's own in their place."""
        trained_tokens, tokens = (
            sum(one.rollout.reply_tokens for one in some) for some in (trained, counted)
        )

        def weight(rollout: Rollout) -> float:
            denominators = {
                "signal": trained_tokens,
                "tokens": tokens,
                "rollouts": len(counted) * rollout.reply_tokens,
                "limit": len(counted) * self.reply_limit,
            }
            return trained_tokens / denominators[self.policy.denominator]

        return [replace(one, weight=weight(one.rollout)) for one in trained]
