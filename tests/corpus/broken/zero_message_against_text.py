"""It compares the whole last message, not its text, with the answer."""

from samples import count_stock, stock_questions, tasks_of

from burnish import use_tools

FAILS = {"zero-reward"}


class Warehouse:
    def tasks(self, split):
        return tasks_of(stock_questions(), split)

    async def run(self, task, policy):
        transcript = await use_tools(policy, task.input, [count_stock])
        return float(transcript.messages[-1] == task.metadata["count"])


def load_environment():
    return Warehouse()
