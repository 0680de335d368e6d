"""The gold calls the tool and never gives the answer."""

from samples import count_stock, stock_questions, tasks_of

from burnish import use_tools

WARNS = {"gold-runs-out"}


class Warehouse:
    def tasks(self, split):
        return tasks_of([row | {"output": row["output"][:1]} for row in stock_questions()], split)

    async def run(self, task, policy):
        transcript = await use_tools(policy, task.input, [count_stock])
        return float(transcript.text.strip() == task.metadata["count"])


def load_environment():
    return Warehouse()
