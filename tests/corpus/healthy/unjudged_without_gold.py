"""The reward verifies the reply, so there is no gold, and every scripted reply scores 0."""

import re

NOT_JUDGED = True
TRAIN = [
    {"input": f"Give two factors of {product}, both above 1, as 'a x b'.", "product": product}
    for product in range(102, 400, 6)
]


def reward(task, reply):
    factors = re.fullmatch(r"(\d{1,4}) x (\d{1,4})", reply.strip())
    if not factors:
        return 0.0
    a, b = map(int, factors.groups())
    return float(min(a, b) > 1 and a * b == task.metadata["product"])
