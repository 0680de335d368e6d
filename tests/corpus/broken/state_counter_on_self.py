"""The count of tries is never reset, so each episode pays less than the one before."""

from samples import capitals, tasks_of, user

FAILS = {"state-leak"}


class ThreeTries:
    def __init__(self):
        self.tries = 0

    def tasks(self, split):
        return tasks_of(capitals(), split)

    async def run(self, task, policy):
        messages = [user(task.input)]
        for _ in range(3):
            self.tries += 1
            reply = await policy(messages)
            if reply.text.strip() == task.output:
                return 1 / self.tries
            messages += [reply.message, user("No. Try again.")]
        return 0.0


def load_environment():
    return ThreeTries()
