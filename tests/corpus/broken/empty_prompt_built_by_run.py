"""The question is in task.input, but run() looks in the metadata and falls back on nothing."""

from samples import capitals, tasks_of, user

FAILS = {"empty-prompt"}


class Quiz:
    def tasks(self, split):
        return tasks_of(capitals(), split)

    async def run(self, task, policy):
        reply = await policy([user(task.metadata.get("question", ""))])
        return float(reply.text.strip() == task.output)


def load_environment():
    return Quiz()
