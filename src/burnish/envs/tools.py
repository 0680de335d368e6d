"""Typed Python functions as tools, and the loop that runs a model's calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.envs.single_turn import resolved
from burnish.errors import InputError, Unscored, shorten, suggest
from burnish.messages import as_messages, tidy_schemas
from burnish.types import Message, Policy, Schema, Tool, ToolCall, as_text

ERROR_PREFIX = "Error: "


@dataclass(frozen=True)
class Transcript:
    """What happened in `use_tools`. `text` is the last reply's answer."""

    text: str
    messages: list[Message]
    calls: list[ToolCall]


async def use_tools(
    policy: Policy,
    prompt: str | Sequence[Message],
    tools: Sequence[Callable[..., Any]],
    max_turns: int = 8,
) -> Transcript:
    """Lets the model call `tools`, in order, until it replies without a call or is out of turns.

    A call that is malformed or that raises gets the error as its result, and the episode goes on.
    """
    from burnish.envs.signatures import Function

    if max_turns < 1:
        raise InputError(f"max_turns cannot be {max_turns}.", mend="Use 1 or more.")
    described = [Function(tool) for tool in tools]
    functions = {function.name: function.call for function in described}
    schemas = [function.schema for function in described]
    messages, calls = as_messages(prompt), list[ToolCall]()
    for _ in range(max_turns):
        reply = await policy(messages, tools=schemas)
        messages.append(reply.message)
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            result = await _result(call, functions)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        calls += reply.tool_calls
    return Transcript(reply.text, messages, calls)


def schemas_of(tools: Sequence[Tool] | None) -> list[Schema]:
    if isinstance(tools, list | tuple) and any(map(callable, tools)):
        from burnish.envs.signatures import Function

        tools = [Function(tool).schema if callable(tool) else tool for tool in tools]
    schemas = tidy_schemas(tools) if tools else []
    names = [schema["function"]["name"] for schema in schemas]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two tools are called {twice[0]!r}.", mend="Rename one of them.")
    return schemas


async def _result(call: ToolCall, functions: Mapping[str, Callable[..., Any]]) -> str:
    if call.error:
        return ERROR_PREFIX + call.error
    if call.name not in functions:
        hint = suggest(call.name, functions)
        return f"{ERROR_PREFIX}There is no tool {shorten(call.name)!r}. {hint}"
    try:
        result = await resolved(functions[call.name](call.arguments))
        return _as_json(result)
    except Unscored:
        raise
    except (Exception, SystemExit) as error:  # a tool may run the model's code
        return f"{ERROR_PREFIX}{type(error).__name__}: {shorten(error, 400)}"


def _as_json(result: Any) -> str:
    from pydantic_core import to_jsonable_python

    def otherwise(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return as_text(to_jsonable_python(result, fallback=otherwise))
