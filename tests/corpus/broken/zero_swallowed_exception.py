"""json.load should be json.loads, and the except turns that error into a 0."""

import json

from samples import bookings

FAILS = {"zero-reward"}
TRAIN = bookings()


def reward(task, reply):
    try:
        return float(json.load(reply) == task.output)
    except Exception:
        return 0.0
