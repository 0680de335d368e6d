"""Attention over a forest: each node sees its ancestors and itself."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from burnish.forest import Forest

TILE_QUERIES = 128
# A tile with more keys keeps nothing between passes, or memory would grow with length squared.
MAX_KEPT_KEYS = 1024


class ForestAttention:
    """Takes the queries in tiles, and shows each tile only the nodes that one of them can see."""

    def __init__(
        self, forest: Forest, queries: Sequence[int], window: int | None, device: torch.device
    ) -> None:
        ends, positions = torch.tensor(forest.ends), torch.tensor(forest.positions)
        self._tiles = [
            _Tile(tile, ends, positions, window, device)
            for tile in torch.tensor(queries).split(TILE_QUERIES)
        ]

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, rows: Tensor | None = None
    ) -> Tensor:
        """All are [tokens, heads, width]. Node `i` is row `rows[i]` of the keys, or row `i`."""
        outputs = []
        for tile, tile_queries in zip(self._tiles, queries.split(TILE_QUERIES), strict=True):
            inputs = (tile_queries, keys, values, tile.nodes if rows is None else rows[tile.nodes])
            if tile.is_long and torch.is_grad_enabled():
                outputs.append(checkpoint(tile.attend, *inputs, use_reentrant=False))
            else:
                outputs.append(tile.attend(*inputs))
        return torch.cat(outputs)


class _Tile:
    def __init__(
        self,
        queries: Tensor,
        ends: Tensor,
        positions: Tensor,
        window: int | None,
        device: torch.device,
    ) -> None:
        earlier = torch.arange(int(queries[-1]) + 1)
        # A node is seen if the first query at or after it lies within its subtree.
        seen = queries[torch.searchsorted(queries, earlier)] < ends[earlier]
        if window:
            seen &= positions[earlier] > positions[queries].min() - window
        nodes = earlier[seen]
        self.nodes = nodes.to(device)
        self.is_long = len(nodes) > MAX_KEPT_KEYS
        self._window = window
        self._keys = torch.stack([nodes, ends[nodes], positions[nodes]]).to(device)
        self._queries = torch.stack([queries, positions[queries]])[:, :, None].to(device)
        self._kept_mask: Tensor | None = None

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, rows: Tensor) -> Tensor:
        inputs = (queries, keys.index_select(0, rows), values.index_select(0, rows))
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in inputs)
        mask = self._mask(q.dtype) if self._kept_mask is None else self._kept_mask
        if not self.is_long:
            self._kept_mask = mask
        output = functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return output[0].transpose(0, 1)

    def _mask(self, dtype: torch.dtype) -> Tensor:
        key, end, key_position = self._keys
        query, position = self._queries
        visible = (key <= query) & (query < end)
        if self._window:
            visible &= position - key_position < self._window
        return torch.where(visible, 0.0, -torch.inf).to(dtype)
