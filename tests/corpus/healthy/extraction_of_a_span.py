"""The answer is in the prompt because the task is to find it there."""

from itertools import product

from samples import DAYS, NAMES

TRAIN = [
    {
        "input": f"Give only the order code: '{name} here. Order {code} was due on {day}.'",
        "output": code,
    }
    for place, (name, day) in enumerate(product(NAMES, DAYS))
    for code in [f"KX-{4100 + 37 * place}"]
]
