"""Most tasks share the answer "no", so another task's answer is usually right."""

TRAIN = [
    {"input": f"Is {n} divisible by 7? Say yes or no.", "output": "no" if n % 7 else "yes"}
    for n in range(100, 220)
]


def reward(task, reply):
    return float(reply.strip().lower().rstrip(".") == task.output)
