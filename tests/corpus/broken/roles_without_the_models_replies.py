"""The replies are never added to the history, so the user speaks again and again."""

from samples import running_totals, tasks_of, user

REPORTS = {"role-order"}


class RunningTotal:
    def tasks(self, split):
        return tasks_of(running_totals(), split)

    async def run(self, task, policy):
        messages, right = [{"role": "system", "content": task.input}], []
        for step, total in zip(task.metadata["steps"], task.metadata["totals"], strict=True):
            messages.append(user(f"Add {step}."))
            reply = await policy(messages)
            right.append(reply.text.strip() == total)
        return sum(right) / len(right)


def load_environment():
    return RunningTotal()
