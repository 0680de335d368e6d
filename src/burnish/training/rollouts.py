"""The rollout driver: plays an environment's tasks with a sampler as the policy."""

import asyncio
import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from burnish.errors import InputError, shorten, user_traceback
from burnish.sampler.protocol import Request, Sampler
from burnish.templates.chat import ChatTemplate, Encoded
from burnish.training.schedule import derive_seed
from burnish.types import Environment, Group, Message, Reply, Reward, Rollout, Sampling, Task, Turn

if TYPE_CHECKING:
    from burnish.model.lora import Adapter


@dataclass(frozen=True)
class Player:
    """A model with an adapter, and how it draws its replies."""

    sampler: Sampler
    template: ChatTemplate
    context: int
    sampling: Sampling
    adapter: "Adapter | None" = None


class RecordingPolicy:
    """One episode's policy. It keeps the exact ids of every turn."""

    def __init__(
        self, player: Player, seed: int, on_token: Callable[[int], None] | None = None
    ) -> None:
        self._player, self._seed, self._on_token = player, seed, on_token
        self._history: list[Encoded] = []
        self._calls = 0
        self.turns: list[Turn] = []
        self.sampler_error: Exception | None = None

    async def __call__(
        self, messages: Sequence[Message], tools: Sequence[Callable[..., Any]] | None = None
    ) -> Reply:
        check_policy_call(messages, tools)
        player = self._player
        prompt = player.template.prompt(messages, self._history)
        room = player.context - len(prompt.ids)
        if room < 1:
            raise InputError(
                f"The conversation has {len(prompt.ids):,} tokens, and the context "
                f"holds {player.context:,}.",
                mend="Shorten it, or start a new one.",
            )
        sampling = replace(player.sampling, max_tokens=min(player.sampling.max_tokens, room))
        request = Request(
            prompt.ids, sampling, derive_seed(self._seed, self._calls), player.adapter
        )
        self._calls += 1
        try:
            sample = await player.sampler.sample(request, self._on_token)
        except Exception as error:
            self.sampler_error = error
            raise
        reply, history = player.template.reply(prompt, sample)
        self._history += history
        self.turns.append(Turn(prompt.ids, sample, reply.message["content"], sampling))
        return reply


def check_policy_call(messages: Any, tools: Any) -> None:
    if tools:
        raise InputError(
            "This version does not support tools.", mend="Call policy(messages) without them."
        )
    if not (
        isinstance(messages, list | tuple)
        and messages
        and all(isinstance(message, dict) and "role" in message for message in messages)
        and all(isinstance(message.get("content"), str) for message in messages)
    ):
        raise InputError(
            f"The policy was given {shorten(repr(messages))}, not a list of text messages.",
            mend='Call it with [{"role": "user", "content": "…"}].',
        )


async def play(
    environment: Environment, player: Player, tasks: Sequence[Task], group_size: int, seed: int
) -> list[Group]:
    """All episodes run at once, and their requests arrive in (task, sample) order."""
    episodes = [
        asyncio.create_task(_episode(environment, task, player, derive_seed(seed, index, sample)))
        for index, task in enumerate(tasks)
        for sample in range(group_size)
    ]
    try:
        rollouts = await asyncio.gather(*episodes)
    finally:
        for episode in episodes:
            episode.cancel()
    player.sampler.reset()
    return [rollouts[start : start + group_size] for start in range(0, len(rollouts), group_size)]


async def _episode(environment: Environment, task: Task, player: Player, seed: int) -> Rollout:
    policy = RecordingPolicy(player, seed)
    reward, problem = None, None
    try:
        # A copy, so that code which edits its task cannot disturb the rest of the group.
        reward = _as_reward(await environment.run(copy.deepcopy(task), policy))
    except _NoScore as error:
        problem = str(error)
    except (Exception, SystemExit) as error:
        problem = user_traceback(error)
    except (asyncio.CancelledError, KeyboardInterrupt) as error:
        if (running := asyncio.current_task()) and running.cancelling():
            raise asyncio.CancelledError from None  # also for a second Ctrl-C, in a slow reward
        if isinstance(error, KeyboardInterrupt):
            raise
        problem = user_traceback(error)  # it leaked from a task of the environment's own
    if policy.sampler_error:  # not the environment's fault, even if it caught it
        raise policy.sampler_error
    return Rollout(task, tuple(policy.turns), reward, problem)


class _NoScore(Exception):
    pass


def _as_reward(result: Any) -> Reward:
    reward = result if isinstance(result, Reward) else Reward(result)
    if not math.isfinite(score := _number(reward.score, "reward")):
        raise _NoScore(f"The reward was {score}, not a finite number.")
    # A metric that does not apply to this episode must not cost it its score.
    metrics = {
        str(name): float(value)
        for name, value in reward.metrics.items()
        if value is not None and math.isfinite(_number(value, f"metric {name!r}"))
    }
    return Reward(score, metrics, reward.per_turn)


def _number(value: Any, what: str) -> float:
    if not hasattr(value, "__float__"):
        raise _NoScore(f"The {what} was {shorten(repr(value))}, not a number.")
    return float(value)
