"""Nothing ever starts the grader that would answer the queue."""

import asyncio

from samples import capitals

FAILS = {"hang"}
TRAIN = capitals()
TIMEOUT_SECONDS = 1
requests = asyncio.Queue()


async def grader():
    while True:
        task, reply, answer = await requests.get()
        answer.set_result(float(reply.strip() == task.output))


async def reward(task, reply):
    answer = asyncio.get_running_loop().create_future()
    await requests.put((task, reply, answer))
    return await answer
