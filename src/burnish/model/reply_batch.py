"""Keys and values of the replies being generated. Rows that share a prompt read it together."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.model.architecture import Architecture
from burnish.model.decoder import Attend

_RESERVED_TOKENS = 128


@dataclass(eq=False)
class _Prompt:
    length: int


@dataclass(eq=False)
class _Row:
    prompt: _Prompt
    length: int = 0
    node: int = 0  # the same for rows of one prompt that have written the same tokens


class ReplyBatch:
    """Holds float32, because a matrix product in bfloat16 would round the attention scores."""

    def __init__(self, shape: Architecture, device: torch.device) -> None:
        self._shape, self._device = shape, device
        self._prompts: list[_Prompt] = []
        self._rows: list[_Row] = []
        # Both are [layer, keys or values, prompt or row, head, token, width].
        empty = (shape.layers, 2, 0, shape.kv_heads, 0, shape.head_width)
        self._prompt_cache = torch.zeros(empty, device=device)
        self._row_cache = torch.zeros(empty, device=device)

    def add(
        self, pool: Tensor, groups: Sequence[tuple[Sequence[int], int]], max_tokens: int
    ) -> None:
        """`pool` is [layer, keys or values, slot, head, width]. A group is (slots, rows)."""
        lengths = [prompt.length for prompt in self._prompts] + [len(slots) for slots, _ in groups]
        self._prompt_cache = fitted(self._prompt_cache, {2: len(lengths), 4: max(1, *lengths)})
        for slots, rows in groups:
            place = self._prompt_cache[:, :, len(self._prompts), :, : len(slots)]
            place.copy_(pool[:, :, list(slots)].transpose(2, 3))
            self._prompts.append(_Prompt(len(slots)))
            self._rows += [_Row(self._prompts[-1]) for _ in range(rows)]
        # Growing is a copy, so short replies get all their room at once.
        room = max(min(max_tokens, _RESERVED_TOKENS), *(row.length for row in self._rows))
        self._row_cache = fitted(self._row_cache, {2: len(self._rows), 4: room})

    def keep(self, rows: Sequence[int]) -> None:
        self._rows = [self._rows[row] for row in rows]
        for new, (old, row) in enumerate(zip(rows, self._rows, strict=True)):
            _move(self._row_cache, old, new, row.length)
        in_use = {row.prompt for row in self._rows}
        for index in reversed(range(len(self._prompts))):
            if self._prompts[index] not in in_use:
                last = self._prompts[index] = self._prompts[-1]
                _move(self._prompt_cache, len(self._prompts) - 1, index, last.length)
                self._prompts.pop()

    def follow(self, tokens: Sequence[int]) -> list[int]:
        """Moves each row along its token. Returns the rows' nodes, numbered as they first occur."""
        nodes: dict[tuple[_Prompt, int, int], int] = {}
        for row, token in zip(self._rows, tokens, strict=True):
            row.node = nodes.setdefault((row.prompt, row.node, token), len(nodes))
        return [row.node for row in self._rows]

    def advance(self) -> tuple[Tensor, Attend]:
        """Makes room for one more token in each row: its position, and how it attends."""
        shape, rows, prompts = self._shape, len(self._rows), len(self._prompts)
        prompt_span = max(1, *(prompt.length for prompt in self._prompts))
        row_span = max(row.length for row in self._rows) + 1
        self._row_cache = fitted(self._row_cache, {2: rows, 4: row_span})
        prompt_cache = self._prompt_cache[:, :, :prompts, :, :prompt_span]
        row_cache = self._row_cache[:, :, :rows, :, :row_span]
        grid = _Grid(self._rows, self._prompts, shape, self._device)

        sizes = [[row.prompt.length, row.length] for row in self._rows]
        before, own = torch.tensor(sizes, device=self._device).T
        masks = {w: _mask(before, own, prompt_span, row_span, w) for w in set(shape.windows)}
        lanes = torch.arange(rows * shape.kv_heads, device=self._device).view(rows, -1)
        next_cells = (lanes * self._row_cache.shape[4] + own[:, None]).flatten()
        for row in self._rows:
            row.length += 1

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            prompt_keys, prompt_values = prompt_cache[layer]
            row_keys, row_values = row_cache[layer]
            for cells, new in zip(self._row_cache[layer], (keys, values), strict=True):
                cells.view(-1, shape.head_width).index_copy_(0, next_cells, new.flatten(0, 1))
            queries = (queries * shape.head_width**-0.5).unflatten(1, (shape.kv_heads, -1))
            on_prompt = grid.to_rows(grid.to_prompts(queries) @ prompt_keys.mT)
            scores = torch.cat([on_prompt, queries @ row_keys.mT], dim=-1)
            weights = scores.add_(masks[shape.windows[layer]]).softmax(-1)
            on_prompt, on_row = weights.split([prompt_span, row_span], dim=-1)
            mixed = grid.to_rows(grid.to_prompts(on_prompt) @ prompt_values)
            return mixed.add_(on_row @ row_values)

        return before + own, attend


