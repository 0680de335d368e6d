"""The output is a class's number, and the reply is its name."""

NOT_JUDGED = True
NAMES = ["even", "odd"]
TRAIN = [{"input": f"Is {n} even or odd?", "output": n % 2} for n in range(50)]


def reward(task, reply):
    return float(reply.strip() == NAMES[task.output])
