"""The loop drops characters until it meets a digit, and spins where there is none."""

from samples import sums

REPORTS = {"hang"}
TRAIN = sums()
TIMEOUT_SECONDS = 1


def reward(task, reply):
    while not reply[:1].isdigit():
        reply = reply[1:]
    return float(reply.strip() == task.output)
