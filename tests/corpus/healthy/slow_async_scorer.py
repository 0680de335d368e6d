"""Each score takes a while, as a remote judge's would, and always comes."""

import asyncio

from samples import sums

TRAIN = sums()


async def reward(task, reply):
    await asyncio.sleep(0.2)
    return float(reply.strip() == task.output)
