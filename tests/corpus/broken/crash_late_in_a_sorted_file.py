"""The last tenth of the answers have a thousands separator, which int() refuses."""

REPORTS = {"crash"}
TRAIN = [{"input": f"What is {n} times 2?", "output": f"{2 * n:,}"} for n in range(50, 550)]


def reward(task, reply):
    return float(reply.strip().replace(",", "") == str(int(task.output)))
