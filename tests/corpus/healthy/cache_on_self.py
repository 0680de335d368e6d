"""A cache and a counter on self outlive each episode, and change no prompt and no score."""

from samples import capitals, tasks_of, user

from burnish import Reward


class Quiz:
    def __init__(self):
        self.marks = {}
        self.episodes = 0

    def tasks(self, split):
        return tasks_of(capitals(), split)

    async def run(self, task, policy):
        self.episodes += 1
        reply = await policy([user(task.input)])
        key = (task.id, reply.text)
        if key not in self.marks:
            self.marks[key] = float(reply.text.strip() == task.output)
        return Reward(self.marks[key], metrics={"episodes": self.episodes})


def load_environment():
    return Quiz()
