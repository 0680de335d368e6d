"""Attention over a forest: each node sees its ancestors and itself."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from burnish.forest import Forest

TILE_QUERIES = 128
# A tile with more keys keeps nothing between passes, or memory would grow with length squared.
MAX_KEPT_KEYS = 512
_KEY_MULTIPLE = 32  # oneDNN compiles a kernel for each shape that it meets, so we make few

# From the gradient of the result: that of the queries, and [row, keys' then values' heads, width].
# It is given the keys and values again, so that a copy of a long context need not be kept.
AttendBack = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Attended(NamedTuple):
    mixed: Tensor
    pull_back: Callable[[Tensor], Tensor] | None = None  # to the gradient of all the heads


class Attention(Protocol):
    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, AttendBack]:
        """All are [token, head, width], in float32."""


class TiledAttention:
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
        self._dtype = dtype
        nodes = torch.tensor([forest.ends, forest.positions, rows or range(len(forest))])
        self._tiles = [
            _Tile(tile, nodes, window, device) for tile in torch.tensor(queries).split(TILE_QUERIES)
        ]

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, AttendBack]:
        dtype, scale = self._dtype, queries.shape[-1] ** -0.5
        mixed = torch.empty_like(queries, dtype=dtype, memory_format=torch.contiguous_format)
        kept = []
        for tile, q, out in zip(self._tiles, *_in_tiles(queries, mixed), strict=True):
            weights = tile.weights(_by_key_head(q * scale, keys), keys).to(dtype)
            _store(out, weights @ tile.gather(values).to(dtype))
            kept.append(weights if tile.is_short else None)

        def pull_back(grad: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            grad_queries = torch.empty(queries.shape, device=queries.device)
            grad_table = keys.new_zeros(len(keys), 2 * keys.shape[1], keys.shape[2])
            expected = (grad.float() * mixed).sum(-1, keepdim=True).to(dtype)
            pieces = _in_tiles(queries * scale, grad, expected, grad_queries)
            for tile, weights, *inputs, grad_q in zip(self._tiles, kept, *pieces, strict=True):
                q, grad_out, baseline = (_by_key_head(x, keys) for x in inputs)
                if weights is None:
                    weights = tile.weights(q, keys).to(dtype)
                slopes = (grad_out @ tile.gather(values).to(dtype).mT).sub_(baseline).mul_(weights)
                _store(grad_q, slopes @ tile.gather(keys).to(dtype))
                by_head = torch.cat([slopes.mT @ q.to(dtype), weights.mT @ grad_out])
                grad_table.index_add_(0, tile.rows, by_head.transpose(0, 1).float())
            return grad_queries.mul_(scale), grad_table

        return mixed, pull_back


class _Tile:
    def __init__(
        self, queries: Tensor, nodes: Tensor, window: int | None, device: torch.device
    ) -> None:
        ends, positions, rows = nodes
        keys = seen_by(queries, ends, positions, window)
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


def seen_by(queries: Tensor, ends: Tensor, positions: Tensor, window: int | None) -> Tensor:
    """The nodes that one of these ascending queries may see."""
    earlier = torch.arange(int(queries[-1]) + 1)
    # A node is seen if the first query at or after it lies within its subtree.
    seen = queries[torch.searchsorted(queries, earlier)] < ends[earlier]
    if window:
        seen &= positions[earlier] > positions[queries].min() - window
    return earlier[seen]


def _in_tiles(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return [tensor.split(TILE_QUERIES) for tensor in tensors]


def _by_key_head(x: Tensor, keys: Tensor) -> Tensor:
    """[token, head, n] as [key head, each token's heads that share it, n]."""
    return torch.unflatten(x, 1, (keys.shape[1], -1)).transpose(0, 1).flatten(1, 2)


def _store(destination: Tensor, by_key_head: Tensor) -> None:
    grouped = destination.unflatten(1, (len(by_key_head), -1)).transpose(0, 1)
    grouped.copy_(by_key_head.view(grouped.shape))
