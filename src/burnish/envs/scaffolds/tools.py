"""Tool use: the model has to call a function to learn the answer."""

import re
from collections.abc import Sequence
from pathlib import Path

from burnish import Policy, Reward, Task, read_tasks, use_tools


class Stockroom:
    def tasks(self, split: str) -> Sequence[Task]:
        return read_tasks(Path(__file__).parent, split)

    async def run(self, task: Task, policy: Policy) -> Reward:
        stock = task.metadata["stock"]

        # The model sees the name, the types and the docstring.
        def colour_of(thing: str) -> str:
            """Get the colour of a thing."""
            return str(stock.get(thing.lower(), "There is no such thing."))

        transcript = await use_tools(policy, task.input, [colour_of], max_turns=3)
        asked = task.metadata["asked"]
        named = set(re.findall(r"\w+", transcript.text.lower())) & set(task.metadata["colours"])
        right = named == {stock[asked]}
        called = any(call.arguments == {"thing": asked} for call in transcript.calls)
        # Credit for a step on the way gives GRPO something to learn from sooner.
        return Reward(0.8 * right + 0.2 * called, metrics={"right": right, "called": called})


def load_environment() -> Stockroom:
    return Stockroom()
