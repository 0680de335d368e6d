"""Where the keys and values of a batch's prompts, or of its replies, are held.

In float32, because a matrix product in bfloat16 would round the attention scores.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from burnish.model.architecture import Architecture


class Cache(Protocol):
    def __init__(self, shape: Architecture, device: torch.device) -> None: ...

    def __getitem__(self, entry: int) -> Tensor:
        """[layer, keys or values, head, token, width]."""

    def fit(self, lengths: Sequence[int]) -> None:
        """Gives each entry room for so many tokens. Those beyond the last are new."""

    def keep(self, entries: Sequence[int], lengths: Sequence[int]) -> None:
        """Entry `entries[i]` becomes entry `i`. `lengths` are of them all, before that."""


class PaddedCache:
    """One table, for batched products: [layer, keys or values, entry, head, token, width].

    Unused cells are zero: padding is read with a weight of zero, which would not hide a NaN.
    """

    def __init__(self, shape: Architecture, device: torch.device) -> None:
        empty = (shape.layers, 2, 0, shape.kv_heads, 0, shape.head_width)
        self.table = torch.zeros(empty, device=device)

    def __getitem__(self, entry: int) -> Tensor:
        return self.table[:, :, entry]

    def fit(self, lengths: Sequence[int]) -> None:
        self.table = fitted(self.table, {2: len(lengths), 4: max(1, *lengths)})

    def keep(self, entries: Sequence[int], lengths: Sequence[int]) -> None:
        for new, old in enumerate(entries):
            if old != new and (length := max(lengths[old], lengths[new])):
                self.table[:, :, new, :, :length] = self.table[:, :, old, :, :length]
        if vacated := lengths[len(entries) :]:
            self.table[:, :, len(entries) : len(lengths), :, : max(vacated)].zero_()


class RaggedCache:
    """A contiguous tensor for each entry, so that a long one takes no room from the others."""

    def __init__(self, shape: Architecture, device: torch.device) -> None:
        empty = (shape.layers, 2, shape.kv_heads, 0, shape.head_width)
        self._empty, self._entries = torch.zeros(empty, device=device), list[Tensor]()

    def __getitem__(self, entry: int) -> Tensor:
        return self._entries[entry]

    def fit(self, lengths: Sequence[int]) -> None:
        self._entries += [self._empty] * (len(lengths) - len(self._entries))
        for index, length in enumerate(lengths):
            self._entries[index] = fitted(self._entries[index], {3: length})

    def keep(self, entries: Sequence[int], lengths: Sequence[int]) -> None:
        self._entries = [self._entries[entry] for entry in entries]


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