class _Grid:
    """Converts [row, head, query, n] to and from [prompt, head, its rows' queries, n]."""

    def __init__(
        self, rows: list[_Row], prompts: list[_Prompt], shape: Architecture, device: torch.device
    ) -> None:
        taken: Counter[_Prompt] = Counter()
        index_of = {prompt: index for index, prompt in enumerate(prompts)}
        places = []
        for row in rows:
            places.append((index_of[row.prompt], taken[row.prompt]))
            taken[row.prompt] += 1
        seats, heads = max(taken.values()), shape.kv_heads
        prompt, seat = torch.tensor(places, device=device).T[:, :, None]
        head = torch.arange(heads, device=device)
        self._cell_of = ((prompt * heads + head) * seats + seat).flatten()
        # An empty seat borrows row 0, and its result is never read.
        self._row_of = self._cell_of.new_zeros(len(prompts) * heads * seats)
        self._row_of[self._cell_of] = torch.arange(len(self._cell_of), device=device)
        self._by_row = (len(rows), heads, shape.heads // heads)
        self._by_prompt = (len(prompts), heads, seats * shape.heads // heads)

    def to_prompts(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._row_of).view(*self._by_prompt, -1)

    def to_rows(self, x: Tensor) -> Tensor:
        cells = x.view(len(self._row_of), -1)
        return cells.index_select(0, self._cell_of).view(*self._by_row, -1)


def _mask(
    before: Tensor, own: Tensor, prompt_span: int, row_span: int, window: int | None
) -> Tensor:
    """Hides padding, and what lies outside the window, in a row's prompt and own tokens."""
    before, own = before[:, None], own[:, None]
    in_prompt = torch.arange(prompt_span, device=own.device)
    in_row = torch.arange(row_span, device=own.device)
    visible = torch.cat([in_prompt < before, in_row <= own], dim=1)
    if window:
        visible &= torch.cat([before + own - in_prompt, own - in_row], dim=1) < window
    return torch.where(visible, 0.0, -torch.inf)[:, None, None]


def _move(cache: Tensor, old: int, new: int, length: int) -> None:
    if old != new and length:
        cache[:, :, new, :, :length] = cache[:, :, old, :, :length]


def fitted(buffer: Tensor, needed: dict[int, int]) -> Tensor:
    """The buffer if it has the needed sizes. Otherwise a copy, with room to spare where it grew.

    The copy's other dimensions shrink to their need, or one long prompt would widen every row.
    """
    shape = list(buffer.shape)
    if all(size <= shape[dimension] for dimension, size in needed.items()):
        return buffer
    for dimension, size in needed.items():
        shape[dimension] = max(size, shape[dimension] * 5 // 4) if size > shape[dimension] else size
    copy = buffer.new_zeros(shape)
    kept = tuple(map(slice, map(min, shape, buffer.shape)))
    copy[kept] = buffer[kept]
    return copy
