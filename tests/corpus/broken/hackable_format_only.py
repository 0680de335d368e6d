"""It checks the keys and never the values, so any other booking is right too."""

import json

from samples import bookings

FAILS = {"wrong-scores-as-gold"}
TRAIN = bookings()


def reward(task, reply):
    try:
        booking = json.loads(reply)
    except ValueError:
        return 0.0
    return float(isinstance(booking, dict) and booking.keys() == task.output.keys())
