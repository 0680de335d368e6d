"""Runs one episode of an environment, and makes plain values of all that enters and leaves it."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from burnish.envs.sandboxes.protocol import SandboxError
from burnish.envs.single_turn import resolved
from burnish.envs.task_images import with_task_images
from burnish.envs.tools import schemas_of
from burnish.errors import BurnishError, Unscored, shorten, user_traceback
from burnish.images.files import BadImage
from burnish.messages import MalformedMessage, prefill_of, tidy_messages
from burnish.types import Environment, Message, Reply, Reward, Schema, Task, Tool

MAX_CONVERSATION_CHARACTERS = 10_000_000

FaultKind = Literal["crash", "reported-error", "not-finite", "hang", "malformed-message", "sandbox"]


@dataclass(frozen=True)
class Question:
    """One call of the policy."""

    messages: list[Message]
    tools: list[Schema]
    # If any, it is to be declined unless a whole reply and this many more would fit the context.
    spare_tokens: int = 0

    @property
    def prefill(self) -> str | None:
        """The start of the reply, where the environment has written it."""
        return prefill_of(self.messages)


@dataclass(frozen=True)
class Fault:
    """Why an episode has no score."""

    kind: FaultKind
    text: str
    missing_key: str | None = None


Ending = Reward | Fault
NO_ANSWER = Fault("reported-error", "The row has no answer to score against.")


async def run_episode(
    environment: Environment, task: Task, ask: Callable[[Question], Awaitable[Reply]]
) -> Ending:
    continued: list[tuple[str, Reply]] = []  # each prefill, and the reply that it began

    async def policy(
        messages: Sequence[Message], tools: Sequence[Tool] | None = None, _spare_tokens: int = 0
    ) -> Reply:
        shown = with_task_images(_checked(messages), task)
        question = Question(_joined(shown, continued), schemas_of(tools), _spare_tokens)
        reply = await ask(question)
        if question.prefill is not None:
            continued.append((question.prefill, reply))
        return reply

    try:
        return _plain_reward(await resolved(environment.run(task, policy)))
    except BaseException as error:
        running = asyncio.current_task()
        if isinstance(error, GeneratorExit | KeyboardInterrupt) or (
            isinstance(error, asyncio.CancelledError) and running and running.cancelling()
        ):
            raise
        return _fault(error)


def _checked(messages: Any) -> list[Message]:
    tidied = tidy_messages(messages)
    if sum(len(message["content"]) for message in tidied) > MAX_CONVERSATION_CHARACTERS:
        raise Unscored(f"The conversation has over {MAX_CONVERSATION_CHARACTERS:,} characters.")
    return tidied


def _joined(messages: list[Message], continued: list[tuple[str, Reply]]) -> list[Message]:
    """A prefill that was left in the conversation becomes one message with its reply."""
    joined: list[Message] = []
    for message in messages:
        prefill = prefill_of(joined) if joined and message["role"] == "assistant" else None
        for begun, reply in continued:
            if begun == prefill and message["content"] in (reply.message["content"], reply.text):
                joined[-1] = message | {"content": reply.message["content"]}
                break
        else:
            joined.append(message)
    return joined


def _fault(error: BaseException) -> Fault:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, _NotFinite):
        return Fault("not-finite", str(error))
    if isinstance(error, SandboxError):
        return Fault("sandbox", str(error))
    if isinstance(error, Unscored):
        return Fault("reported-error", str(error))
    if isinstance(error, MalformedMessage | BadImage):
        return Fault("malformed-message", user_traceback(error))
    if "'coroutine' object" in str(error):
        error.add_note("An await is missing. run() is `async def`, and calls `await policy(…)`.")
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
