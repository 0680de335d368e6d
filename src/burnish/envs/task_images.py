"""The images of a task: those in its messages, and those that a column of its row offers.

Data is read before the model is known. To a text model such a column is only metadata, so its
images, or what is wrong with them, wait beside the input until a model that sees is chosen.
"""

import copy
from collections.abc import Sequence
from typing import Any

from burnish.images.files import BadImage
from burnish.images.parts import LABEL, embedded, label_of, with_images, without_image_data
from burnish.types import Message, Task

OFFERED = "_images"  # in a task's metadata: {"urls": […]}, or {"cause": …, "mend": …}


def as_seen(task: Task, sees_images: bool) -> Task:
    """The task for a model that does, or does not, take what a column offers."""
    offer = task.metadata.get(OFFERED)
    if offer and not sees_images:
        return _with(task, metadata={k: v for k, v in task.metadata.items() if k != OFFERED})
    if offer and "cause" in offer:
        raise BadImage(offer["cause"], mend=offer["mend"], where=task.where)
    return task


def with_task_images(messages: list[Message], task: Task) -> list[Message]:
    """Tidy messages, with what the task offers, and its images that were quoted by their label."""
    given = task.input if isinstance(task.input, list) else ()
    held = (one.get("images") for one in given if isinstance(one, dict))
    own = {k: url for images in held if isinstance(images, dict) for k, url in images.items()}
    if own:
        messages = [_with_quoted(message, own) for message in messages]
    return with_images(messages, urls) if (urls := _offered(task)) else messages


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
    prompt = task.input if isinstance(task.input, str) else without_image_data(task.input)
    return [*map(label_of, urls), prompt] if (urls := _offered(task)) else prompt


def _offered(task: Task) -> Sequence[str]:
    urls: Sequence[str] = task.metadata[OFFERED].get("urls", ()) if OFFERED in task.metadata else ()
    return urls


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
