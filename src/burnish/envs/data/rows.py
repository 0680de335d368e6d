"""Turns a row, in any of the common shapes, into a task."""

from functools import lru_cache
from typing import Any

from burnish.envs.data.names import (
    CONVERSATIONS,
    IMAGE_PLACES,
    IMAGES,
    OUTPUTS,
    PAIRS,
    SYSTEMS,
    fold,
    trim,
)
from burnish.envs.data.row_images import Album, RowImages, holds_bytes
from burnish.envs.data.values import parse_cell
from burnish.errors import EmptyPrompt, InputError, shorten, suggest
from burnish.images.files import names_container
from burnish.images.parts import with_images
from burnish.images.sight import SIGHT
from burnish.messages import (
    as_messages,
    is_message,
    join_replies,
    tidy_messages,
    tidy_schemas,
    with_system,
)
from burnish.types import Message, Task, as_text

Prompt = str | list[Message]


def to_task(
    row: dict[str, Any],
    default_id: str,
    input_column: str | None,
    output_column: str | None,
    place: str = "",
    album: Album | None = None,
) -> Task:
    """Columns that the shape does not use join the task's metadata."""
    row = _Row(row)
    output = row.named(output_column, "output") if output_column else None
    if output_column and holds_bytes(output):
        raise InputError("The row's output is an image.", mend="Name a column of text.")
    image_columns = row.image_columns()
    images = RowImages(album or Album(None), row.image_cells(input_column))
    prompt, paired_output = _read_prompt(row, input_column, images)
    if not output_column:
        output = row.take(paired_output, *OUTPUTS)
    prompt, output = _with_gold(prompt, _transcript(output, images) or output)
    offered = () if images.are_required else images.offered()
    if images.are_required or (offered and not _asks_something(prompt)):
        prompt, offered = with_images(as_messages(prompt), offered or images.unplaced()), ()
        for key in image_columns:
            row.pop(key, None)
    if not _asks_something(prompt):
        raise EmptyPrompt("The row's input is empty.", mend="Fill it in, or delete the row.")
    if _is_filled(system := row.take(*SYSTEMS)):
        prompt = with_system(as_messages(prompt), as_text(system))
    task_id = row.take("id")
    task_id = as_text(task_id) if _is_filled(task_id) else default_id
    return Task(task_id, prompt, output, _metadata(row), _place=place, _images=offered)


class _Row(dict[str, Any]):
    """Columns are found in any letter case and spacing, and leave the row when taken."""

    def __init__(self, row: dict[str, Any]) -> None:
        super().__init__(row)
        self._spellings = _spellings(tuple(row))

    def find(self, *names: str) -> list[str]:
        """The columns with one of these names."""
        found = []
        for name in names:
            if keys := self._spellings.get(fold(name)):
                if len(keys) > 1:
                    raise InputError(
                        f"The row has both {keys[0]!r} and {keys[1]!r}, which are the same name.",
                        mend="Rename or delete one of them.",
                    )
                if keys[0] in self and keys[0] not in found:
                    found.append(keys[0])
        return found

    def image_columns(self) -> list[str]:
        """Unlike those of `find`, they may be mere metadata, and so may differ only in case."""
        for names in (IMAGES, *zip(IMAGE_PLACES, strict=True)):
            keys = [k for name in names for k in self._spellings.get(fold(name), ()) if k in self]
            if any(_is_filled(self[key]) for key in keys):
                return keys
        return []

    def image_cells(self, input_column: str | None) -> list[Any]:
        """Where the input column holds an image, that is all of the input."""
        cells = {key: self[key] for key in self.image_columns()}
        for key in [key for key in cells if fold(key) == fold(input_column or "")]:
            if holds_bytes(cells[key]) or (
                SIGHT.get() != "text" and not names_container(cells[key], None)
            ):
                self[key] = ""
            else:
                del cells[key]
        return list(cells.values())

    def filled(self, *names: str) -> list[str]:
        return [key for key in self.find(*names) if _is_filled(self[key])]

    def take(self, *names: str) -> Any:
        """The first value that is filled in. A table that mixes shapes leaves the rest empty."""
        if not (keys := self.find(*names)):
            return None
        empty = [self.pop(key) for key in keys if not _is_filled(self[key])]
        return next((self.pop(key) for key in keys if key in self), empty[0] if empty else None)

    def named(self, column: str, param: str) -> Any:
        if column in self:
            return self.pop(column)
        if not self.find(column):
            raise InputError(
                f"The row has no column {column!r}, which params.{param} names.",
                mend=shorten(suggest(column, self), 200),
            )
        return self.take(column)


@lru_cache(maxsize=64)
def _spellings(keys: tuple[str, ...]) -> dict[str, list[str]]:
    """Cached, because the rows of a file mostly have the same columns."""
    spellings: dict[str, list[str]] = {}
    for key in keys:
        spellings.setdefault(fold(key), []).append(key)
    return spellings


