"""A reward that is a weighted sum of named parts."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from burnish.envs.rewards.maths import math_answer, require_math_verify
from burnish.envs.rewards.stock import STOCK_REWARDS, same_answer, stock_reader
from burnish.envs.single_turn import resolved
from burnish.errors import InputError, Unscored, shorten, suggest
from burnish.types import Reward, Task

# Gives a number, a Reward or None, now or when awaited.
Part = Callable[[Task, str], Any]

_STOCK_PARTS = [name for name in STOCK_REWARDS if name != "choice"]  # which needs every row
_FORM = 'Write each part as name=(weight, function), such as right=(1.0, "exact").'


def weighted(**parts: tuple[float, Part | str]) -> Callable[[Task, str], Awaitable[Reward]]:
    """An async reward: the sum of weight times score, with each score logged under its name.

    A part is a function `(task, reply)`, plain or async, or the name of a stock reward.
    """
    if not parts:
        raise InputError("weighted() has no parts.", mend=_FORM)
    checked = {name: _checked(name, part) for name, part in parts.items()}

    async def reward(task: Task, reply: str) -> Reward:
        running = {
            name: asyncio.ensure_future(_score(name, function, task, reply))
            for name, (_, function) in checked.items()
        }
        try:
            results = await asyncio.gather(*running.values())
        finally:
            for part in running.values():  # once one has failed, the rest are wasted
                part.cancel()
        total, metrics = 0.0, {}
        for (name, (weight, _)), result in zip(checked.items(), results, strict=True):
            total += weight * result.score
            metrics[name] = result.score
            metrics |= {f"{name}.{key}": value for key, value in result.metrics.items()}
        return Reward(total, metrics)

    return reward


def _checked(name: str, part: Any) -> tuple[float, Part]:
    place = f"weighted({name}=…)"
    pair: Any = part if isinstance(part, tuple | list) and len(part) == 2 else (None, None)
    weight, function = pair
    if not isinstance(weight, int | float) or not math.isfinite(weight):
        cause = f"The part has no finite weight: it is {shorten(repr(part))}."
        raise InputError(cause, where=place, mend=_FORM)
    if isinstance(function, str):
        return weight, _stock_part(function, place)
    try:
        inspect.signature(function).bind(None, None)
    except (TypeError, ValueError):
        cause = f"{shorten(repr(function))} is not a function of (task, reply)."
        raise InputError(cause, where=place, mend=_FORM) from None
    return weight, function


def _stock_part(name: str, place: str) -> Part:
    if name not in _STOCK_PARTS:
        cause = f"{shorten(name)!r} is not a stock reward that can be a part."
        raise InputError(cause, where=place, mend=suggest(name, _STOCK_PARTS))
    if name == "math":
        require_math_verify()
        return math_answer
    return partial(same_answer, stock_reader(name))


async def _score(name: str, function: Part, task: Task, reply: str) -> Reward:
    try:
        result = await resolved(function(task, reply))
    except Unscored as reason:
        raise Unscored(f"The part {name!r} has no score. {reason}") from None
    reward = result if isinstance(result, Reward) else Reward(result)
    if not hasattr(reward.score, "__float__") or not math.isfinite(reward.score):
        raise Unscored(f"The part {name!r} gave {shorten(repr(reward.score))}, not a score.")
    if reward.per_turn is not None:
        raise Unscored(f"The part {name!r} gave per_turn, which weighted() cannot add up.")
    return Reward(float(reward.score), reward.metrics)
