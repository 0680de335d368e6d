"""The gold's first message has no text, and the tool's result rightly gives the answer away."""

from samples import count_stock, stock_questions, tasks_of

from burnish import use_tools


class Warehouse:
    def tasks(self, split):
        return tasks_of(stock_questions(), split)

    async def run(self, task, policy):
        transcript = await use_tools(policy, task.input, [count_stock])
        return float(transcript.text.strip() == task.metadata["count"])


def load_environment():
    return Warehouse()
