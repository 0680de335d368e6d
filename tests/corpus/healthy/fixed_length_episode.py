"""It always takes three turns, whatever the model says, and the gold fills them exactly."""

from samples import running_totals, tasks_of, user

TRAIN_CONFIG = "max_turns = 3\nmax_completion_tokens = 8"


class RunningTotal:
    def tasks(self, split):
        return tasks_of(running_totals(3), split)

    async def run(self, task, policy):
        messages, right = [{"role": "system", "content": task.input}], []
        for step, total in zip(task.metadata["steps"], task.metadata["totals"], strict=True):
            messages.append(user(f"Add {step}."))
            reply = await policy(messages)
            messages.append(reply.message)
            right.append(reply.text.strip() == total)
        return sum(right) / len(right)


def load_environment():
    return RunningTotal()
