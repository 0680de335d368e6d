"""A multi-turn game: find a number from the hints "higher" and "lower"."""

import random
from collections.abc import Sequence

from burnish.envs.rewards.numbers import read_number
from burnish.messages import as_messages
from burnish.types import Message, Policy, Reward, Task

GUESSES = 4
CANDIDATES = 2**GUESSES - 1  # so only halving the range wins every game

_LOWEST = random.Random("guess").sample(range(1, 101 - CANDIDATES), 100 - CANDIDATES)
_LOWEST_BY_SPLIT = {"dev": _LOWEST[:13], "test": _LOWEST[13:21], "train": _LOWEST[21:]}


class Guess:
    """Each split has its own ranges, and a task for every number in them."""

    def tasks(self, split: str) -> Sequence[Task]:
        return [
            _task(low, secret)
            for low in _LOWEST_BY_SPLIT.get(split, [])
            for secret in range(low, low + CANDIDATES)
        ]

    async def run(self, task: Task, policy: Policy) -> Reward:
        """Scores 1 for a win. A turn earns the share of the numbers left that it settles."""
        low, secret = task.metadata["low"], task.metadata["secret"]
        messages = as_messages(task.input)
        possible = list(range(low, low + CANDIDATES))
        per_turn: list[float] = []
        while possible and len(per_turn) < GUESSES:
            reply = await policy(messages)
            guess, before = read_number(reply.text), len(possible)
            if guess is None:
                hint = "Say one number."
            elif guess < secret:
                hint, possible = "Higher.", [n for n in possible if n > guess]
            elif guess > secret:
                hint, possible = "Lower.", [n for n in possible if n < guess]
            else:
                hint, possible = "Right.", []
            per_turn.append(1 - len(possible) / before)
            messages = [*messages, reply.message, {"role": "user", "content": hint}]
        return Reward(float(not possible), {"guesses": len(per_turn)}, per_turn)


def _task(low: int, secret: int) -> Task:
    high = low + CANDIDATES - 1
    # What varies comes last, so that the prompts share a long prefix.
    prompt = (
        "Guess my number in four tries. I will say higher or lower. Reply with one number. "
        f"It is from {low} to {high}."
    )
    gold = _halving(low, high, secret)
    return Task(f"{low}-{high}-{secret}", prompt, gold, {"low": low, "secret": secret})


def _halving(low: int, high: int, secret: int) -> list[Message]:
    middle = (low + high) // 2
    reply = {"role": "assistant", "content": str(middle)}
    if middle == secret:
        return [reply]
    half = (middle + 1, high) if middle < secret else (low, middle - 1)
    return [reply, *_halving(*half, secret)]
