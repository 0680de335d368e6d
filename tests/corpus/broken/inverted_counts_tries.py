"""It returns the number of tries, so the worst episode scores most."""

from samples import capitals, tasks_of, user

FAILS = {"inverted-reward"}


class ThreeTries:
    def tasks(self, split):
        return tasks_of(capitals(), split)

    async def run(self, task, policy):
        messages = [user(task.input)]
        for tries in (1, 2, 3):
            reply = await policy(messages)
            if reply.text.strip() == task.output:
                return tries
            messages += [reply.message, user("No. Try again.")]
        return 4


def load_environment():
    return ThreeTries()
