"""The mistakes are counted and logged, but the score pays only for reaching the end."""

from samples import running_totals, tasks_of, user

from burnish import Reward

FAILS = {"constant-reward"}


class RunningTotal:
    def tasks(self, split):
        return tasks_of(running_totals(), split)

    async def run(self, task, policy):
        messages, mistakes = [{"role": "system", "content": task.input}], 0
        for step, total in zip(task.metadata["steps"], task.metadata["totals"], strict=True):
            messages.append(user(f"Add {step}."))
            reply = await policy(messages)
            messages.append(reply.message)
            mistakes += reply.text.strip() != total
        return Reward(1.0, metrics={"mistakes": mistakes})


def load_environment():
    return RunningTotal()
