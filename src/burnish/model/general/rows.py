"""A batch of rows in one of transformers' caches. The only file that knows how those are laid out.

Rows end at the same column, so a sliding window is in the same place for all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import cache_utils

_KNOWN_LAYERS = (
    cache_utils.DummyLayer,
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


def can_join(cache: Any) -> bool:
    """A subclass may hold state of which nothing is known here."""
    return type(cache) is cache_utils.DynamicCache and all(
        type(layer) in _KNOWN_LAYERS for layer in cache.layers
    )


@dataclass
class Rows:
    cache: Any
    lengths: list[int]  # in tokens, without the padding before them
    positions: list[int]  # of each row's next token

    def advance(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Counts one more token in each row. Returns the columns it reads, and its position."""
        lengths, positions = torch.tensor([self.lengths, self.positions], device=device)
        columns = torch.arange(max(self.lengths), -1, -1, device=device)
        self.lengths = [length + 1 for length in self.lengths]
        self.positions = [position + 1 for position in self.positions]
        return (columns <= lengths[:, None]).long(), positions

    def select(self, rows: Sequence[int], device: torch.device) -> None:
        """Rows may leave, move or be repeated."""
        self.cache.reorder_cache(torch.tensor(rows, device=device))
        self.lengths = [self.lengths[row] for row in rows]
        self.positions = [self.positions[row] for row in rows]
        for layer in self.cache.layers:
            _join_layers([layer], max(self.lengths))

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        """Uses up the parts."""
        lengths = [length for part in parts for length in part.lengths]
        for layers in zip(*(part.cache.layers for part in parts), strict=True):
            _join_layers(layers, max(lengths))
        return cls(parts[0].cache, lengths, [one for part in parts for one in part.positions])


def _join_layers(layers: Sequence[Any], length: int) -> None:
    """Moves all their rows into the first, with padding added or cut to make `length` columns."""
    first = layers[0]
    if isinstance(first, cache_utils.DynamicLayer) and first.is_initialized:
        kept = length
        if isinstance(first, cache_utils.DynamicSlidingWindowLayer):
            first.cumulative_length, kept = length, min(length, first.sliding_window - 1)
        for name in ("keys", "values"):
            parts = [getattr(layer, name) for layer in layers]
            joined = _stacked([_ending(part, kept) for part in parts])
            for layer in layers:  # at once, so that the whole cache never exists twice
                setattr(layer, name, joined)
    if isinstance(first, cache_utils.LinearAttentionLayer):
        first.cumulative_length_linear.fill_(length)
        for name in ("conv_states", "recurrent_states"):
            states = [getattr(layer, name) for layer in layers]
            for index in [index for index, state in states[0].items() if state is not None]:
                states[0][index] = _stacked([one.pop(index) for one in states])


def _ending(states: Tensor, columns: int) -> Tensor:
    missing = columns - states.shape[-2]
    return functional.pad(states, (0, 0, missing, 0)) if missing else states


def _stacked(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
