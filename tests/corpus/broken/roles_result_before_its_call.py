"""The tool's result is added ahead of the message that called it."""

from samples import STOCK, count_stock, stock_questions, tasks_of, user

REPORTS = {"role-order"}


class Warehouse:
    def tasks(self, split):
        return tasks_of(stock_questions(), split)

    async def run(self, task, policy):
        messages = [user(task.input)]
        reply = await policy(messages, tools=[count_stock])
        if reply.tool_calls:
            for call in reply.tool_calls:
                count = STOCK.get(call.arguments.get("item"), 0)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(count)})
            messages.append(reply.message)
            reply = await policy(messages, tools=[count_stock])
        return float(reply.text.strip() == task.metadata["count"])


def load_environment():
    return Warehouse()
