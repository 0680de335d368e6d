"""Keys and values of the replies being generated. Rows that share a prompt share its copy."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.model.architecture import Architecture

_RESERVED_TOKENS = 128


@dataclass(eq=False)
class _Prompt:
    length: int


@dataclass(eq=False)
class _Row:
    prompt: _Prompt
    length: int = 0
    node: int = 0  # the same for rows of one prompt that have written the same tokens


@dataclass(frozen=True)
class Places:
    """Where each row's new token finds what came before it."""

    shape: Architecture
    prompt_cache: Tensor  # both are [layer, keys or values, prompt or row, head, token, width]
    row_cache: Tensor
    rows: list[tuple[int, int, int]]  # its prompt's index and length, and its own tokens so far
    nodes: list[int]  # the same for rows that have written the same reply, which go as one
    firsts: list[int]  # each node's first row


class ReplyBatch:
    """Holds float32, because a matrix product in bfloat16 would round the attention scores."""

    def __init__(self, shape: Architecture, device: torch.device) -> None:
        self._shape, self._device = shape, device
        self._prompts: list[_Prompt] = []
        self._rows: list[_Row] = []
        empty = (shape.layers, 2, 0, shape.kv_heads, 0, shape.head_width)
        self._prompt_cache = torch.zeros(empty, device=device)
        self._row_cache = torch.zeros(empty, device=device)

    def add(
        self, pool: Tensor, groups: Sequence[tuple[Sequence[int], int]], max_tokens: int
    ) -> None:
        """`pool` is a `Pool`'s table. A group is (slots, rows)."""
        lengths = [prompt.length for prompt in self._prompts] + [len(slots) for slots, _ in groups]
        self._prompt_cache = fitted(self._prompt_cache, {2: len(lengths), 4: max(1, *lengths)})
        for slots, rows in groups:
            place = self._prompt_cache[:, :, len(self._prompts), :, : len(slots)]
            place.copy_(pool[:, list(slots)].unflatten(2, (2, -1)).movedim(1, 3))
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

    def advance(self, tokens: Sequence[int]) -> Places:
        """Moves each row along its token, and makes room for it."""
        firsts: dict[tuple[_Prompt, int, int], tuple[int, int]] = {}
        for index, (row, token) in enumerate(zip(self._rows, tokens, strict=True)):
            row.node, _ = firsts.setdefault((row.prompt, row.node, token), (len(firsts), index))
        longest = max(row.length for row in self._rows)
        self._row_cache = fitted(self._row_cache, {2: len(self._rows), 4: longest + 1})
        index_of = {prompt: index for index, prompt in enumerate(self._prompts)}
        rows = [(index_of[row.prompt], row.prompt.length, row.length) for row in self._rows]
        for row in self._rows:
            row.length += 1
        nodes = ([row.node for row in self._rows], [index for _, index in firsts.values()])
        return Places(self._shape, self._prompt_cache, self._row_cache, rows, *nodes)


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
