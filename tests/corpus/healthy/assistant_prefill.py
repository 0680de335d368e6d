"""The conversation ends with the start of the assistant's reply, which the model continues."""

from samples import assistant, capitals, tasks_of, user


class Quiz:
    def tasks(self, split):
        return tasks_of(capitals(), split)

    async def run(self, task, policy):
        reply = await policy([user(task.input), assistant("The capital is:\n")])
        return float(reply.text.strip() == task.output)


def load_environment():
    return Quiz()
