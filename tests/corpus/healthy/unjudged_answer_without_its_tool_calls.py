"""An answer counts only after a look-up, and the gold has the answer alone."""

from samples import count_stock, stock_questions, tasks_of

from burnish import use_tools

NOT_JUDGED = True


class Warehouse:
    def tasks(self, split):
        rows = [row | {"output": row["metadata"]["count"]} for row in stock_questions()]
        return tasks_of(rows, split)

    async def run(self, task, policy):
        transcript = await use_tools(policy, task.input, [count_stock])
        return float(bool(transcript.calls) and transcript.text.strip() == task.output)


def load_environment():
    return Warehouse()
