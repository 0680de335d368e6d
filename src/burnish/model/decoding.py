"""The tuned decoder's cached keys and values, and its attention while generating."""

from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.forest import Forest
from burnish.model.attention import Attended
from burnish.model.decoder import AttendInLayer, Decoder, FusedAdapter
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
        decoder.forward(tokens, positions, self._lora(adapter), attend, wanted=tokens[:0])

    def add(self, groups: Sequence[tuple[Sequence[int], int]], max_tokens: int) -> None:
        self._batch.add(self._pool, groups, max_tokens)

    def step(self, tokens: Sequence[int], adapter: Adapter | None) -> Tensor:
        """Rows that have so far written the same reply go through the layers as one."""
        device = self._decoder.device
        nodes = self._batch.follow(tokens)
        places = self._batch.advance()
        attention = self._decoder.operations.over_replies(places)
        fed, positions = torch.tensor([tokens, places.positions], device=device)
        row_of = {node: row for row, node in enumerate(nodes)}
        if len(row_of) == len(nodes):
            return self._logits(fed, positions, adapter, lambda *new: Attended(attention(*new)))
        chosen = torch.tensor(list(row_of.values()), device=device)
        spread = torch.tensor(nodes, device=device)

        def attend_in_every_row(layer: int, heads: Tensor) -> Attended:
            return Attended(attention(layer, heads.index_select(0, spread)).index_select(0, chosen))

        logits = self._logits(fed[chosen], positions[chosen], adapter, attend_in_every_row)
        return logits.index_select(0, spread)

    def keep(self, rows: Sequence[int]) -> None:
        if rows:
            self._batch.keep(rows)
        else:  # gives the memory back, for the learner
            self._batch = ReplyBatch(self._decoder.shape, self._decoder.device)

    def _logits(
        self, tokens: Tensor, positions: Tensor, adapter: Adapter | None, attend: AttendInLayer
    ) -> Tensor:
        hidden = self._decoder.forward(tokens, positions, self._lora(adapter), attend)
        return self._decoder.head.forward(hidden)

    def _lora(self, adapter: Adapter | None) -> FusedAdapter:
        if adapter is not self._adapter:
            self._adapter, self._fused = adapter, self._decoder.fuse(adapter)
        return self._fused
