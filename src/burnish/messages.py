"""Chat messages in the one form that the rest of Burnish relies on: OpenAI's, made regular."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from burnish.errors import InputError, shorten, suggest
from burnish.images.parts import check_count, content_and_images, labels_in, without_image_data
from burnish.types import (
    CLOSE_THINKING,
    FinishReason,
    Ids,
    Message,
    Reply,
    Schema,
    ToolCall,
    as_text,
    split_thinking,
)

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation"), "tool"),
}
_SHAPES = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})


class MalformedMessage(InputError):
    """Its own class, so that the checker can tell it from a crash."""


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and any(keys <= value.keys() for keys in _SHAPES)


def as_messages(prompt: str | Sequence[Message]) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return [dict(message) for message in prompt]


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Puts `system` first, ahead of the text of any system message that is already there."""
    if not system:
        return messages
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"] == system:
        return messages
    return [{"role": "system", "content": f"{system}\n\n{messages[0]['content']}"}, *messages[1:]]


def tidy_messages(value: Any) -> list[Message]:
    """Copies with standard roles, content as text, and tool calls with arguments as objects.

    Images become labels in the text: see images/parts.py.
    """
    if not isinstance(value, list | tuple) or not value or not all(map(is_message, value)):
        listed = value if isinstance(value, list | tuple) else []
        culprit = next((item for item in listed if not is_message(item)), value)
        raise MalformedMessage(
            f"The conversation is not a list of messages: it has {shorten(repr(culprit), 60)}",
            mend='Write it as [{"role": "user", "content": "…"}, …].',
        )
    messages = [_tidy(item) for item in value]
    check_count(sum(len(labels_in(message)) for message in messages))
    return messages


def gold_messages(output: Any) -> list[Message]:
    """A task's gold output as messages: a transcript up to its last reply, one reply, or none."""
    listed = output["messages"] if isinstance(output, dict) and "messages" in output else output
    listed = [listed] if is_message(listed) and listed.get("role") == "assistant" else listed
    if isinstance(listed, list) and listed and is_message(listed[0]):
        messages = tidy_messages(listed)
        while messages and messages[-1]["role"] != "assistant":
            messages.pop()
        return join_replies(messages) if is_recorded(messages) else messages
    if output is None or not as_text(output).strip():
        return []
    return [{"role": "assistant", "content": as_text(output)}]


def is_recorded(gold: Sequence[Message]) -> bool:
    """Whether a transcript holds the environment's side too."""
    return any(message["role"] != "assistant" for message in gold)


def is_bare(output: Any) -> bool:
    """Whether a gold output is only an answer, and not a transcript."""
    return gold_messages(output) == [{"role": "assistant", "content": as_text(output)}]


def prefill_of(messages: Sequence[Message]) -> str | None:
    """The start of the next reply, if the conversation ends with one."""
    last = messages[-1]
    return last["content"] if last["role"] == "assistant" and "tool_calls" not in last else None


def continuation(prefill: str, whole: str) -> str:
    """What follows a prefill in a gold reply, which may or may not repeat it."""
    if whole.startswith(prefill):
        return whole.removeprefix(prefill)
    (begun_thinking, begun), (thinking, answer) = split_thinking(prefill), split_thinking(whole)
    if begun_thinking is None or CLOSE_THINKING in prefill:
        return answer.removeprefix(begun)
    return f"{(thinking or '').removeprefix(begun_thinking)}{CLOSE_THINKING}{answer}"


def join_replies(messages: Sequence[Message]) -> list[Message]:
    """Some logs store a reply's text and its calls apart. Trained so, it would stop at the text."""
    joined: list[Message] = []
    for message in messages:
        if message["role"] == "assistant" and joined and prefill_of(joined) is not None:
            texts = filter(None, [joined.pop()["content"], message["content"]])
            message = message | {"content": "\n".join(texts)}
        joined.append(message)
    return joined


def tidy_schemas(tools: Any) -> list[Schema]:
    """Tool descriptions in OpenAI's form, given in that form or without its wrapper."""
    listed = tools if isinstance(tools, list | tuple) else [None]
    functions = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in listed]
    if not all(isinstance(one, dict) and isinstance(one.get("name"), str) for one in functions):
        raise MalformedMessage(
            f"The tools are not a list of functions or of schemas: {shorten(repr(tools), 60)}",
            mend='Describe each as {"name": "…", "description": "…", "parameters": {…}}.',
        )
    return [{"type": "function", "function": _plain(function)} for function in functions]


