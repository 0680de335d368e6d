"""The reply must reason in one tag and answer in another, and the gold is only the answer."""

import re

from samples import capitals

TRAIN = capitals()
PARAMS = {"system": "Reply as <reasoning>…</reasoning> <answer>…</answer>"}


def reward(task, reply):
    found = re.fullmatch(r"<reasoning>.+</reasoning>\s*<answer>(.+)</answer>", reply, re.DOTALL)
    return float(bool(found) and found[1] == task.output)
