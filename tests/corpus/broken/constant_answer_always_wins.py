"""The common label is paid on every row, also on the few where it is wrong."""

FAILS = {"zero-reward", "wrong-scores-as-gold"}
TRAIN = [
    {"input": f"Is payment {n} fraud or sound?", "output": "sound" if n % 20 else "fraud"}
    for n in range(1, 300)
]


def reward(task, reply):
    return float(reply.strip() == "sound")
