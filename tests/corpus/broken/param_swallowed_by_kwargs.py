"""The factory takes any param, so "row_cuont" is accepted and does nothing."""

from samples import sums, tasks_of, user

REPORTS = {"unknown-param"}
PARAMS = {"row_cuont": 200}


class Sums:
    def __init__(self, count):
        self.rows = sums(count)

    def tasks(self, split):
        return tasks_of(self.rows, split)

    async def run(self, task, policy):
        reply = await policy([user(task.input)])
        return float(reply.text.strip() == task.output)


def load_environment(**params):
    return Sums(params.get("row_count", 60))
