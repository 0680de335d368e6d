"""A task's gold output, as the messages that follow its prompt."""

from burnish.messages import (
    as_messages,
    gold_messages,
    is_message,
    is_recorded,
    spell_out,
    tidy_messages,
)
from burnish.types import Message, Task, as_text


def own_messages(task: Task) -> list[Message]:
    listed = isinstance(task.input, list) and task.input and all(map(is_message, task.input))
    return tidy_messages(task.input) if listed else as_messages(as_text(task.input))


def gold_transcript(task: Task) -> list[Message]:
    """Without its copy of the task's input, if it starts with one."""
    gold = gold_messages(task.output)
    if not is_recorded(gold):
        return gold
    own, said = ([m for m in one if m["role"] != "system"] for one in (own_messages(task), gold))
    repeats = [*map(spell_out, said[: len(own)])] == [*map(spell_out, own)]
    return said[len(own) :] if repeats and len(said) > len(own) else gold


def gold_replies(task: Task) -> list[Message]:
    return [message for message in gold_transcript(task) if message["role"] == "assistant"]
