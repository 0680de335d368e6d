"""Two calls in one reply are answered by two tool messages in a row."""

from itertools import pairwise

from samples import STOCK, assistant, count_stock, stock_calls, tasks_of, user

ROWS = [
    {
        "input": f"How many of the {first} and the {second} are in stock, in all?",
        "output": [stock_calls(first, second), assistant(total)],
        "metadata": {"total": total},
    }
    for first, second in pairwise(STOCK)
    for total in [str(STOCK[first] + STOCK[second])]
]


class Warehouse:
    def tasks(self, split):
        return tasks_of(ROWS, split)

    async def run(self, task, policy):
        messages = [user(task.input)]
        for _ in range(3):
            reply = await policy(messages, tools=[count_stock])
            if not reply.tool_calls:
                return float(reply.text.strip() == task.metadata["total"])
            messages.append(reply.message)
            for call in reply.tool_calls:
                count = STOCK.get(str(call.arguments.get("item")), "No such item.")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(count)})
        return 0.0


def load_environment():
    return Warehouse()
