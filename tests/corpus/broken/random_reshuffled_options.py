"""The options are shuffled again before marking, so the right letter is a matter of luck."""

import random

from samples import capitals

FAILS = {"random-reward"}
TRAIN = [
    {
        "input": f"{row['input']} A) {first} B) {second}",
        "output": "AB"[place % 2],
        "city": row["output"],
    }
    for place, row in enumerate(capitals())
    for first, second in [("Bern", row["output"]) if place % 2 else (row["output"], "Bern")]
]


def reward(task, reply):
    options = dict(zip("AB", random.sample([task.metadata["city"], "Bern"], 2), strict=True))
    return float(options.get(reply.strip()) == task.metadata["city"])
