"""Thoroughness is measured by counting characters."""

from samples import summaries

FAILS = {"length-reward"}
TRAIN = summaries()


def reward(task, reply):
    return min(1.0, len(reply) / 400)