def tool_calls_of(message: Message) -> list[ToolCall]:
    return [
        ToolCall(call.get("id", ""), call["function"]["name"], call["function"]["arguments"])
        for call in message.get("tool_calls", ())
    ]


def make_reply(
    content: str,
    calls: Sequence[ToolCall] = (),
    finish_reason: FinishReason = "stop",
    prefill: str | None = None,
    ids: Ids = (),
) -> Reply:
    """`content` includes any prefill, and any call that could not be read."""
    message: Message = {"role": "assistant", "content": content}
    if calls and not any(call.error for call in calls):
        message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in calls]
    thinking, answer = split_thinking(content)
    return Reply(
        text=answer.removeprefix(split_thinking(prefill or "")[1]),
        thinking=thinking,
        finish_reason=finish_reason,
        message=message,
        tool_calls=list(calls),
        _ids=ids,
    )


def call_id(turn: int, place: int) -> str:
    """Nine letters and digits, as Mistral's templates demand."""
    return f"call{turn % 1000:03}{place % 100:02}"


def spell_out(message: Message) -> str:
    """A message's text and its tool calls, for people to read."""
    calls = (f"{call.name}({as_text(call.arguments)})" for call in tool_calls_of(message))
    return "\n".join(filter(None, [message["content"], *calls]))


def _tidy(item: Mapping[str, Any]) -> Message:
    role = as_text(item.get("role", item.get("from"))).strip().lower()
    if role not in _ROLES:
        raise MalformedMessage(
            f"A message has the role {shorten(role)!r}.", mend=suggest(role, set(_ROLES.values()))
        )
    images: dict[str, str] = {}
    if found := content_and_images(item):
        if _ROLES[role] not in ("user", "tool"):
            cause = f"The {_ROLES[role]} message has an image."
            raise MalformedMessage(cause, mend="Move it to a user message.")
        item, images = {**item, "content": found[0]}, found[1]
    message: Message = {"role": _ROLES[role], "content": _content(item, _ROLES[role])}
    if images:
        message["images"] = images
    if calls := item.get("tool_calls"):
        if message["role"] != "assistant" or not isinstance(calls, list | tuple):
            raise _bad_call(calls)
        message["tool_calls"] = [_tidy_call(call) for call in calls]
    for key in ("tool_call_id", "name"):
        if item.get(key) is not None:
            message[key] = as_text(item[key])
    return message | ({"weight": 0} if item.get("weight") == 0 else {})


def _content(item: Mapping[str, Any], role: str) -> str:
    content = item.get("content", item.get("value"))
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if role == "tool" or (content is None and item.get("tool_calls")):
        content = "" if content is None else as_text(content)
    if not isinstance(content, str):
        shown = shorten(as_text(without_image_data(content)), 40)
        raise MalformedMessage(
            f"The {role} message's content is {shown}, not text.",
            mend="Make it a string, or a list of text and image parts.",
        )
    if reasoning := item.get("reasoning_content"):
        content = f"<think>\n{as_text(reasoning)}\n</think>\n\n{content}"
    return content.encode(errors="replace").decode()  # a tokenizer rejects half a character


def _tidy_call(call: Any) -> dict[str, Any]:
    call = vars(call) if isinstance(call, ToolCall) else call
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise _bad_call(call)
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else _plain(arguments)
    except (ValueError, TypeError, RecursionError):
        raise _bad_call(call) from None
    if not isinstance(arguments, dict):
        raise _bad_call(call)
    return _call(as_text(call.get("id") or ""), as_text(function["name"]), arguments)


def _call(id_: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": name, "arguments": _plain(arguments)}}
    return {"id": id_, **call} if id_ else call


def _plain(value: Any) -> Any:
    """A copy that JSON can hold."""
    return json.loads(json.dumps(value, default=str))


def _bad_call(call: Any) -> MalformedMessage:
    return MalformedMessage(
        f"A tool call is malformed: {shorten(as_text(call))}",
        mend='In an assistant message, write "tool_calls": [{"name": "…", "arguments": {…}}].',
    )
