"""An agent that knows only the `openai` client: python agent.py "What is 12 + 30?" """

import json
import os
import sys

from openai import OpenAI

ADD = {
    "name": "add",
    "description": "Add two numbers.",
    "parameters": {
        "type": "object",
        "properties": {"a": {"type": "number"}, "b": {"type": "number"}},
        "required": ["a", "b"],
    },
}


def solve(client, model, question):
    messages = [{"role": "user", "content": question}]

    def ask():
        tools = [{"type": "function", "function": ADD}]
        completion = client.chat.completions.create(model=model, messages=messages, tools=tools)
        messages.append(completion.choices[0].message)
        return messages[-1]

    for _ in range(3):
        if not (calls := ask().tool_calls):
            break
        for call in calls:
            result = add(json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    messages.append({"role": "user", "content": "Now give only the number."})
    return ask().content or ""


def add(arguments):
    try:
        return str(arguments["a"] + arguments["b"])
    except (KeyError, TypeError):
        return "Error: give two numbers, a and b."


if __name__ == "__main__":
    print(solve(OpenAI(), os.environ["OPENAI_MODEL"], sys.argv[1]))
