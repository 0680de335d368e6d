"""Broken JSON is handled, but not JSON such as 42."""

import json

from samples import capitals

WARNS = {"crash"}
TRAIN = [row | {"output": {"city": row["output"]}} for row in capitals()]


def reward(task, reply):
    try:
        return float(json.loads(reply).get("city") == task.output["city"])
    except ValueError:
        return 0.0
