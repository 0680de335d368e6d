"""Each step is sent as a number, not as text."""

from samples import running_totals, tasks_of

FAILS = {"malformed-message"}


class RunningTotal:
    def tasks(self, split):
        return tasks_of(running_totals(), split)

    async def run(self, task, policy):
        messages, right = [{"role": "system", "content": task.input}], []
        for step, total in zip(task.metadata["steps"], task.metadata["totals"], strict=True):
            messages.append({"role": "user", "content": step})
            reply = await policy(messages)
            messages.append(reply.message)
            right.append(reply.text.strip() == total)
        return sum(right) / len(right)


def load_environment():
    return RunningTotal()
