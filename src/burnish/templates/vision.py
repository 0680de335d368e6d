"""A vision-language model's processor: what ids stand for an image, and what the model is given."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.errors import InputError, shorten, suggest
from burnish.images import ImageToken
from burnish.images.files import BadImage, bytes_of, pixels_of
from burnish.images.parts import LABEL, check_count
from burnish.templates.tokens import BREAK
from burnish.types import Ids, Message

if TYPE_CHECKING:
    from PIL.Image import Image

# Between Unicode noncharacters, an image's number in the conversation and its digest.
TAG = re.compile("(\ufdd1\\d+:[0-9a-f]{64}\ufdd2)")

_REMEMBERED_IMAGES = 1_000_000
_FOR_EACH_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_NOT_OPTIONS = {"return_tensors", "device", "data_format", "input_data_format"}


@dataclass(frozen=True)
class Spelling:
    """The text that takes an image's place, and how many placeholders are in it."""

    text: str
    placeholders: int


class Vision:
    def __init__(
        self, folder: Path, config: Mapping[str, Any], trusted: bool, options: Mapping[str, Any]
    ) -> None:
        """The processor is loaded when an image or an option needs it."""
        self._folder, self._config, self._trusted = folder, config, trusted
        self._options = dict(options)
        self._spellings: dict[tuple[int, int], Spelling] = {}  # by the image's size
        self._sizes: dict[str, tuple[int, int]] = {}  # by the digests of those found whole
        if options:
            self._check_options()

    @classmethod
    def of(cls, folder: Path, trusted: bool, options: Mapping[str, Any]) -> "Vision | None":
        if "vision_config" in (config := _read_json(folder / "config.json")):
            return cls(folder, config, trusted, options)
        if options:
            cause = "image_processor would be ignored, because the model reads only text."
            raise InputError(cause, key="image_processor", mend="Remove the table.")
        return None

    @property
    def chat_template(self) -> str | None:
        """The processor's, where it has a file of its own."""
        return _read_json(self._folder / "chat_template.json").get("chat_template")

    @property
    def token(self) -> str:
        """What a chat template writes for an image."""
        return str(self._processor.image_token)

    def spelled(self, text: str, images: Mapping[str, bytes]) -> str:
        return TAG.sub(lambda tag: self._spelling(tag[0], images).text, text)

    def marked(self, ids: Ids, text: str, images: Mapping[str, bytes]) -> Ids:
        """The ids of `text` as spelled, with each placeholder standing for its own image."""
        placeholder, tokens = self._placeholder, list[int]()
        for tag in TAG.findall(text):
            token = ImageToken(placeholder, images[tag], int(tag[1:].split(":")[0]), self.inputs)
            tokens += [token] * self._spelling(tag, images).placeholders
        if tokens and ids.count(placeholder) != len(tokens):
            cause = "The conversation's text holds the token that stands for an image."
            raise BadImage(cause, mend=f"Take {self.token} out of it.")
        tokens.reverse()
        return tuple(tokens.pop() if one == placeholder and tokens else one for one in ids)

    def inputs(self, images: Sequence[bytes]) -> dict[str, Any]:
        processed = self._process(list(map(pixels_of, images)))
        return {name: value for name, value in processed.items() if name not in _FOR_EACH_TOKEN}

    def _spelling(self, tag: str, images: Mapping[str, bytes]) -> Spelling:
        if (digest := tag.partition(":")[2]) not in self._sizes:
            image = pixels_of(images[tag])
            if image.size not in self._spellings:
                self._spellings[image.size] = self._spell([image])
            if len(self._sizes) >= _REMEMBERED_IMAGES:  # a server meets new ones for ever
                self._sizes.clear()
            self._sizes[digest] = image.size
        return self._spellings[self._sizes[digest]]

    def _spell(self, images: "list[Image]") -> Spelling:
        try:
            ids = self._process(images)["input_ids"][0].tolist()
        except InputError:
            raise
        except Exception as error:  # each processor fails in its own way
            size = "{} x {}".format(*images[0].size)
            cause = f"The model's processor rejects an image of {size}: {shorten(error, 160)}"
            raise BadImage(cause, mend="Resize it, or change image_processor.") from None
        text = self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return Spelling(text, ids.count(self._placeholder))

    def _process(
        self, images: "list[Image]", options: Mapping[str, Any] | None = None
    ) -> Mapping[str, Any]:
        processed: Mapping[str, Any] = self._processor(
            text=[self.token * len(images)],
            images=[images],
            images_kwargs=dict(self._options if options is None else options),
            add_special_tokens=False,
            return_tensors="pt",
        )
        if "cross_attention_mask" in processed or self._placeholder not in processed["input_ids"]:
            raise _unsupported("does not put an image among the tokens")
        return processed

    def check_several(self) -> None:
        if not self._spells_each_alone:
            raise _unsupported("writes an image otherwise when there are several")

    @cached_property
    def _spells_each_alone(self) -> bool:
        """If not, a later image would change the ids of an earlier turn."""
        return self._spell([_blank()] * 2).text == self._spell([_blank()]).text * 2

    @cached_property
    def _placeholder(self) -> int:
        """Gemma's is not the token that its template writes."""
        named = self._config.get("image_token_id", self._config.get("image_token_index"))
        found = self._processor.tokenizer.convert_tokens_to_ids(self.token)
        return int(found if named is None else named)

    @cached_property
    def _processor(self) -> Any:
        try:
            processor = _load_processor(self._folder, self._trusted)
        except Exception as error:
            raise BadImage(
                f"Cannot load the model's image processor: {shorten(error, 200)}",
                key="model",
                mend="Use a model that has a preprocessor_config.json, and install what it needs.",
            ) from None
        if not all(getattr(processor, name, None) for name in ("image_processor", "image_token")):
            raise _unsupported("has no token for an image")
        return processor

    def _check_options(self) -> None:
        known = self._processor.image_processor.valid_kwargs.__annotations__.keys() - _NOT_OPTIONS
        for name in sorted(self._options.keys() - known):
            raise InputError(
                f"The model's image processor has no option {shorten(name)!r}.",
                key=f"image_processor.{name}",
                mend=suggest(name, known),
            )
        try:
            self._process([_blank()])
            self._check_tiles()
        except InputError:
            raise
        except Exception as error:
            cause = f"The model's image processor rejects these options: {shorten(error, 200)}"
            mend = "Give each in the form that the model's preprocessor_config.json has."
            raise InputError(cause, key="image_processor", mend=mend) from None

    def _check_tiles(self) -> None:
        """A tile of another size cannot fill the same tokens. Other misfits show when it is run."""
        side = (self._config["vision_config"] or {}).get("image_size")
        if not isinstance(side, int):
            return
        usual, chosen = (self._tiling(side, options) for options in ({}, self._options))
        if usual[0] == (side, side) != chosen[0] and usual[1] == chosen[1]:
            raise InputError(
                "image_processor makes tiles of {} x {} pixels, ".format(*chosen[0])
                + f"and the model takes only {side} x {side}.",
                key="image_processor",
                mend="Remove the option that sets their size.",
            )

    def _tiling(self, side: int, options: Mapping[str, Any]) -> tuple[Ids, float]:
        """The height and width of a tile, and the tokens for one."""
        processed = self._process([_blank(side)], options)
        shape = tuple(getattr(processed.get("pixel_values"), "shape", ()))
        tokens = int((processed["input_ids"] == self._placeholder).sum())
        return shape[-2:], tokens / math.prod(shape[:-3])


