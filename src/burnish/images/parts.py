"""Images in messages.

A tidy message keeps its content as text, with a label such as `[image 3fa2b1c9d0e1]` where each
image stands. Its `images` give each label's data URL. A label digests its image, so whatever
compares, hashes or shows the text tells images apart.
"""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.images.files import BadImage, data_url, unwrapped
from burnish.images.sight import SIGHT
from burnish.types import Message

MAX_IMAGES = 64  # in one conversation
LABEL = re.compile(r"(\[image [0-9a-f]{12}\])")
PLACE = "<image>"  # where LLaVA-style data puts a column's image

_TYPES = ("image", "image_url", "input_image")
_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,[A-Za-z0-9+/=]{16,}")
_folder = Path()


def start_paths_at(folder: Path) -> None:
    """For the whole process, which is a worker that plays one environment."""
    global _folder
    _folder = folder


def read_image(source: Any) -> str:
    return data_url(source, _folder)


def label_of(url: str) -> str:
    return f"[image {hashlib.sha256(url.encode()).hexdigest()[:12]}]"


def content_and_images(message: Mapping[str, Any]) -> tuple[str, dict[str, str]] | None:
    """As a tidy message holds them. None for one without images."""
    if not (parts := _parts_of(message)):
        return None
    check_count(sum(map(_is_image, parts)))
    content, images = "", {}
    for part in parts:
        if _is_image(part):
            url = read_image(part)
            images[label := label_of(url)] = url
        content += label if _is_image(part) else part["text"]
    return content, images


def check_count(images: int) -> None:
    if images > MAX_IMAGES:
        cause = f"The conversation has more than {MAX_IMAGES} images."
        raise BadImage(cause, mend="Show fewer, or drop the oldest.")


def labels_in(message: Message) -> list[str]:
    """Of a tidy message's images, in order, and as often as each is shown."""
    images = message.get("images")
    return [one for one in LABEL.findall(message["content"]) if one in images] if images else []


def embedded(value: Any, read: Callable[[Any], str] = read_image) -> Any:
    """Messages whose images are data URLs, and so need no file. Anything else stays as it is."""
    if isinstance(value, list | tuple):
        items = [embedded(item, read) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if not isinstance(value, dict):
        return value
    if "messages" in value:
        listed = embedded(value["messages"], read)
        return value if listed is value["messages"] else value | {"messages": listed}
    if not {"role", "from"} & value.keys() or _is_tidy(value) or not (parts := _parts_of(value)):
        return value
    content = [_part(read(part)) if _is_image(part) else part for part in parts]
    if _listed_beside(value):
        value = {key: item for key, item in value.items() if key != "images"}
    return value | {"content" if "content" in value else "value": content}


def with_images(messages: Sequence[Message], urls: Sequence[str]) -> list[Message]:
    """Each takes the place of a user's `<image>`, or else goes ahead of the first user message.

    Tidy messages that open with images of their own stay as they are.
    """
    shown = [dict(message) for message in messages]
    asking = [message for message in shown if message["role"] == "user"]
    if not asking or "images" in asking[0]:
        return shown
    ahead = ""
    for url in urls:
        label = label_of(url)
        message = next((one for one in asking if PLACE in one["content"]), asking[0])
        ahead += "" if PLACE in message["content"] else label
        message["content"] = message["content"].replace(PLACE, label, 1)
        message["images"] = message.get("images", {}) | {label: url}
    asking[0]["content"] = ahead + asking[0]["content"]
    return shown


def has_images(messages: Any) -> bool:
    listed = messages if isinstance(messages, list | tuple) else ()
    return any(isinstance(message, dict) and _parts_of(message) for message in listed)


def without_image_data(value: Any) -> Any:
    """Messages or a task's input, with each image as its label: for records, logs and hashes."""
    if isinstance(value, str):
        return _DATA_URL.sub(lambda url: label_of(url[0]), value)
    if isinstance(value, list | tuple):
        return [without_image_data(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _is_image(value) and isinstance(source := unwrapped(value), str) and _DATA_URL.match(source):
        return {"type": "text", "text": label_of(source)}
    kept = (pair for pair in value.items() if pair[0] != "images" or not _is_tidy(value))
    return {key: without_image_data(item) for key, item in kept}


def _is_tidy(message: Mapping[str, Any]) -> bool:
    images, content = message.get("images"), message.get("content")
    is_labelled = isinstance(images, dict) and any(LABEL.fullmatch(str(key)) for key in images)
    return is_labelled and isinstance(content, str)


def _parts_of(message: Mapping[str, Any]) -> list[Any]:
    """Its text and images in order, if it has images and nothing else."""
    content: Any = message.get("content", message.get("value"))
    if "images" in message and _is_tidy(message):
        beside = message["images"]
        # Code that rewrote the text may have lost a label, but still means to show its image.
        lost = [_part(url) for label, url in beside.items() if label not in content]
        pieces = LABEL.split(content)
        return lost + [_part(beside[one]) if one in beside else {"text": one} for one in pieces]
    if listed := _listed_beside(message):
        content = _among(listed, content)
    if not isinstance(content, list | tuple):
        return []
    parts = list(content)
    images = [part for part in parts if _is_image(part)]
    # A tool's result may be a list of data that only speaks of images.
    if message.get("role") == "tool" and not all({"image", "image_url"} & {*one} for one in images):
        return []
    return parts if images and all(_is_image(part) or _is_text(part) for part in parts) else []


def _listed_beside(message: Mapping[str, Any]) -> list[Any]:
    """As Ollama has them. To a text model, that is one more key that means nothing."""
    images = message.get("images")
    if SIGHT.get() == "text" or not isinstance(images, str | list | tuple) or not images:
        return []
    return [
        {"type": "image", "image": one} for one in ([images] if isinstance(images, str) else images)
    ]


def _among(images: list[Any], content: Any) -> list[Any]:
    """Each takes the place of an `<image>`, or else goes ahead."""
    if not isinstance(content, str):
        return [
            *images,
            *(content if isinstance(content, list | tuple) else [content or {"text": ""}]),
        ]
    first, *rest = content.split(PLACE, len(images))
    parts = [*images[len(rest) :], {"type": "text", "text": first}]
    for image, text in zip(images, rest, strict=False):
        parts += [image, {"type": "text", "text": text}]
    return parts


def _part(url: Any) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("type"), str) and part["type"] in _TYPES


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
