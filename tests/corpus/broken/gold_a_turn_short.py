"""The gold transcripts were recorded before the game got its third turn."""

from samples import running_totals, tasks_of, user

WARNS = {"gold-runs-out"}


class RunningTotal:
    def tasks(self, split):
        return tasks_of([row | {"output": row["output"][:2]} for row in running_totals(3)], split)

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
