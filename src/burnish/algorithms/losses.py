"""Policy-gradient losses: what each token costs, and what the sum is divided by."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

    from burnish.learner.targets import Targets

MAX_RATIO = 5.0
_MOST_MOVED, _RATIO_PENALTY = 0.2, 1e-3

# The tokens that have an advantage; all tokens; each rollout's, then the rollouts; or the
# rollouts times the limit of a reply.
Denominator = Literal["signal", "tokens", "rollouts", "limit"]


def cispo(targets: "Targets", cap: float = MAX_RATIO) -> "Tensor":
    """The policy gradient, with each token weighted by how much likelier it is than sampled."""
    ratio = (targets.logprobs.detach() - targets.recorded).exp().clamp(max=cap)
    return -ratio * targets.advantages * targets.logprobs


def clipped(targets: "Targets", low: float, high: float) -> "Tensor":
    return _pessimistic(targets.logprobs - targets.recorded, targets.advantages, low, high)


def gspo(targets: "Targets", low: float, high: float) -> "Tensor":
    """One ratio for each rollout. Its tokens share the value, and each has its own slope."""
    logprobs, rollouts = targets.logprobs, targets.rollouts
    moved = logprobs.detach() - targets.recorded
    means = moved.new_zeros(len(moved)).index_add(0, rollouts, moved)[rollouts]
    means /= rollouts.bincount()[rollouts]
    return _pessimistic(means + (logprobs - logprobs.detach()), targets.advantages, low, high)


def prime_rl(targets: "Targets") -> "Tensor":
    moved = targets.logprobs - targets.recorded
    gained = targets.logprobs.detach().exp() - targets.recorded.exp()
    keep = gained * targets.advantages.sign() <= _MOST_MOVED
    return -(keep * targets.advantages) * moved.exp() + _RATIO_PENALTY * moved**2


def _pessimistic(log_ratio: "Tensor", advantages: "Tensor", low: float, high: float) -> "Tensor":
    ratio = log_ratio.exp()
    return -(ratio * advantages).minimum(ratio.clamp(1 - low, 1 + high) * advantages)


@dataclass(frozen=True)
class PolicyLoss:
    of: Callable[["Targets"], "Tensor"] = cispo
    denominator: Denominator = "signal"
    needs_advantage: bool = True  # if so, a rollout without one is never computed


def policy_losses(low: float, high: float | None) -> dict[str, PolicyLoss]:
    by_token = partial(clipped, low=low, high=high or low)
    capped = partial(cispo, cap=high or MAX_RATIO)
    return {
        "reinforce": PolicyLoss(capped),
        "cispo": PolicyLoss(capped, "tokens"),
        "dapo": PolicyLoss(by_token, "tokens"),
        "grpo": PolicyLoss(by_token, "rollouts"),
        "dr_grpo": PolicyLoss(by_token, "limit"),
        "gspo": PolicyLoss(partial(gspo, low=low, high=high or low), "rollouts"),
        "prime_rl": PolicyLoss(prime_rl, "tokens", needs_advantage=False),
    }
