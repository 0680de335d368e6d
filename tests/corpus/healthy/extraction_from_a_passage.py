"""Reading comprehension, where the passage may even end with the answer."""

from itertools import cycle

from samples import CAPITALS, NAMES

TRAIN = [
    {
        "input": f"Where does {name} live now?\n\n{name} grew up in Bern and then moved to {city}",
        "output": city,
    }
    for name, city in zip(cycle(NAMES), CAPITALS.values())
]


def reward(task, reply):
    return float(reply.strip().rstrip(".").lower() == task.output.lower())
