"""The step assumes that the model calls the tool."""

from samples import STOCK, count_stock, stock_questions, tasks_of, user

REPORTS = {"crash"}


class Warehouse:
    def tasks(self, split):
        return tasks_of(stock_questions(), split)

    async def run(self, task, policy):
        messages = [user(task.input)]
        reply = await policy(messages, tools=[count_stock])
        call = reply.tool_calls[0]
        count = STOCK.get(call.arguments.get("item"), 0)
        messages += [
            reply.message,
            {"role": "tool", "tool_call_id": call.id, "content": str(count)},
        ]
        reply = await policy(messages, tools=[count_stock])
        return float(reply.text.strip() == task.metadata["count"])


def load_environment():
    return Warehouse()
