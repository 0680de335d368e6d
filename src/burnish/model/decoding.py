"""The tuned decoder's cached keys and values, and its attention while generating."""

from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.forest import Forest
from burnish.model.attention import ForestAttention
from burnish.model.decoder import Attend, BlockLora, Decoder
from burnish.model.lora import Adapter
from burnish.model.reply_batch import ReplyBatch, fitted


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

    def prefill(
        self, forest: Forest, slots: Sequence[int], fresh: Sequence[int], adapter: Adapter | None
    ) -> None:
        decoder = self._decoder
        windows = decoder.shape.windows
        self._pool = fitted(self._pool, {2: max(slots) + 1})
        attention = {
            window: ForestAttention(forest, fresh, window, decoder.device, decoder.dtype, slots)
            for window in set(windows)
        }
        columns = torch.tensor([forest.tokens, forest.positions, slots], device=decoder.device)
        tokens, positions, fresh_slots = columns[:, list(fresh)]

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            pool = self._pool[layer]
            pool[:, fresh_slots] = torch.stack([keys, values])
            if not len(queries):
                return queries
            return attention[windows[layer]](queries, pool[0], pool[1])

        # No logits are needed, so the last layer stops at its keys and values.
        decoder.forward(tokens, positions, self._lora(adapter), attend, wanted=tokens[:0])

    def add(self, groups: Sequence[tuple[Sequence[int], int]], max_tokens: int) -> None:
        self._batch.add(self._pool, groups, max_tokens)

    def step(self, tokens: Sequence[int], adapter: Adapter | None) -> Tensor:
        """Rows that have so far written the same reply go through the layers as one."""
        device = self._decoder.device
        nodes = self._batch.follow(tokens)
        positions, attend = self._batch.advance()
        fed = torch.tensor(tokens, device=device)
        row_of = {node: row for row, node in enumerate(nodes)}
        if len(row_of) == len(nodes):
            return self._logits(fed, positions, adapter, attend)
        chosen = torch.tensor(list(row_of.values()), device=device)
        spread = torch.tensor(nodes, device=device)

        def attend_in_every_row(layer: int, *inputs: Tensor) -> Tensor:
            return attend(layer, *(x.index_select(0, spread) for x in inputs))[chosen]

        logits = self._logits(fed[chosen], positions[chosen], adapter, attend_in_every_row)
        return logits.index_select(0, spread)

    def keep(self, rows: Sequence[int]) -> None:
        if rows:
            self._batch.keep(rows)
        else:  # gives the memory back, for the learner
            self._batch = ReplyBatch(self._decoder.shape, self._decoder.device)

    def _logits(
        self, tokens: Tensor, positions: Tensor, adapter: Adapter | None, attend: Attend
    ) -> Tensor:
        hidden = self._decoder.forward(tokens, positions, self._lora(adapter), attend)
        return self._decoder.head.forward(hidden)

    def _lora(self, adapter: Adapter | None) -> list[BlockLora]:
        if adapter is not self._adapter:
            self._adapter, self._fused = adapter, self._decoder.fuse(adapter)
        return self._fused
