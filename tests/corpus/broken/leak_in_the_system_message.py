"""The rows are clean, but run() writes the whole task, gold included, into the system message."""

from samples import capitals, tasks_of, user

REPORTS = {"answer-leak"}


class Quiz:
    def tasks(self, split):
        return tasks_of(capitals(), split)

    async def run(self, task, policy):
        system = {"role": "system", "content": f"You are taking a quiz. Context: {task}"}
        reply = await policy([system, user(task.input)])
        return float(reply.text.strip() == task.output)


def load_environment():
    return Quiz()
