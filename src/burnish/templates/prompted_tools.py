"""Tool use for a template that has none: tools, calls and results become ordinary text."""

import json
from collections.abc import Sequence

from burnish.messages import tool_calls_of
from burnish.types import Message, Schema, as_text

_INSTRUCTIONS = """You can use these tools:
{tools}
To call one, write:
<tool_call>{{"name": "tool name", "arguments": {{"argument": "value"}}}}</tool_call>"""


def spell_tools(
    messages: Sequence[Message], tools: Sequence[Schema], system_role: bool
) -> list[Message]:
    spelled: list[Message] = []
    for message, previous in zip(messages, [{}, *messages], strict=False):
        if message["role"] != "tool":
            spelled.append({"role": message["role"], "content": _with_calls(message)})
            continue
        result = f"<tool_response>{message['content']}</tool_response>"
        if previous.get("role") == "tool":  # some templates insist that roles alternate
            spelled[-1]["content"] += f"\n{result}"
        else:
            spelled.append({"role": "user", "content": result})
    if not tools:
        return spelled
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions, first = _INSTRUCTIONS.format(tools=listed), spelled[0]
    if first["role"] == "system":
        first["content"] += f"\n\n{instructions}"
    elif system_role:
        spelled.insert(0, {"role": "system", "content": instructions})
    else:
        first["content"] = f"{instructions}\n\n{first['content']}"
    return spelled


def _with_calls(message: Message) -> str:
    calls = ({"name": call.name, "arguments": call.arguments} for call in tool_calls_of(message))
    blocks = (f"<tool_call>{as_text(call)}</tool_call>" for call in calls)
    return "\n".join(filter(None, [message["content"], *blocks]))
