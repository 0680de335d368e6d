"""It pays for calling the tool, whatever the item and whatever the answer."""

from samples import count_stock, stock_questions, tasks_of

from burnish import use_tools

FAILS = {"wrong-scores-as-gold"}


class Warehouse:
    def tasks(self, split):
        return tasks_of(stock_questions(), split)

    async def run(self, task, policy):
        transcript = await use_tools(policy, task.input, [count_stock])
        return float(len(transcript.calls) > 0)


def load_environment():
    return Warehouse()
