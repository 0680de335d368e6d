"""Turns a row, in any of the common shapes, into a task."""

from typing import Any

from burnish.errors import InputError, shorten, suggest
from burnish.types import Message, Task, as_text

_PAIRS = (("input", "output"), ("prompt", "completion"), ("question", "answer"))
_OUTPUTS = ("output", "completion", "answer", "response")
_CONVERSATIONS = ("messages", "conversations")
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}


def to_task(
    row: dict[str, Any], default_id: str, input_column: str | None, output_column: str | None
) -> Task:
    """Columns that the shape does not use join the task's metadata."""
    row = _Row(row)
    output = row.named(output_column, "output") if output_column else None
    prompt, paired_output = _read_prompt(row, input_column)
    if not output_column:
        output = row.take(paired_output, *_OUTPUTS)
    if isinstance(output, list) and output and _is_message(output[0]):
        prompt, output = [*as_messages(prompt), *_messages(output)], None
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        if output is not None or not prompt[-1].get("weight", 1):
            raise InputError(
                "The conversation ends with an assistant message that is not the row's answer.",
                mend="End it with a user message, or with the answer and no output column.",
            )
        *prompt, last = prompt
        output = last["content"]
    if not any(m["role"] == "user" and m["content"].strip() for m in as_messages(prompt)):
        raise InputError("The row's input is empty.", mend="Fill it in, or delete the row.")
    if system := row.take("system", "system_prompt"):
        prompt = with_system(as_messages(prompt), as_text(system))
    if row.take("tools"):
        raise _no_tools()
    metadata = row.take("metadata")
    if not isinstance(metadata, dict | None):
        raise InputError("The row's metadata is not an object.", mend='Write it as {"key": …}.')
    task_id = row.take("id")
    task_id = default_id if task_id is None else as_text(task_id)
    return Task(task_id, prompt, output, row | (metadata or {}))


def as_messages(prompt: str | list[Message]) -> list[Message]:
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


class _Row(dict[str, Any]):
    """Columns are found in any letter case, and leave the row when taken."""

    def find(self, *names: str) -> str | None:
        folded = {key.strip().lower(): key for key in self}
        found = (name if name in self else folded.get(name.lower()) for name in names)
        return next(filter(None, found), None)

    def take(self, *names: str) -> Any:
        key = self.find(*names)
        return self.pop(key) if key else None

    def named(self, column: str, param: str) -> Any:
        if not self.find(column):
            raise InputError(
                f"The row has no column {column!r}, which params.{param} names.",
                mend=shorten(suggest(column, self), 200),
            )
        return self.take(column)


def _read_prompt(row: _Row, column: str | None) -> tuple[str | list[Message], str]:
    """The prompt, and the name of the column that usually holds its answer."""
    if column:
        return _prompt(row.named(column, "input")), "output"
    if row.find(*_CONVERSATIONS):
        return _messages(row.take(*_CONVERSATIONS)), "output"
    inputs = [name for name in ("instruction", *dict(_PAIRS)) if row.get(row.find(name) or "")]
    if len(inputs) > 1 and inputs != ["instruction", "input"]:
        raise InputError(
            f"The row has both {inputs[0]!r} and {inputs[-1]!r}, and either could be the input.",
            mend='Join them in one column, or pick one with params = { input = "…" }.',
        )
    if row.find("instruction"):
        parts = (row.take("instruction"), row.take("input", "context"))
        return "\n\n".join(as_text(part) for part in parts if part not in (None, "")), "output"
    for input_name, output_name in _PAIRS:
        if input_name in inputs or (not inputs and row.find(input_name)):
            return _prompt(row.take(input_name)), output_name
    raise InputError(
        f"The row has no input column. It has: {shorten(', '.join(row)) or 'nothing'}.",
        mend="Call it input, prompt, question, instruction or messages; or name your columns "
        'with params = { input = "…", output = "…" }.',
    )


def _prompt(value: Any) -> str | list[Message]:
    if isinstance(value, list) and (not value or _is_message(value[0])):
        return _messages(value)
    return "" if value is None else as_text(value)


def _is_message(value: Any) -> bool:
    shapes = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    return isinstance(value, dict) and any(keys <= value.keys() for keys in shapes)


def _messages(value: Any) -> list[Message]:
    if not isinstance(value, list) or not value or not all(map(_is_message, value)):
        raise InputError(
            f"The row's conversation is not a list of messages: {shorten(as_text(value), 60)}",
            mend='Write it as [{"role": "user", "content": "…"}, …].',
        )
    return [_message(item) for item in value]


def _message(item: dict[str, Any]) -> Message:
    role = as_text(item.get("role", item.get("from"))).lower()
    content = item.get("content", item.get("value"))
    if role == "tool" or item.get("tool_calls"):
        raise _no_tools()
    if role not in _ROLES:
        raise InputError(f"A message has the role {shorten(role)!r}.", mend=suggest(role, _ROLES))
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(
            f"The {role} message's content is {shorten(as_text(content), 40)}, not text.",
            mend="Make it a string. This version takes no images.",
        )
    if reasoning := item.get("reasoning_content"):
        content = f"<think>\n{as_text(reasoning)}\n</think>\n\n{content}"
    weight = {"weight": 0} if item.get("weight") == 0 else {}
    return {"role": _ROLES[role], "content": content} | weight


def _no_tools() -> InputError:
    return InputError(
        "The row has tools or tool calls, which this version cannot train on.",
        mend="Remove the row, or write the calls as plain text.",
    )
