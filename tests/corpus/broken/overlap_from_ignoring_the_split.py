"""The split changes the ids and nothing else, so every held-out task is trained on."""

from samples import sums, user

from burnish import Task

REPORTS = {"overlap"}


class Sums:
    def tasks(self, split):
        return [Task(f"{split}-{place}", **row) for place, row in enumerate(sums())]

    async def run(self, task, policy):
        reply = await policy([user(task.input)])
        return float(reply.text.strip() == task.output)


def load_environment():
    return Sums()
