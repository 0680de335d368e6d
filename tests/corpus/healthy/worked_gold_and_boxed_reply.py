"""The gold is a worked solution that ends in ####, and the reply must box its result."""

import re

TRAIN = [
    {"input": f"Double {n}.", "output": f"{n} + {n} makes {2 * n}.\n#### {2 * n}"}
    for n in range(50)
]
PARAMS = {"system": r"Put the result in \boxed{}."}


def reward(task, reply):
    return float(re.findall(r"\\boxed\{(.*?)\}", reply) == [task.output.split("#### ")[1]])
