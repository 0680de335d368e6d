"""Attention over a forest by torch's FlexAttention: one fused GPU kernel, which skips blocks."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from burnish.errors import shorten
from burnish.forest import Forest
from burnish.model.attention import AttendBack, Attention, TiledAttention, seen_by
from burnish.model.operations import Operations

BLOCK = 128
_NARROWEST_HEAD = 16  # that Triton multiplies


class FlexOperations(Operations):
    def as_attended(self, heads: Tensor) -> Tensor:
        return heads.to(self.dtype).float()

    def over_forest(
        self,
        forest: Forest,
        queries: Sequence[int],
        window: int | None,
        rows: Sequence[int] | None = None,
    ) -> Attention:
        return FlexAttention(block_mask(forest, queries, window, rows, self.device), self.dtype)


class FlexAttention:
    def __init__(self, mask: BlockMask, dtype: torch.dtype) -> None:
        self._mask, self._dtype = mask, dtype

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, AttendBack]:
        def pull_back(grad: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            # The forward pass is repeated, since it may have been the sampler's, without a graph.
            with torch.inference_mode(False), torch.enable_grad():
                inputs = [x.detach().clone().requires_grad_() for x in (queries, keys, values)]
                grad_queries, *table = torch.autograd.grad(self._mix(*inputs), inputs, grad.clone())
            return grad_queries, torch.cat(table, dim=1)

        with torch.inference_mode(False), torch.no_grad():
            return self._mix(queries, keys, values).contiguous(), pull_back

    def _mix(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        (count, _, width), (query_rows, key_rows) = queries.shape, self._mask.seq_lengths

        def by_head(x: Tensor, rows: int) -> Tensor:
            padding = (0, max(0, _NARROWEST_HEAD - width), 0, 0, 0, rows - len(x))
            return functional.pad(x.to(self._dtype), padding).contiguous().transpose(0, 1)[None]

        mixed = compiled()(
            by_head(queries, query_rows),
            by_head(keys, key_rows),
            by_head(values, key_rows),
            block_mask=self._mask,
            scale=width**-0.5,
            enable_gqa=True,
        )
        return mixed[0, :, :count, :width].transpose(0, 1)


@torch.inference_mode(False)
def block_mask(
    forest: Forest,
    queries: Sequence[int],
    window: int | None,
    rows: Sequence[int] | None,
    device: torch.device,
) -> BlockMask:
    """Lists the blocks that hold a seen key, without ever making a mask of every pair."""
    ends, positions, row_of = torch.tensor(
        [forest.ends, forest.positions, rows or range(len(forest))]
    )
    tiles = torch.tensor(queries)[_padded(len(queries)).clamp(max=len(queries) - 1)].view(-1, BLOCK)
    is_seen = torch.zeros(len(forest), dtype=torch.bool)
    shown = torch.zeros(1, 1, len(tiles), len(_padded(len(forest))) // BLOCK, dtype=torch.int32)
    for blocks, tile in zip(shown[0, 0], tiles, strict=True):
        seen = seen_by(tile, ends, positions, window)
        is_seen[seen], blocks[row_of[seen] // BLOCK] = True, 1
    (nodes,) = is_seen.nonzero().T
    keys = torch.zeros(3, len(_padded(int(row_of[nodes].max()) + 1)), dtype=torch.int64)
    keys[:, row_of[nodes]] = torch.stack([nodes, ends[nodes], positions[nodes]])  # others end at 0
    shown = shown[..., : keys.shape[1] // BLOCK].contiguous()

    asking = tiles.flatten()
    too_old = positions[asking] - window if window else torch.full_like(asking, -1)
    query, horizon, key, end, position = (x.int().to(device) for x in (asking, too_old, *keys))

    def is_visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (key[k] <= query[q]) & (query[q] < end[k]) & (position[k] > horizon[q])

    return BlockMask.from_kv_blocks(
        shown.sum(-1, dtype=torch.int32).to(device),
        shown.argsort(dim=-1, descending=True, stable=True).int().to(device),
        BLOCK_SIZE=BLOCK,
        mask_mod=is_visible,
    )


def _padded(count: int) -> Tensor:
    """Whole blocks, and two at least: the compiler makes other kernels for a size of one."""
    return torch.arange(max(2, -(-count // BLOCK)) * BLOCK)


@cache
def compiled() -> Callable[..., Tensor]:
    """With `fullgraph`, a failure is raised. Without it, torch would hold every score instead."""
    options: dict[str, Any] = {"dynamic": True, "fullgraph": True, "recompile_limit": 64}
    return torch.compile(flex_attention, **options)


@cache
def why_not_flex(
    device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, width: int
) -> str | None:
    """Compiles the kernels for such heads, and checks them against plain attention."""
    forest = Forest.of([(0,) * 150 + (branch,) * 100 for branch in (1, 2, 3)])
    asking = range(100, len(forest))  # with as many as keys, it would compile for that case alone
    seeded = torch.Generator().manual_seed(0)
    queries, grad = torch.randn(2, len(asking), heads, width, generator=seeded).to(device)
    keys, values = torch.randn(2, len(forest), kv_heads, width, generator=seeded).to(device)

    def results(attention: Attention) -> Tensor:
        mixed, pull_back = attention(queries, keys, values)
        parts = (mixed.float(), *pull_back(grad.to(dtype), keys, values))
        return torch.cat([part.flatten() for part in parts])

    try:
        found = results(FlexOperations(device, dtype).over_forest(forest, asking, None))
        expected = results(TiledAttention(forest, asking, None, device, dtype))
    except Exception as error:  # from the compiler, Triton or the driver
        return f"FlexAttention failed: {shorten(error)}"
    is_right = (found - expected).norm() < 0.02 * expected.norm()
    return None if is_right else "FlexAttention's results differ from plain attention's"
