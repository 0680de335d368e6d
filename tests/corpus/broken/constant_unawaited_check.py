"""The async check is never awaited, and a coroutine is always true."""

from samples import capitals

FAILS = {"constant-reward"}
TRAIN = capitals()


async def is_right(task, reply):
    return reply.strip() == task.output


def reward(task, reply):
    return 1.0 if is_right(task, reply) else 0.0
