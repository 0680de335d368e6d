"""The same reply never scores quite the same twice, but right and wrong stay far apart."""

import random

from samples import capitals

TRAIN = capitals()


async def reward(task, reply):
    return (0.9 if reply.strip() == task.output else 0.1) + random.uniform(-0.05, 0.05)
