"""The prompt was meant to be an f-string, so every task gets the same one."""

from samples import capitals, tasks_of, user

FAILS = {"conflicting-duplicates"}


class Quiz:
    def tasks(self, split):
        return tasks_of(capitals(), split)

    async def run(self, task, policy):
        reply = await policy([user("Answer briefly: {task.input}")])
        return float(reply.text.strip() == task.output)


def load_environment():
    return Quiz()
