"""A transformers model, cut at its head: hidden states before the cut, and logits after it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from burnish.model.general.vision import Vision
from burnish.types import Ids


class Pass(NamedTuple):
    hidden: Tensor  # [row, token, width]: what the head would read
    logits: Tensor  # [row, vocabulary]: after each row's last token
    cache: Any


class Network:
    """Both halves run the model's own `forward`, so no family's arithmetic is repeated here."""

    def __init__(self, model: Any, device: torch.device, on_progress: Callable[[], None]) -> None:
        self.device = device
        self._model, self._on_progress = model, on_progress
        self._head: nn.Module = model.get_output_embeddings()
        self._accepted = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in self._accepted else "past_key_values"
        self._vision = Vision(model, device)
        self._one_token = torch.zeros(1, 1, dtype=torch.long, device=device)
        self._trunk, self._trunk_output = self._find_trunk()

    def read(self, sequences: Sequence[Ids], use_cache: bool = False) -> Pass:
        """From their start. One with images comes alone; shorter ones are padded at their end."""
        longest = max(map(len, sequences))
        with self._vision.showing(sequences[0]) as shown:
            rows = [(*ids, *[0] * (longest - len(ids))) for ids in (shown.ids, *sequences[1:])]
            ids = torch.tensor(rows, device=self.device)
            inputs = {"attention_mask": torch.ones_like(ids), "use_cache": use_cache}
            result, output = self._run(ids, inputs | shown.inputs)
            self._vision.remember(shown, output)
        return result

    def next_position(self, ids: Ids) -> int:
        """After the sequence just read. An image may take fewer positions than tokens."""
        shift = getattr(self._trunk, "rope_deltas", None) if min(ids) < 0 else None
        return len(ids) + (0 if shift is None else int(shift))

    def extend(self, tokens: Tensor, cache: Any, attended: Tensor, positions: Tensor) -> Tensor:
        """Adds a token to each row of the cache, and returns the logits for the next."""
        inputs = {"use_cache": True, self._cache_name: cache}
        if not all(cache.is_linear):  # a model without attention would multiply by the mask
            inputs["attention_mask"] = attended
        if "position_ids" in self._accepted:
            inputs["position_ids"] = positions[:, None]
        return self._run(tokens[:, None], inputs)[0].logits

    def logits(self, hidden: Tensor) -> Tensor:
        """The head and what follows it, such as a scale or a soft cap. The trunk is skipped."""
        self._trunk.forward = lambda *_, **__: self._trunk_output
        try:
            with self._head.register_forward_pre_hook(lambda *_: hidden[None]):
                logits: Tensor = self.whole(self._one_token)[0]
        finally:
            del self._trunk.forward
        return logits

    def whole(self, ids: Tensor) -> Tensor:
        """The logits of every token, as the model gives them to anyone."""
        logits: Tensor = self._model(input_ids=ids, use_cache=False).logits
        return logits

    def _run(self, ids: Tensor, inputs: dict[str, Any]) -> tuple[Pass, Any]:
        seen: list[Tensor] = []

        def pass_on_the_last_token(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            seen.append(arguments[0])
            return arguments[0][:, -1:].detach()

        self._on_progress()
        with self._head.register_forward_pre_hook(pass_on_the_last_token):
            output = self._model(input_ids=ids, **inputs)
        return Pass(seen[0], output.logits[:, -1], output.get(self._cache_name)), output

    @torch.no_grad()
    def _find_trunk(self) -> tuple[nn.Module, Any]:
        """The largest part that the model calls before its head, and an output of that part."""
        outputs: dict[nn.Module, Any] = {}
        embeddings = self._model.get_input_embeddings()
        hooks = [
            part.register_forward_hook(lambda part, _, output: outputs.update({part: output}))
            for part in self._model.modules()
            if embeddings in (inside := set(part.modules())) and self._head not in inside
        ]
        self.whole(self._one_token)
        for hook in hooks:
            hook.remove()
        return outputs.popitem()
