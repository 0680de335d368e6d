"""The gold takes five turns, and the game itself stops after three."""

from samples import running_totals, tasks_of, user

WARNS = {"gold-too-long"}
MAX_TURNS = 3


class RunningTotal:
    def tasks(self, split):
        return tasks_of(running_totals(5), split)

    async def run(self, task, policy):
        messages, right = [{"role": "system", "content": task.input}], 0
        for turn in range(MAX_TURNS):
            messages.append(user(f"Add {task.metadata['steps'][turn]}."))
            reply = await policy(messages)
            messages.append(reply.message)
            right += reply.text.strip() == task.metadata["totals"][turn]
        return right / MAX_TURNS


def load_environment():
    return RunningTotal()
