"""Turns a row, in any of the common shapes, into a task."""

from typing import Any

from burnish.errors import InputError, shorten, suggest
from burnish.messages import as_messages, is_message, tidy_messages, with_system
from burnish.types import Message, Task, as_text

_PAIRS = (("input", "output"), ("prompt", "completion"), ("question", "answer"))
_OUTPUTS = ("output", "completion", "answer", "response")
_CONVERSATIONS = ("messages", "conversations")


def to_task(
    row: dict[str, Any],
    default_id: str,
    input_column: str | None,
    output_column: str | None,
    place: str = "",
) -> Task:
    """Columns that the shape does not use join the task's metadata."""
    row = _Row(row)
    output = row.named(output_column, "output") if output_column else None
    prompt, paired_output = _read_prompt(row, input_column)
    if not output_column:
        output = row.take(paired_output, *_OUTPUTS)
    if isinstance(output, list) and output and is_message(output[0]):
        prompt, output = [*as_messages(prompt), *tidy_messages(output)], None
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
    metadata = row.take("metadata")
    if not isinstance(metadata, dict | None):
        raise InputError("The row's metadata is not an object.", mend='Write it as {"key": …}.')
    task_id = row.take("id")
    task_id = default_id if task_id is None else as_text(task_id)
    return Task(task_id, prompt, output, row | (metadata or {}), _place=place)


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
        return tidy_messages(row.take(*_CONVERSATIONS)), "output"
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
    if isinstance(value, list) and (not value or is_message(value[0])):
        return tidy_messages(value)
    return "" if value is None else as_text(value)
