"""The answer is kept on self: sound for one episode at a time, wrong when they overlap."""

from samples import capitals, tasks_of, user

FAILS = {"state-leak"}


class Quiz:
    def tasks(self, split):
        return tasks_of(capitals(), split)

    async def run(self, task, policy):
        self.answer = task.output
        reply = await policy([user(task.input)])
        return float(reply.text.strip() == self.answer)


def load_environment():
    return Quiz()
