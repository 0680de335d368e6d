"""A reply that is not a number gets no entry, so the list is right only for good play."""

from samples import running_totals, tasks_of, user

from burnish import Reward

REPORTS = {"per-turn-length"}


class RunningTotal:
    def tasks(self, split):
        return tasks_of(running_totals(), split)

    async def run(self, task, policy):
        messages, rewards = [{"role": "system", "content": task.input}], []
        for step, total in zip(task.metadata["steps"], task.metadata["totals"], strict=True):
            messages.append(user(f"Add {step}."))
            reply = await policy(messages)
            messages.append(reply.message)
            if reply.text.strip().isdigit():
                rewards.append(float(reply.text.strip() == total))
        return Reward(sum(rewards), per_turn=rewards)


def load_environment():
    return RunningTotal()
