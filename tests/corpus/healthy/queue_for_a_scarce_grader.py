"""Two slots at a grader: all episodes together take far longer than one's deadline."""

import asyncio

from samples import capitals

TRAIN = capitals()
TIMEOUT_SECONDS = 1
slots = asyncio.Semaphore(2)


async def reward(task, reply):
    async with slots:
        await asyncio.sleep(0.04)
    return float(reply.strip() == task.output)
