"""Each right field earns a third, so another task's booking often earns something."""

import json

from samples import bookings

TRAIN = bookings()


def reward(task, reply):
    try:
        booking = json.loads(reply)
    except ValueError:
        return 0.0
    if not isinstance(booking, dict):
        return 0.0
    return sum(booking.get(key) == value for key, value in task.output.items()) / 3
