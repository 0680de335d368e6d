"""The episode's score is always 0. The signal is in the turns, which are what is trained on."""

from samples import running_totals, tasks_of, user

from burnish import Reward

TRAIN_CONFIG = 'credit_assignment = "per_turn"\nmax_completion_tokens = 8'


class RunningTotal:
    def tasks(self, split):
        return tasks_of(running_totals(), split)

    async def run(self, task, policy):
        messages, rewards = [{"role": "system", "content": task.input}], []
        for step, total in zip(task.metadata["steps"], task.metadata["totals"], strict=True):
            messages.append(user(f"Add {step}."))
            reply = await policy(messages)
            messages.append(reply.message)
            rewards.append(float(reply.text.strip() == total))
        return Reward(0.0, per_turn=rewards)


def load_environment():
    return RunningTotal()
