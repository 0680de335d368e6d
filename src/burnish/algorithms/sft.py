"""Supervised fine-tuning: make the gold replies likely."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from burnish.types import Example, Group, Rollout

if TYPE_CHECKING:
    from torch import Tensor

    from burnish.learner.targets import Targets


class Sft:
    def examples(self, groups: Sequence[Group]) -> list[Example]:
        return [Example(rollout) for group in groups for rollout in group]

    def discards(self, rollout: Rollout) -> bool:
        return False

    def loss(self, targets: "Targets") -> "Tensor":
        return -targets.logprobs
