"""What the loop asks of an algorithm."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from burnish.types import Example, Group, Rollout

if TYPE_CHECKING:
    from torch import Tensor

    from burnish.learner.targets import Targets


class Algorithm(Protocol):
    def examples(self, groups: Sequence[Group]) -> list[Example]:
        """The rollouts worth training on. The rest cost no compute."""

    def discards(self, rollout: Rollout) -> bool:
        """Whether it is left out of its group although it has a score."""

    def is_flat(self, group: Group) -> bool:
        """Whether its rewards give no rollout an advantage."""

    def loss(self, targets: "Targets") -> "Tensor":
        """The loss of each target."""
