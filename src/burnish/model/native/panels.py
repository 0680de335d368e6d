"""A frozen weight in the layout of products.c, in float32, int16 or bfloat16."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from burnish.model.low_rank import LowRank
from burnish.model.native.library import DTYPES, Library
from burnish.model.native.structs import Factors, Weight, address
from burnish.model.operations import Projected

_BLOCKS_AT_ONCE = 16  # of a weight that is being packed, since that makes several copies


def factors_of(lora: LowRank | None, rows: slice, back: bool = False) -> Factors:
    if lora is None:
        return Factors()
    down, up = (lora.b, lora.a) if back else (lora.a, lora.b)
    addresses = map(address, (down, up, lora.bounds[int(back)]))
    return Factors(*addresses, len(lora.parts), down.shape[0], rows.start, rows.stop)


class Panels:
    """One direction of a weight: it multiplies by its transpose."""

    def __init__(
        self, library: Library, dtype: str, outputs: int, inputs: int, bias: Tensor | None
    ) -> None:
        assert dtype != "bfloat16" or library.has_amx
        self._library, self._dtype, self.outputs, self.inputs = library, dtype, outputs, inputs
        block, self._panel = library.block_size, library.panel_sizes[dtype]
        grid = (-(-outputs // self._panel), -(-inputs // block))
        # An int32 holds the codes of two neighbouring inputs.
        depth, held = (block, torch.float32) if dtype == "float32" else (block // 2, torch.int32)
        self._values = torch.empty(*grid, depth, self._panel, dtype=held)
        self._steps = torch.empty(*grid, self._panel) if dtype == "int16" else None
        self._bias = bias
        tensors = map(address, (self._values, self._steps, bias))
        self.struct = Weight(*tensors, inputs, outputs, DTYPES.index(dtype))
        self.scratch_per_row = 0 if dtype == "float32" else grid[1] * (2 * block + 4)

    def fill(self, piece: Tensor, first_output: int = 0, first_input: int = 0) -> None:
        """From part of the weight, which starts at the edge of a panel and of a block."""
        block, panel = self._library.block_size, self._panel
        padding = (0, -piece.shape[1] % block, 0, -len(piece) % panel)
        piece = functional.pad(piece, padding).contiguous()
        panels, blocks = len(piece) // panel, piece.shape[1] // block
        place = (
            slice(first_output // panel, first_output // panel + panels),
            slice(first_input // block, first_input // block + blocks),
        )
        if self._steps is None:
            piece = piece.bfloat16().view(torch.int32) if self._dtype == "bfloat16" else piece
            self._values[place] = piece.view(panels, panel, blocks, -1).permute(0, 2, 3, 1)
            return
        codes = torch.empty(blocks, panels, panel, block // 2, dtype=torch.int32)
        steps = torch.empty(blocks, panels, panel)
        self._library.call("quantise", codes, steps, piece, *piece.shape)
        self._values[place], self._steps[place] = codes.permute(1, 0, 3, 2), steps.transpose(0, 1)

    def slabs(self, rows: int) -> Iterator[Tensor]:
        """The weight that is held, so many outputs at a time."""
        panels = rows // self._panel
        for first in range(0, len(self._values), panels):
            values = self._values[first : first + panels].permute(0, 3, 1, 2).contiguous()
            if self._steps is not None:
                steps = self._steps[first : first + panels].mT
                values = values.view(torch.int16) * steps[..., None]
            elif self._dtype == "bfloat16":
                values = values.view(torch.bfloat16)
            left = self.outputs - first * self._panel
            yield values.flatten(0, 1).flatten(1)[:left, : self.inputs]

    def product(
        self, x: Tensor, addend: Tensor | None, factors: Sequence[Factors] = ()
    ) -> Projected:
        """`addend + x @ weight.T + bias + low @ up`, where `low` is `x @ down.T`."""
        rows, inputs = x.shape
        assert x.dtype == torch.float32 and inputs == self.inputs
        rank = max((one.rank for one in factors), default=0)
        out, low = torch.empty(rows, self.outputs), torch.empty(rows, rank)
        scratch_rows = rows + self._library.spare_rows
        scratch = torch.empty(scratch_rows * self.scratch_per_row, dtype=torch.uint8)
        addend = None if addend is None else addend.contiguous()
        table = (Factors * len(factors))(*factors)
        arguments = (self.struct, table, len(table), x.contiguous(), rows, addend, scratch)
        self._library.call("product", out, low, *arguments)
        return Projected(out, low)


class NativeKernel:
    """The weight packed once for the forward pass, and again, transposed, for gradients."""

    def __init__(
        self, library: Library, dtype: str, weight: Tensor, bias: Tensor | None = None
    ) -> None:
        self._library, self._dtype = library, dtype
        self._slab = _BLOCKS_AT_ONCE * library.block_size
        self.panels = Panels(library, dtype, len(weight), weight.shape[1], bias)
        for first, slab in self._numbered(weight.split(self._slab)):
            self.panels.fill(slab, first_output=first)

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        return self.panels.product(x, addend).result

    def backward(self, grad: Tensor, addend: Tensor | None = None) -> Tensor:
        return self.transpose.product(grad, addend).result

    @cached_property
    def transpose(self) -> Panels:
        """A model that only samples never pays for it."""
        panels = self.panels
        transpose = Panels(self._library, self._dtype, panels.inputs, panels.outputs, None)
        for first, slab in self._numbered(panels.slabs(self._slab)):
            transpose.fill(slab.T, first_input=first)
        return transpose

    def _numbered(self, slabs: Iterable[Tensor]) -> Iterator[tuple[int, Tensor]]:
        return ((number * self._slab, slab) for number, slab in enumerate(slabs))
