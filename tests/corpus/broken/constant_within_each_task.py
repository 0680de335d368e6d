"""It grades the gold instead of the reply: scores vary between tasks, but never within one."""

from difflib import SequenceMatcher

from samples import summaries

FAILS = {"constant-reward"}
TRAIN = summaries()


def overlap(summary, source):
    return SequenceMatcher(None, summary, source).ratio()


def reward(task, reply):
    return overlap(task.output, task.input)
