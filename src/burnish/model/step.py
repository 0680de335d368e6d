"""A step of generation, in torch."""

from collections import Counter
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from burnish.model.attention import Attended
from burnish.model.caches import PaddedCache
from burnish.model.decoder import Decoder
from burnish.model.reply_batch import Places
from burnish.model.transfer import upload


class Step(Protocol):
    def __call__(self, tokens: Tensor, positions: Tensor, places: Places) -> Tensor:
        """Takes each node's token to its final hidden state, and caches its keys and values."""


@dataclass(frozen=True)
class TorchStep:
    decoder: Decoder

    def __call__(self, tokens: Tensor, positions: Tensor, places: Places) -> Tensor:
        attention = _Attention(places, tokens.device)
        nodes, firsts = upload(places.nodes, tokens.device), upload(places.firsts, tokens.device)
        are_rows = places.nodes_are_rows

        def attend(layer: int, heads: Tensor) -> Attended:
            heads = self.decoder.operations.as_attended(heads)
            if are_rows:
                return Attended(attention(layer, heads))
            return Attended(attention(layer, heads.index_select(0, nodes)).index_select(0, firsts))

        return self.decoder.forward(tokens, positions, places.adapters, attend)[0]


class _Attention:
    """Rows that share a prompt read it together."""

    def __init__(self, places: Places, device: torch.device) -> None:
        assert isinstance(places.prompt_cache, PaddedCache)
        assert isinstance(places.row_cache, PaddedCache)
        shape, rows, replies = places.shape, places.rows, places.row_cache.table
        prompts, prompt_span, longest = map(max, zip(*rows, strict=True))
        self._shape, self._whole_row_cache = shape, replies
        self._spans = [max(1, prompt_span), longest + 1]
        self._prompt_cache = places.prompt_cache.table[:, :, : prompts + 1, :, : self._spans[0]]
        self._row_cache = replies[:, :, : len(rows), :, : self._spans[1]]
        self._grid = _Grid(places, device)
        _, before, own = upload(rows, device).T
        self._masks = {w: _mask(before, own, self._spans, w) for w in set(shape.windows)}
        lanes = torch.arange(len(rows) * shape.kv_heads, device=device).view(len(rows), -1)
        self._next_cells = (lanes * replies.shape[4] + own[:, None]).flatten()

    def __call__(self, layer: int, heads: Tensor) -> Tensor:
        shape, grid = self._shape, self._grid
        queries, *fresh = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        for cells, new in zip(self._whole_row_cache[layer], fresh, strict=True):
            cells.view(-1, shape.head_width).index_copy_(0, self._next_cells, new.flatten(0, 1))
        prompt_keys, prompt_values = self._prompt_cache[layer]
        row_keys, row_values = self._row_cache[layer]
        queries = (queries * shape.head_width**-0.5).unflatten(1, (shape.kv_heads, -1))
        on_prompt = grid.to_rows(grid.to_prompts(queries) @ prompt_keys.mT)
        scores = torch.cat([on_prompt, queries @ row_keys.mT], dim=-1)
        weights = scores.add_(self._masks[shape.windows[layer]]).softmax(-1)
        on_prompt, on_row = weights.split(self._spans, dim=-1)
        mixed = grid.to_rows(grid.to_prompts(on_prompt) @ prompt_values)
        return mixed.add_(on_row @ row_values)


class _Grid:
    """Converts [row, head, query, n] to and from [prompt, head, its rows' queries, n]."""

    def __init__(self, places: Places, device: torch.device) -> None:
        shape = places.shape
        taken: Counter[int] = Counter()
        seated = []
        for index, _, _ in places.rows:
            seated.append((index, taken[index]))
            taken[index] += 1
        prompts, seats, heads = len(taken), max(taken.values()), shape.kv_heads
        prompt, seat = upload(seated, device).T[:, :, None]
        head = torch.arange(heads, device=device)
        self._cell_of = ((prompt * heads + head) * seats + seat).flatten()
        # An empty seat borrows row 0, and its result is never read.
        self._row_of = self._cell_of.new_zeros(prompts * heads * seats)
        self._row_of.index_copy_(0, self._cell_of, torch.arange(len(self._cell_of), device=device))
        self._by_row = (len(seated), heads, shape.heads // heads)
        self._by_prompt = (prompts, heads, seats * shape.heads // heads)

    def to_prompts(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._row_of).view(*self._by_prompt, -1)

    def to_rows(self, x: Tensor) -> Tensor:
        cells = x.view(len(self._row_of), -1)
        return cells.index_select(0, self._cell_of).view(*self._by_row, -1)


def _mask(before: Tensor, own: Tensor, spans: list[int], window: int | None) -> Tensor:
    """Hides padding, and what lies outside the window, in a row's prompt and own tokens."""
    before, own = before[:, None], own[:, None]
    in_prompt, in_row = (torch.arange(span, device=own.device) for span in spans)
    visible = torch.cat([in_prompt < before, in_row <= own], dim=1)
    if window:
        visible &= torch.cat([before + own - in_prompt, own - in_row], dim=1) < window
    return torch.where(visible, 0.0, -torch.inf)[:, None, None]