def _read_prompt(row: _Row, column: str | None, images: RowImages) -> tuple[Prompt, str]:
    """The prompt, and the name of the column that usually holds its answer."""
    if column:
        value = row.named(column, "input")
        if fold(column) in CONVERSATIONS and _is_filled(value):
            return _conversation(parse_cell(value, column), images), "output"
        return _prompt(value, images), "output"
    if not (present := row.find(*CONVERSATIONS, "instruction", *PAIRS)):
        raise InputError(
            f"The row has no input column. It has: {shorten(', '.join(row)) or 'nothing'}.",
            mend="Call it input, prompt, question, instruction or messages; or name your columns "
            'with params = { input = "…", output = "…" }.'
            + " To train on raw text, keep only the text column."
            * bool(row.find("text")),
        )
    for key in present:
        if not _is_filled(row[key]):
            del row[key]
    inputs = [fold(key) for key in present if key in row]
    if not inputs:
        return "", "output"
    if inputs[0] in CONVERSATIONS:
        return _conversation(parse_cell(row.take(inputs[0]), inputs[0]), images), "output"
    if len(inputs) > 1 and inputs != ["instruction", "input"]:
        raise InputError(
            f"The row has both {inputs[0]!r} and {inputs[-1]!r}, and either could be the input.",
            mend='Join them in one column, or pick one with params = { input = "…" }.',
        )
    if inputs[0] == "instruction":
        parts = (row.take("instruction"), row.take("input", "context"))
        return "\n\n".join(as_text(part) for part in parts if _is_filled(part)), "output"
    return _prompt(row.take(inputs[0]), images), PAIRS[inputs[0]]


def _prompt(value: Any, images: RowImages) -> Prompt:
    return _transcript(value, images) or (as_text(value) if _is_filled(value) else "")


def _transcript(value: Any, images: RowImages) -> list[Message] | None:
    """The messages that a value holds, if that is what it holds."""
    listed = value.get("messages") if isinstance(value, dict) else value
    is_chat = isinstance(listed, list) and any(map(is_message, listed))
    return _conversation(listed, images) if is_chat else None


def _conversation(value: Any, images: RowImages) -> list[Message]:
    listed = list(map(_with_tool_calls, value)) if isinstance(value, list) else value
    return tidy_messages(images.embed(listed))


def _with_tool_calls(item: Any) -> Any:
    """The older ways to write a call, ShareGPT's and OpenAI's, and calls saved as JSON text."""
    if not isinstance(item, dict):
        return item
    if item.get("role", item.get("from")) in ("function_call", "tool_call"):
        calls = item.get("content", item.get("value"))
        item = {"role": "assistant", "weight": item.get("weight")}
    elif not (calls := item.get("tool_calls") or item.get("function_call")):
        return item
    calls = parse_cell(calls, "tool call")
    return item | {"tool_calls": calls if isinstance(calls, list) else [calls]}


def _with_gold(prompt: Prompt, output: Any) -> tuple[Prompt, Any]:
    """A chat's last assistant message is its gold answer or, if the row has another, a prefill."""
    is_transcript = isinstance(output, list) and output and is_message(output[0])
    if is_transcript and not any(message["role"] == "assistant" for message in output):
        raise InputError(
            "The row's output is a conversation with no assistant message.",
            mend="Add the reply to it, or move its messages to the input.",
        )
    if isinstance(prompt, str):
        return prompt, output
    prompt = join_replies(prompt)
    if prompt[-1]["role"] != "assistant":
        return prompt, output
    *earlier, last = prompt
    gold = [last] if "tool_calls" in last else last["content"]
    if output is not None and output not in ("", gold, [last]):
        if "tool_calls" in last:
            raise InputError(
                "The conversation ends with a tool call, and the row also has an output.",
                mend="Add the tool's result to the conversation, or remove the output.",
            )
        return prompt, output
    if not last.get("weight", 1):
        raise InputError(
            "The conversation ends with an assistant message of weight 0, so it has no answer.",
            mend="End it with a user message or with the answer, or add an output column.",
        )
    return earlier, gold


def _asks_something(prompt: Prompt) -> bool:
    if isinstance(prompt, str):
        return bool(prompt.strip())
    return any(message["role"] == "user" and message["content"].strip() for message in prompt)


def _metadata(row: _Row) -> dict[str, Any]:
    if not row:
        return {}
    listed = parse_cell(row.take("metadata"), "metadata")
    if not isinstance(listed, dict | None):
        raise InputError("The row's metadata is not an object.", mend='Write it as {"key": …}.')
    column = row.take("tools")
    metadata = {trim(key): value for key, value in row.items()} | (listed or {})
    within = metadata.pop("tools", None)
    if tools := parse_cell(column, "tools") or parse_cell(within, "tools"):
        metadata["tools"] = tidy_schemas(_each_parsed(tools))
    return metadata


def _each_parsed(tools: Any) -> Any:
    return [parse_cell(tool, "tools") for tool in tools] if isinstance(tools, list) else tools


def _is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None and value != []
