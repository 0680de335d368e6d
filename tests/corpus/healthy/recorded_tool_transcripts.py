"""Chat logs in OpenAI's form for SFT, with null content and arguments as JSON text."""

import json

from samples import STOCK, assistant, user

ALGORITHM = "sft"


def transcript(item, count):
    function = {"name": "count_stock", "arguments": json.dumps({"item": item})}
    call = {"id": "call_1", "type": "function", "function": function}
    return [
        user(f"How many of the {item} are in stock?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": str(count)},
        assistant(f"We have {count}."),
    ]


TRAIN = [{"messages": transcript(item, count)} for item, count in STOCK.items()]
