"""The images of a task: those in its messages, and those that a column of its row offers."""

import copy
from typing import Any

from burnish.images.files import BadImage
from burnish.images.parts import (
    LABEL,
    embedded,
    has_images,
    label_of,
    with_images,
    without_image_data,
)
from burnish.types import Message, Task


def with_task_images(messages: list[Message], task: Task) -> list[Message]:
    """Tidy messages, with what the task offers, and its images that were quoted by their label."""
    given = task.input if isinstance(task.input, list) else ()
    held = (one.get("images") for one in given if isinstance(one, dict))
    own = {k: url for images in held if isinstance(images, dict) for k, url in images.items()}
    if own:
        messages = [_with_quoted(message, own) for message in messages]
    return with_images(messages, task._images) if task._images else messages


def self_contained(task: Task) -> Task:
    """Its images no longer depend on a file, or on an object."""
    try:
        prompt, output = embedded(task.input), embedded(task.output)
    except BadImage as error:
        error.where = task.where
        raise
    is_same = prompt is task.input and output is task.output
    return task if is_same else _with(task, input=prompt, output=output)


def labelled_input(task: Task) -> Any:
    """What tells a task's input from another's, without the bulk of its images."""
    prompt = without_image_data(task.input) if has_images(task.input) else task.input
    return [*map(label_of, task._images), prompt] if task._images else prompt


def _with_quoted(message: Message, images: dict[str, str]) -> Message:
    quoted = {one: images[one] for one in LABEL.findall(message["content"]) if one in images}
    if not quoted or message["role"] != "user":
        return message
    return message | {"images": quoted | message.get("images", {})}


def _with(task: Task, **fields: Any) -> Task:
    """Unlike `replace`, it suits a user's subclass with its own constructor."""
    changed = copy.copy(task)
    vars(changed).update(fields)
    return changed
