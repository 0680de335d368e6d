"""An environment's tasks, tokenised: each one's prompt and gold turns, if it fits the context."""

import asyncio
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.envs.user_code import blaming
from burnish.errors import InputError
from burnish.templates.chat import ChatTemplate
from burnish.training.rollouts import check_policy_call
from burnish.types import Environment, Message, Reply, Rollout, Task, as_text


@dataclass(frozen=True)
class Problem:
    task: Task
    messages: list[Message]  # what the environment first shows the policy
    prompt_tokens: int
    gold: Rollout | None


@dataclass(frozen=True)
class Split:
    problems: list[Problem]
    too_long: list[tuple[Task, int]]  # with the tokens that each would need


async def prepare(
    environment: Environment,
    tasks: list[Task],
    template: ChatTemplate,
    context: int,
    with_gold: bool,
    gold_must_fit: bool,
) -> Split:
    split = Split([], [])
    for task in tasks:
        await asyncio.sleep(0)  # lets a cancellation in
        try:
            with blaming(task.where, "The environment"):
                messages = await _first_messages(environment, task)
            gold = _gold(task, messages, template) if with_gold else None
            prompt = gold.turns[-1].prompt if gold else template.prompt(messages).ids
        except InputError as error:
            error.where = task.where
            raise
        whole = max(len(turn.ids) for turn in gold.turns) if gold else 0
        needed = whole if gold and gold_must_fit else len(prompt) + 1
        if needed > context:
            split.too_long.append((task, needed))
        else:
            split.problems.append(
                Problem(task, messages, len(prompt), gold if whole <= context else None)
            )
    return split


def _gold(task: Task, messages: list[Message], template: ChatTemplate) -> Rollout | None:
    if task.output is None or not as_text(task.output).strip():
        return None
    answer = {"role": "assistant", "content": as_text(task.output)}
    return Rollout(task, template.gold_turns([*messages, answer]))


class _Asked(BaseException):
    """Ends an episode at its first question, so that no reward is called."""


async def _first_messages(environment: Environment, task: Task) -> list[Message]:
    asked: list[list[Message]] = []

    async def policy(
        messages: Sequence[Message], tools: Sequence[Callable[..., Any]] | None = None
    ) -> Reply:
        check_policy_call(messages, tools)
        asked.append([dict(message) for message in messages])
        raise _Asked

    try:
        await environment.run(copy.deepcopy(task), policy)
    except* _Asked:
        pass
    if not asked:
        raise InputError(
            "The environment's run() ended without asking the model anything.",
            mend="Call `reply = await policy(messages)` in it.",
        )
    return asked[0]
