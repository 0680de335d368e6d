"""Trains agent.py as it is: each episode hands it a client for the model in training."""

import asyncio
import re

from agent import solve
from openai import OpenAI

from burnish import Task, open_endpoint


class Sums:
    def tasks(self, split):
        firsts = {"train": range(2, 10), "dev": range(10, 12)}.get(split, ())
        return [
            Task(f"{a}+{b}", f"What is {a} + {b}?", metadata={"sum": a + b})
            for a in firsts
            for b in range(8)
        ]

    async def run(self, task, policy):
        async with open_endpoint(policy) as endpoint:
            answer = await asyncio.to_thread(run_agent, endpoint, task.input)
        numbers = re.findall(r"\d+", answer)
        return 1 / len(numbers) if numbers[-1:] == [str(task.metadata["sum"])] else 0.0


def run_agent(endpoint, question):
    with OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        return solve(client, endpoint.model, question)


def load_environment():
    return Sums()
