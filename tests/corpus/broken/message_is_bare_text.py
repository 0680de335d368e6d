"""After a wrong answer it appends reply.text, where reply.message belongs."""

from samples import sums, tasks_of, user

REPORTS = {"malformed-message"}


class SecondTry:
    def tasks(self, split):
        return tasks_of(sums(), split)

    async def run(self, task, policy):
        messages = [user(task.input)]
        for score in (1.0, 0.5):
            reply = await policy(messages)
            if reply.text.strip() == task.output:
                return score
            messages += [reply.text, user("No. Try again.")]
        return 0.0


def load_environment():
    return SecondTry()
