"""Every episode appends to one list, and so sees all the episodes before it."""

from samples import capitals, tasks_of, user

FAILS = {"state-leak"}
OPENING = [{"role": "system", "content": "Give only the city."}]


class Quiz:
    def tasks(self, split):
        return tasks_of(capitals(), split)

    async def run(self, task, policy):
        messages = OPENING
        messages.append(user(task.input))
        reply = await policy(messages)
        messages.append(reply.message)
        return float(reply.text.strip() == task.output)


def load_environment():
    return Quiz()
