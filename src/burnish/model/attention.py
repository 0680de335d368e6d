"""Attention over a forest: each node sees its ancestors and itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from burnish.forest import Forest

TILE_QUERIES = 128
# A tile with more keys keeps nothing between passes, or memory would grow with length squared.
MAX_KEPT_KEYS = 512
_KEY_MULTIPLE = 32  # oneDNN compiles a kernel for each shape that it meets, so we make few


class ForestAttention:
    """Takes the queries in tiles, and shows each tile only the nodes that one of them can see.

    Scores are float32, as in the sampler. The other products run in `dtype`.
    """

    def __init__(
        self,
        forest: Forest,
        queries: Sequence[int],
        window: int | None,
        device: torch.device,
        dtype: torch.dtype,
        rows: Sequence[int] | None = None,
    ) -> None:
        """Node `i` will be found in row `rows[i]` of the keys and values, or else in row `i`."""
        self._dtype = dtype
        nodes = torch.tensor([forest.ends, forest.positions, rows or range(len(forest))])
        self._tiles = [
            _Tile(tile, nodes, window, device) for tile in torch.tensor(queries).split(TILE_QUERIES)
        ]

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """All are [tokens, heads, width]."""
        mixed: Tensor = _Attend.apply(queries, keys, values, self._tiles, self._dtype)
        return mixed


class _Tile:
    def __init__(
        self, queries: Tensor, nodes: Tensor, window: int | None, device: torch.device
    ) -> None:
        ends, positions, rows = nodes
        earlier = torch.arange(int(queries[-1]) + 1)
        # A node is seen if the first query at or after it lies within its subtree.
        seen = queries[torch.searchsorted(queries, earlier)] < ends[earlier]
        if window:
            seen &= positions[earlier] > positions[queries].min() - window
        keys = earlier[seen]
        padding = -len(keys) % _KEY_MULTIPLE
        key_ends = functional.pad(ends[keys], (0, padding))  # an end of 0 hides the padding
        keys = functional.pad(keys, (0, padding), value=int(keys[0]))
        self.rows = rows[keys].to(device)
        self.is_short = len(keys) <= MAX_KEPT_KEYS
        self._window = window
        self._keys = torch.stack([keys, key_ends, positions[keys]]).to(device)
        self._queries = torch.stack([queries, positions[queries]])[:, :, None, None].to(device)
        self._kept_mask = self._mask() if self.is_short else None

    def gather(self, table: Tensor) -> Tensor:
        """This tile's keys or values, as [head, key, width]."""
        return table.index_select(0, self.rows).transpose(0, 1)

    def weights(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[head, query, key], for scaled queries from `_by_key_head`."""
        scores = queries.float() @ self.gather(keys).float().mT
        mask = self._mask() if self._kept_mask is None else self._kept_mask
        scores.unflatten(1, (len(mask), -1)).add_(mask)
        return scores.softmax(-1)

    def _mask(self) -> Tensor:
        key, end, key_position = self._keys
        query, position = self._queries
        visible = (key <= query) & (query < end)
        if self._window:
            visible &= position - key_position < self._window
        return torch.where(visible, 0.0, -torch.inf)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        tiles: list[_Tile],
        dtype: torch.dtype,
    ) -> Tensor:
        queries = queries * queries.shape[-1] ** -0.5
        mixed = torch.empty_like(queries, dtype=dtype, memory_format=torch.contiguous_format)
        values = values.to(dtype)
        kept = []
        for tile, q, out in zip(tiles, *_in_tiles(queries, mixed), strict=True):
            weights = tile.weights(_by_key_head(q, keys), keys).to(dtype)
            _store(out, weights @ tile.gather(values))
            kept.append(weights if tile.is_short and any(ctx.needs_input_grad) else None)
        if any(ctx.needs_input_grad):
            # Long tiles compute their weights again, and those must be the same weights.
            precision = dtype if all(tile.is_short for tile in tiles) else torch.float32
            ctx.tiles = tiles
            ctx.save_for_backward(queries.to(precision), keys.to(precision), values, mixed, *kept)
        return mixed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        queries, keys, values, mixed, *kept = ctx.saved_tensors
        dtype = values.dtype
        grad_queries, grad_keys, grad_values = (
            torch.zeros(x.shape, device=x.device) for x in (queries, keys, values)
        )
        expected = (grad.float() * mixed).sum(-1, keepdim=True).to(dtype)
        pieces = _in_tiles(queries, grad, expected, grad_queries)
        for tile, weights, *inputs, grad_q in zip(ctx.tiles, kept, *pieces, strict=True):
            q, grad_out, baseline = (_by_key_head(x, keys) for x in inputs)
            if weights is None:
                weights = tile.weights(q, keys).to(dtype)
            grad_scores = (grad_out @ tile.gather(values).mT).sub_(baseline).mul_(weights)
            _store(grad_q, grad_scores @ tile.gather(keys).to(dtype))
            grad_keys.index_add_(
                0, tile.rows, (grad_scores.mT @ q.to(dtype)).transpose(0, 1).float()
            )
            grad_values.index_add_(0, tile.rows, (weights.mT @ grad_out).transpose(0, 1).float())
        return grad_queries.mul_(queries.shape[-1] ** -0.5), grad_keys, grad_values, None, None


def _in_tiles(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return [tensor.split(TILE_QUERIES) for tensor in tensors]


def _by_key_head(x: Tensor, keys: Tensor) -> Tensor:
    """[token, head, n] as [key head, each token's heads that share it, n]."""
    return torch.unflatten(x, 1, (keys.shape[1], -1)).transpose(0, 1).flatten(1, 2)


def _store(destination: Tensor, by_key_head: Tensor) -> None:
    grouped = destination.unflatten(1, (len(by_key_head), -1)).transpose(0, 1)
    grouped.copy_(by_key_head.view(grouped.shape))