def tagged(messages: Sequence[Message]) -> tuple[list[Message], dict[str, bytes]]:
    """Messages with a tag in place of each image's label, and each tag's image."""
    images: dict[str, bytes] = {}

    def with_tags(message: Message) -> Message:
        # A tag that a message spells out must stay text.
        text = TAG.sub(lambda tag: tag[0][0] + BREAK + tag[0][1:], message["content"])
        pieces = LABEL.split(text)
        for place, piece in enumerate(pieces):
            if url := message.get("images", {}).get(piece):
                data = bytes_of(url)
                pieces[place] = f"\ufdd1{len(images)}:{hashlib.sha256(data).hexdigest()}\ufdd2"
                images[pieces[place]] = data
                check_count(len(images))
        return {k: v for k, v in message.items() if k != "images"} | {"content": "".join(pieces)}

    return list(map(with_tags, messages)), images


def as_parts(message: Message) -> Message:
    """In the form that a processor's chat template takes."""
    pieces = [*filter(None, TAG.split(message["content"]))] or [""]
    parts = [{"type": "image"} if TAG.match(p) else {"type": "text", "text": p} for p in pieces]
    return message | {"content": parts}


def _load_processor(folder: Path, trusted: bool) -> Any:
    from transformers import PROCESSOR_MAPPING, AutoConfig, AutoProcessor

    try:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=trusted)
    except (ImportError, ValueError):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        own: Any = PROCESSOR_MAPPING.get(type(config), None)
        if own is None or "video_processor" not in own.get_attributes():
            raise
    # Only its video processor needs torchvision, and that is never called.
    unchecked = {"check_argument_for_proper_class": lambda *_: None}
    without_video: Any = type(own.__name__, (own,), unchecked)
    return without_video.from_pretrained(folder, video_processor={})


def _blank(side: int = 224) -> "Image":
    from PIL import Image

    return Image.new("RGB", (side, side))


def _unsupported(habit: str) -> BadImage:
    cause = f"The model's processor {habit}, which Burnish does not support."
    return BadImage(cause, key="model", mend="Choose another model, such as SmolVLM or Qwen-VL.")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, TypeError, ValueError):
        cause = f"The model's {path.name} is damaged."
        raise InputError(cause, where=str(path), mend="Download the model again.") from None
