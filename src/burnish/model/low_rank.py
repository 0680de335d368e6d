"""An adapter's factors for layers that read one input, and so run as one matrix product."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

Factors = tuple[Tensor, Tensor]  # A and B, as PEFT lays them out


class Part(NamedTuple):
    """Where one adapted layer lies in the fused factors."""

    ranks: slice
    outputs: slice


@dataclass(frozen=True, eq=False)
class LowRank:
    a: Tensor  # [rank, inputs]: the As, stacked
    b: Tensor  # [rank, outputs]: the Bs, along a diagonal
    parts: tuple[Part, ...]

    @classmethod
    @torch.no_grad()
    def fuse(
        cls, layers: Sequence[tuple[Factors | None, int]], dtype: torch.dtype
    ) -> "LowRank | None":
        """From each layer's factors, if it has any, and its number of outputs."""
        adapted = [factors for factors, _ in layers if factors]
        if not adapted:
            return None
        a = torch.cat([a for a, _ in adapted]).to(dtype)
        b, parts = a.new_zeros(len(a), sum(outputs for _, outputs in layers)), []
        rank = column = 0
        for factors, outputs in layers:
            if factors:
                ranks = slice(rank, rank := rank + len(factors[0]))
                parts.append(Part(ranks, slice(column, column + outputs)))
                b[parts[-1]] = factors[1].T
            column += outputs
        return cls(a, b, tuple(parts))

    def split(self, a: Tensor, b: Tensor) -> Iterator[Tensor]:
        """Gradients of the fused factors, as those of each layer's A and then B."""
        for part in self.parts:
            yield a[part.ranks].float()
            yield b[part].T.float()

    @cached_property
    def bounds(self) -> Tensor:
        """[forward or back, part, ranks or inputs or outputs, start or stop], for C."""
        whole = slice(0, self.a.shape[1])
        forward = [(ranks, whole, outputs) for ranks, outputs in self.parts]
        back = [(ranks, outputs, whole) for ranks, outputs in self.parts]
        return torch.tensor(
            [[[(s.start, s.stop) for s in p] for p in way] for way in (forward, back)]
        )
