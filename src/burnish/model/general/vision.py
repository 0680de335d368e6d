"""Shows a model the images among a sequence's ids, and remembers what its vision tower saw."""

import inspect
import re
import traceback
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from burnish.errors import InputError, shorten
from burnish.images import ImageToken, image_inputs, with_placeholders
from burnish.types import Ids

REMEMBERED_BYTES = 500_000_000
_ENCODED = "mm_encoder_outputs"  # how a model accepts its vision tower's output in place of pixels
_MARKS = ("mm_token_type_ids", "token_type_ids")  # the names for "1 at an image's tokens"
# Where transformers' models encode images and put them among the tokens, and how shapes fail there.
_IMAGE_STEPS = {"get_image_features", "get_placeholder_mask", "inputs_merger"}
_MISFIT = re.compile(r"size|shape|match|divisible", re.IGNORECASE)


@dataclass(frozen=True)
class Shown:
    ids: Ids
    inputs: dict[str, Any]
    images: Ids = ()


class Vision:
    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device
        self._accepted = inspect.signature(model.forward).parameters
        self._encoded: OrderedDict[Ids, tuple[dict[str, Any], int]] = OrderedDict()

    @contextmanager
    def showing(self, ids: Ids) -> Iterator[Shown]:
        """What to call the model with, inside the block."""
        if min(ids) >= 0:
            yield Shown(ids, {})
            return
        cross = getattr(self._model.config.get_text_config(), "cross_attention_layers", None)
        if cross or "pixel_values" not in self._accepted:
            raise InputError(
                "This model does not take images in place of placeholder tokens.",
                key="model",
                mend="Choose one that does, such as SmolVLM, a Qwen-VL or Gemma 3.",
            )
        images = tuple(dict.fromkeys(int(one) for one in ids if one < 0))
        inputs = self._inputs(ids, images)
        for name in [name for name in _MARKS if name in self._accepted][:1]:
            inputs[name] = torch.tensor([[int(one < 0) for one in ids]], device=self._device)
        # A reply may hold the placeholder's id. The model would look for an image to put there,
        # so only its embedding table gets to see that id.
        placeholders = {one.placeholder for one in ids if isinstance(one, ImageToken)}
        strays = [place for place, one in enumerate(ids) if one in placeholders]
        harmless = min(set(range(len(placeholders) + 1)) - placeholders)

        def restore_strays(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor | None:
            if not strays or arguments[0].shape != (1, len(ids)):
                return None
            restored = arguments[0].clone()
            restored[0, strays] = restored.new_tensor([ids[place] for place in strays])
            return restored

        disguised = with_placeholders([harmless if one in placeholders else one for one in ids])
        embeddings = self._model.get_input_embeddings()
        with embeddings.register_forward_pre_hook(restore_strays), _explaining_misfits():
            yield Shown(disguised, inputs, images)

    def remember(self, shown: Shown, output: Any) -> None:
        """The tower is frozen, so its output holds for every adapter."""
        seen = output.get("image_outputs")
        if seen is None or _ENCODED not in self._accepted or shown.images in self._encoded:
            return
        if seen.get("pooler_output") is not None:  # the language model reads this, which is small
            seen = replace(seen, last_hidden_state=None, hidden_states=None)
        inputs = {
            name: value
            for name, value in shown.inputs.items()
            if not name.startswith("pixel_") and name not in _MARKS
        } | {_ENCODED: {"image": seen}}
        self._encoded[shown.images] = inputs, _bytes(inputs)
        while sum(size for _, size in self._encoded.values()) > REMEMBERED_BYTES:
            self._encoded.popitem(last=False)

    def _inputs(self, ids: Ids, images: Ids) -> dict[str, Any]:
        if images in self._encoded:
            self._encoded.move_to_end(images)
            return dict(self._encoded[images][0])
        return {name: self._placed(value) for name, value in image_inputs(ids).items()}

    def _placed(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(self._device, self._model.dtype if value.is_floating_point() else None)


@contextmanager
def _explaining_misfits() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        steps = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        if not steps & _IMAGE_STEPS or not _MISFIT.search(str(error)) or "memory" in str(error):
            raise
        raise InputError(
            f"The model cannot take an image as its processor prepared it: {shorten(error, 200)}",
            key="image_processor",
            mend="Remove the options of image_processor that change an image's size or shape. "
            "If there are none, use the preprocessor_config.json that belongs to the model.",
        ) from None


def _bytes(value: Any) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_bytes, value))
    return value.nbytes if isinstance(value, Tensor) else 0
