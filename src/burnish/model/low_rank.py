"""An adapter as the tuned decoder reads it. Layers with one input run as one matrix product."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.model.architecture import PROJECTIONS, Architecture
from burnish.model.lora import Adapter

Factors = tuple[Tensor, Tensor]  # A and B, as PEFT lays them out


class Part(NamedTuple):
    """Where one adapted layer lies in the fused factors."""

    ranks: slice
    outputs: slice


class LowRank:
    """`a` is the layers' As, stacked. `b` is [rank, outputs], with their Bs along a diagonal."""

    @torch.no_grad()
    def __init__(self, layers: Sequence[tuple[Factors | None, int]], dtype: torch.dtype) -> None:
        """From each layer's factors, if it has any, and its number of outputs."""
        self.a = torch.cat([factors[0] for factors, _ in layers if factors]).to(dtype)
        self.b = self.a.new_zeros(len(self.a), sum(outputs for _, outputs in layers))
        self.parts: list[Part] = []
        rank = column = 0
        for factors, outputs in layers:
            if factors:
                ranks = slice(rank, rank := rank + len(factors[0]))
                self.parts.append(Part(ranks, slice(column, column + outputs)))
                self.b[self.parts[-1]] = factors[1].T
            column += outputs

    @cached_property
    @torch.inference_mode(False)
    def gradients(self) -> tuple[Tensor, Tensor]:
        """Of `a` and `b`. Backward passes add to them. What lies outside the parts is unused."""
        a, b = (torch.zeros_like(factor, dtype=torch.float32) for factor in (self.a, self.b))
        return a, b

    def take_gradients(self) -> Iterator[Tensor]:
        """Each adapted layer's, for its A and then its B."""
        a, b = self.gradients
        del self.gradients
        for part in self.parts:
            yield a[part.ranks]
            yield b[part].T

    @cached_property
    def bounds(self) -> Tensor:
        """[forward or back, part, ranks or inputs or outputs, start or stop], for the C kernels."""
        whole = slice(0, self.a.shape[1])
        forward = [(ranks, whole, outputs) for ranks, outputs in self.parts]
        back = [(ranks, outputs, whole) for ranks, outputs in self.parts]
        ends = [(span.start, span.stop) for spans in forward + back for span in spans]
        return torch.tensor(ends).view(2, -1, 3, 2)


MixedLowRank = list[tuple[slice, LowRank]]  # each for some of the rows; other rows have none
BlockLora = Mapping[str, LowRank | MixedLowRank]  # by the names of PROJECTIONS


class FusedAdapter:
    def __init__(self, adapter: Adapter | None, shape: Architecture, dtype: torch.dtype) -> None:
        self.blocks: list[dict[str, LowRank]] = [{} for _ in range(shape.layers)]
        self._layers: list[str] = []
        if adapter is None:
            return
        shapes = shape.block_shapes
        for index, block in enumerate(self.blocks):
            for name, layers in PROJECTIONS.items():
                outputs = {f"model.layers.{index}.{layer}": shapes[layer][0] for layer in layers}
                factors = {layer: adapter.factors(layer) for layer in outputs}
                if adapted := [layer for layer in outputs if factors[layer]]:
                    block[name] = LowRank([(factors[k], outputs[k]) for k in outputs], dtype)
                    self._layers += adapted

    def hand_gradients_to(self, adapter: Adapter) -> None:
        """Which has the same values, in weights that require a gradient."""
        loras = (lora for block in self.blocks for lora in block.values())
        gradients = [gradient for lora in loras for gradient in lora.take_gradients()]
        factors = [factor for layer in self._layers for factor in adapter.factors(layer) or ()]
        torch.autograd.backward(factors, gradients)


class Mixture:
    """Adapters that share a forward pass. It is quickest if each one's rows lie together."""

    def __init__(self, of_each_row: Sequence[FusedAdapter]) -> None:
        self.stretches: list[tuple[slice, FusedAdapter]] = []
        row = 0
        for adapter, rows in groupby(of_each_row):
            self.stretches.append((slice(row, row := row + len(list(rows))), adapter))

    @property
    def only(self) -> FusedAdapter | None:
        return self.stretches[0][1] if len(self.stretches) == 1 else None

    @property
    def blocks(self) -> Sequence[BlockLora]:
        if self.only:
            return self.only.blocks
        blocks: list[dict[str, MixedLowRank]] = [{} for _ in self.stretches[0][1].blocks]
        for rows, adapter in self.stretches:
            for mixed, own in zip(blocks, adapter.blocks, strict=True):
                for name, lora in own.items():
                    mixed.setdefault(name, []).append((rows, lora))
        return blocks
