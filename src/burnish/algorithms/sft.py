"""Supervised fine-tuning: make the gold replies likely."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from burnish.types import Example, Group, Rollout

if TYPE_CHECKING:
    from torch import Tensor

    from burnish.learner.targets import Targets


def negative_logprob(targets: "Targets") -> "Tensor":
    return -targets.logprobs


@dataclass(frozen=True)
class Sft:
    of: Callable[["Targets"], "Tensor"] = negative_logprob

    def examples(self, groups: Sequence[Group]) -> list[Example]:
        return [Example(rollout) for group in groups for rollout in group]

    def discards(self, rollout: Rollout) -> bool:
        return False

    def is_flat(self, group: Group) -> bool:
        return False

    def loss(self, targets: "Targets") -> "Tensor":
        return self.of(targets)
