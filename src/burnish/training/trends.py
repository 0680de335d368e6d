"""Signs that a run which is still moving has gone wrong. They warn, and never stop it."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

from burnish.config.schema import TrainConfig
from burnish.runs.folder import Record
from burnish.training.health import is_lost
from burnish.training.verdict import Comparison, Outcome

WINDOW = 5  # steps
COLLAPSED_SHARE, COLLAPSED_NATS = 0.1, 0.1
_CLEAR_RISE = 3  # standard errors
_SHARE_THAT_CARRIES_OVER = 0.25


def entropy_collapse(history: Sequence[Record]) -> str | None:
    values = _series(history, "entropy")
    if len(values) < 2 * WINDOW:
        return None
    first, last = fmean(values[:WINDOW]), fmean(values[-WINDOW:])
    if last >= min(COLLAPSED_SHARE * first, COLLAPSED_NATS):
        return None
    return (
        f"Entropy has collapsed, from {first:.2f} to {last:.2f} by step {len(history)}: replies to "
        "a task hardly differ, so little more will be learned. If they are not right yet, lower "
        "train.learning_rate."
    )


def mostly_cut_off(history: Sequence[Record], train: TrainConfig) -> str | None:
    recent = history[-WINDOW:]
    cut, episodes = (sum(_series(recent, count)) for count in ("truncated", "episodes"))
    meant = train.min_completion_tokens == train.max_completion_tokens
    if meant or 2 * cut <= episodes:
        return None
    return (
        f"Most replies are cut off: {cut / episodes:.0%} around step {len(history)}. Raise "
        "train.max_completion_tokens, or reward replies that end."
    )


def lost_steps(history: Sequence[Record]) -> str | None:
    if not (lost := sum(map(is_lost, history))):
        return None
    return f"In {lost:,} of {len(history):,} steps, most episodes could not be scored."


def reward_without_gain(
    history: Sequence[Record], base: Sequence[Outcome], tuned: Sequence[Outcome]
) -> str | None:
    rewards = _series(history, "reward")
    window = max(WINDOW, len(rewards) // 5)
    held_out = Comparison(base, tuned, "score")
    if len(rewards) < 2 * window or held_out.difference is None or held_out.verdict == "better":
        return None
    first, last = rewards[:window], rewards[-window:]
    rise, noise = fmean(last) - fmean(first), math.sqrt((variance(first) + variance(last)) / window)
    if rise <= _CLEAR_RISE * noise or held_out.difference > _SHARE_THAT_CARRIES_OVER * rise:
        return None
    return (
        f"The training reward rose from {fmean(first):.3g} to {fmean(last):.3g} by step "
        f"{len(history)}, but the held-out score did not ({held_out.base:.3g} to "
        f"{held_out.tuned:.3g}). The model may be memorising its tasks or exploiting the reward, "
        "or it only samples more often what it already chose greedily. Read its best rollouts."
    )


def _series(history: Sequence[Record], name: str) -> list[float]:
    return [metrics[name] for metrics in history if metrics.get(name) is not None]
