"""A reward that asks another model."""

import asyncio
import json
import math
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from burnish.envs.rewards.endpoint import Endpoint, Refused, TryAgain
from burnish.envs.rewards.verdicts import Question
from burnish.errors import InputError, Unscored, shorten
from burnish.types import Message, Task

FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0
_OWN_FIELDS = {"model", "messages", "stream"}
_jitter = random.SystemRandom()  # apart from the user's seeded generator, and from other workers'


def judge(
    rubric: str,
    *,
    model: str,
    base_url: str | None = None,
    api_key_env: str | None = None,
    scale: tuple[float, float] = (0, 10),
    options: Mapping[str, Any] | None = None,
    concurrency: int = 8,
    retries: int = 4,
    timeout: float = 30,
    deadline: float = 100,
) -> Callable[[Task, str | Sequence[Message]], Awaitable[float]]:
    """An async reward from 0 to 1: the score that `model` gives a reply by `rubric`.

    `base_url` is an OpenAI-style endpoint, by default OPENAI_BASE_URL. `api_key_env` names the
    variable that holds its key. `options` are added to each request. `timeout` is the seconds for
    one request, and `deadline` for all tries. Without a verdict, the episode is unscored.
    """
    _check_question(rubric, model, scale, options)
    _check_limits(concurrency, retries, timeout, deadline)
    endpoint = Endpoint.find(base_url, api_key_env)
    settings = {"model": model, "temperature": 0, **(options or {})}
    settings = {name: value for name, value in settings.items() if value is not None}

    @lru_cache(maxsize=1)
    def slots(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
        """A semaphore works in one loop only."""
        return asyncio.Semaphore(concurrency)

    async def ask(question: Question, end: float) -> float:
        loop, insist, tries = asyncio.get_running_loop(), False, 0
        while True:
            tries += 1
            request = {**settings, "messages": question.messages(insist)}
            try:
                verdict = await endpoint.complete(request, min(timeout, end - loop.time()))
                if (score := question.read(verdict)) is not None:
                    return score
                insist = True
                raise TryAgain(f"It gave no score on the scale: {endpoint.quote(verdict)}.")
            except TryAgain as failure:
                pause = max(failure.wait, _back_off(tries))
                if tries > retries:
                    raise Refused(f"{failure} That was try {tries}, the last.") from None
                if loop.time() + pause >= end:
                    raise Refused(f"{failure} Another try would pass the deadline.") from None
            await asyncio.sleep(pause)

    async def reward(task: Task, reply: str | Sequence[Message]) -> float:
        question = Question.about(task, reply, rubric, scale)
        loop = asyncio.get_running_loop()
        try:
            # The slot is kept through a pause, so that a busy server gets fewer requests.
            async with slots(loop):
                return await ask(question, loop.time() + deadline)
        except Refused as refusal:
            reason = str(refusal)  # and not the exception, whose context may hold the key
        raise Unscored(f"The judge {model!r} at {endpoint} gave no verdict. {reason}")

    return reward


def _back_off(tries: int) -> float:
    longest = min(FIRST_PAUSE_SECONDS * 2.0 ** min(tries - 1, 30), _LONGEST_PAUSE_SECONDS)
    return _jitter.uniform(longest / 2, longest)


def _check_question(rubric: Any, model: Any, scale: Any, options: Any) -> None:
    _require(isinstance(rubric, str) and rubric.strip(), "rubric", rubric, "text")
    _require(isinstance(model, str) and model.strip(), "model", model, "a name")
    pair = isinstance(scale, tuple | list) and len(scale) == 2 and all(map(_is_number, scale))
    _require(pair and scale[0] < scale[1], "scale", scale, "(worst, best), such as (1, 5)")
    try:
        usable = options is None or _OWN_FIELDS.isdisjoint(json.loads(json.dumps({**options})))
    except (TypeError, ValueError):
        usable = False
    _require(usable, "options", options, "a dict of JSON values, without model, messages or stream")


def _check_limits(concurrency: Any, retries: Any, timeout: Any, deadline: Any) -> None:
    for name, count, least in (("concurrency", concurrency, 1), ("retries", retries, 0)):
        _require(type(count) is int and count >= least, name, count, f"a whole number from {least}")
    for name, seconds in (("timeout", timeout), ("deadline", deadline)):
        _require(_is_number(seconds) and seconds > 0, name, seconds, "seconds, above 0")
    _require(timeout <= deadline, "timeout", timeout, f"at most the deadline of {deadline:g} s")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _require(holds: object, name: str, value: object, wanted: str) -> None:
    if not holds:
        cause = f"The judge's {name} cannot be {shorten(repr(value))}."
        raise InputError(cause, where="judge()", mend=f"It should be {wanted}.")
