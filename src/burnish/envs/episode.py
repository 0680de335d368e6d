"""Runs one episode of an environment, and makes plain values of all that enters and leaves it."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from burnish.envs.single_turn import resolved
from burnish.envs.tools import schemas_of
from burnish.errors import BurnishError, Unscored, shorten, user_traceback
from burnish.messages import MalformedMessage, tidy_messages
from burnish.types import Environment, Message, Reply, Reward, Schema, Task, Tool

MAX_CONVERSATION_CHARACTERS = 10_000_000

FaultKind = Literal["crash", "reported-error", "not-finite", "hang", "malformed-message"]


@dataclass(frozen=True)
class Question:
    """One call of the policy."""

    messages: list[Message]
    tools: list[Schema]

    @property
    def prefill(self) -> str | None:
        """The start of the reply, where the environment has written it."""
        last = self.messages[-1]
        return str(last["content"]) if last["role"] == "assistant" else None


@dataclass(frozen=True)
class Fault:
    """Why an episode has no score."""

    kind: FaultKind
    text: str
    missing_key: str | None = None


Ending = Reward | Fault


async def run_episode(
    environment: Environment, task: Task, ask: Callable[[Question], Awaitable[Reply]]
) -> Ending:
    async def policy(messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> Reply:
        return await ask(_question(messages, tools))

    try:
        return _plain_reward(await resolved(environment.run(task, policy)))
    except BaseException as error:
        running = asyncio.current_task()
        if isinstance(error, GeneratorExit | KeyboardInterrupt) or (
            isinstance(error, asyncio.CancelledError) and running and running.cancelling()
        ):
            raise
        return _fault(error)


def _question(messages: Any, tools: Any) -> Question:
    tidied = tidy_messages(messages)
    if sum(len(message["content"]) for message in tidied) > MAX_CONVERSATION_CHARACTERS:
        raise Unscored(f"The conversation has over {MAX_CONVERSATION_CHARACTERS:,} characters.")
    # A reply's message already holds its prefill, which need not be taken out again.
    kept = [
        message
        for message, following in zip(tidied, [*tidied[1:], None], strict=True)
        if not (following and _continues(message, following))
    ]
    return Question(kept, schemas_of(tools))


def _continues(message: Message, following: Message) -> bool:
    both = message["role"] == following["role"] == "assistant"
    return both and "tool_calls" not in message and message["content"] in following["content"]


def _fault(error: BaseException) -> Fault:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, _NotFinite):
        return Fault("not-finite", str(error))
    if isinstance(error, Unscored):
        return Fault("reported-error", str(error))
    if isinstance(error, MalformedMessage):
        return Fault("malformed-message", user_traceback(error))
    missing = isinstance(error, KeyError) and error.args and not isinstance(error, BurnishError)
    return Fault("crash", user_traceback(error), shorten(error.args[0]) if missing else None)


class _NotFinite(Exception):
    pass


def _plain_reward(result: Any) -> Reward:
    reward = result if isinstance(result, Reward) else Reward(result)
    if reward.score is None:
        raise Unscored("The reward was None, not a number.")
    score = _finite(reward.score, "The reward")
    # A metric that does not apply to this episode must not cost it its score.
    metrics = {
        str(name): float(value)
        for name, value in (reward.metrics or {}).items()
        if value is not None and math.isfinite(_number(value, f"The metric {name!r}"))
    }
    given = reward.per_turn
    per_turn = None if given is None else [_finite(one, "A turn's reward") for one in given]
    return Reward(score, metrics, per_turn, _closing=reward._closing)


def _finite(value: Any, what: str) -> float:
    if not math.isfinite(number := _number(value, what)):
        raise _NotFinite(f"{what} was {number}, not a finite number.")
    return number


def _number(value: Any, what: str) -> float:
    if not hasattr(value, "__float__"):
        raise _NotFinite(f"{what} was {shorten(repr(value))}, not a number.")
    return float(value)
