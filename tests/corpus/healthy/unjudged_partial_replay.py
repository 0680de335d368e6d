"""The gold is only the final answer, not a transcript, so it cannot play the planning turn."""

from samples import sums, tasks_of, user

NOT_JUDGED = True


class PlanThenAnswer:
    def tasks(self, split):
        return tasks_of(sums(), split)

    async def run(self, task, policy):
        messages = [user(f"First say how you would work this out: {task.input}")]
        plan = await policy(messages)
        reply = await policy([*messages, plan.message, user("Now answer.")])
        return float(reply.text.strip() == task.output)


def load_environment():
    return PlanThenAnswer()
