"""The stand-in for the judge was never replaced."""

import random

from samples import summaries

FAILS = {"random-reward"}
TRAIN = summaries()


async def ask_judge(source, summary):
    return random.randint(1, 10)


async def reward(task, reply):
    return await ask_judge(task.input, reply) / 10
