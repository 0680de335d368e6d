"""The tuned decoder's cached keys and values, and its attention while generating."""

from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.forest import Forest
from burnish.model.attention import Attended
from burnish.model.decoder import Decoder, FusedAdapter
from burnish.model.lora import Adapter
from burnish.model.native.operations import NativeOperations
from burnish.model.native.step import NativeStep
from burnish.model.reply_batch import ReplyBatch, fitted
from burnish.model.step import Step, TorchStep


class TunedDecoding:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        shape = decoder.shape
        self._pool = torch.zeros(  # [layer, keys or values, slot, head, width]
            (shape.layers, 2, 0, shape.kv_heads, shape.head_width),
            device=decoder.device,
        )
        self._batch = ReplyBatch(shape, decoder.device)
        self._adapter: Adapter | None = None
        self._fused = decoder.fuse(None)
        self._step = _step_of(decoder, self._fused)

    def prefill(
        self, forest: Forest, slots: Sequence[int], fresh: Sequence[int], adapter: Adapter | None
    ) -> None:
        decoder = self._decoder
        shape = decoder.shape
        self._pool = fitted(self._pool, {2: max(slots) + 1})
        attention = {
            window: decoder.operations.over_forest(forest, fresh, window, slots)
            for window in set(shape.windows)
        }
        columns = torch.tensor([forest.tokens, forest.positions, slots], device=decoder.device)
        tokens, positions, fresh_slots = columns[:, list(fresh)]

        def attend(layer: int, heads: Tensor) -> Attended:
            pool, queries = self._pool[layer], heads[:, : shape.heads]
            pool[:, fresh_slots] = heads[:, shape.heads :].unflatten(1, (2, -1)).transpose(0, 1)
            if layer == shape.layers - 1:
                return Attended(queries[:0])
            return Attended(attention[shape.windows[layer]](queries, pool[0], pool[1])[0])

        # No logits are needed, so the last layer stops at its keys and values.
        self._use(adapter)
        decoder.forward(tokens, positions, self._fused, attend, wanted=tokens[:0])

    def add(self, groups: Sequence[tuple[Sequence[int], int]], max_tokens: int) -> None:
        self._batch.add(self._pool, groups, max_tokens)

    def step(self, tokens: Sequence[int], adapter: Adapter | None) -> Tensor:
        self._use(adapter)
        places, device = self._batch.advance(tokens), self._decoder.device
        fed = [(tokens[row], sum(places.rows[row][1:])) for row in places.firsts]
        hidden = self._step(*torch.tensor(fed, device=device).unbind(1), places)
        logits = self._decoder.head.forward(hidden)
        return logits if len(logits) == len(tokens) else logits[places.nodes]

    def keep(self, rows: Sequence[int]) -> None:
        if rows:
            self._batch.keep(rows)
        else:  # gives the memory back, for the learner
            self._batch = ReplyBatch(self._decoder.shape, self._decoder.device)

    def _use(self, adapter: Adapter | None) -> None:
        if adapter is not self._adapter:
            self._adapter, self._fused = adapter, self._decoder.fuse(adapter)
            self._step = _step_of(self._decoder, self._fused)


def _step_of(decoder: Decoder, adapter: FusedAdapter) -> Step:
    if isinstance(decoder.operations, NativeOperations):
        return NativeStep(decoder.operations.library, decoder, adapter)
    return TorchStep(decoder, adapter)
