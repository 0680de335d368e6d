"""A step of generation, by step.c."""

from ctypes import Array, addressof
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from burnish.model.architecture import PROJECTIONS
from burnish.model.decoder import Decoder
from burnish.model.low_rank import FusedAdapter
from burnish.model.native import structs
from burnish.model.native.library import Library
from burnish.model.native.panels import NativeKernel, factors_of
from burnish.model.reply_batch import Places


class _Table(NamedTuple):
    """An adapter's factors for each projection of each block. They point into its tensors."""

    factors: Array[structs.Factors]
    rank: int  # the highest

    @classmethod
    def of(cls, adapter: FusedAdapter) -> "_Table":
        loras = (block.get(name) for block in adapter.blocks for name in PROJECTIONS)
        factors = [factors_of(lora, slice(0, 0)) for lora in loras]  # each step gives the rows
        return cls((structs.Factors * len(factors))(*factors), max(one.rank for one in factors))


class NativeStep:
    def __init__(self, library: Library, decoder: Decoder) -> None:
        self._library, self._decoder = library, decoder
        self._tables: WeakKeyDictionary[FusedAdapter, _Table] = WeakKeyDictionary()
        self._blocks = (structs.Block * len(decoder.blocks))()
        self._widest = 0
        layers = zip(self._blocks, decoder.blocks, decoder.shape.windows, strict=True)
        for struct, block, window in layers:
            for index, name in enumerate(PROJECTIONS):
                kernel = block.projections[name]
                assert isinstance(kernel, NativeKernel)
                panels = kernel.panels
                struct.weights[index] = panels.struct
                sizes = (panels.inputs, panels.outputs, panels.scratch_per_row // 4)
                self._widest = max(self._widest, *sizes)
            norms = (block.attention_norm, block.mlp_norm, block.qk_norm)
            struct.attention_norm, struct.mlp_norm, struct.qk_norm = map(structs.address, norms)
            struct.window = window or 0

    def __call__(self, tokens: Tensor, positions: Tensor, places: Places) -> Tensor:
        decoder, shape, rows = self._decoder, places.shape, _rows(places)
        heads = (shape.kv_heads, shape.heads // shape.kv_heads, shape.head_width)
        batch = structs.Batch(structs.address(rows), len(rows), *heads)
        stretches = places.adapters.stretches
        adapters, widest = (structs.Adapter * len(stretches))(), self._widest
        for index, (nodes, adapter) in enumerate(stretches):
            factors, rank = self._table_of(adapter)
            adapters[index] = structs.Adapter(addressof(factors), nodes.start, nodes.stop)
            widest = max(widest, rank)
        x = decoder.embed(tokens)
        room = torch.empty(4 * len(tokens) + self._library.spare_rows, widest)
        model = (self._blocks, shape.layers, adapters, len(adapters))
        state = (batch, *decoder.rotation(positions), room, widest)
        self._library.call("step", x, len(x), *model, *state, float(shape.norm_epsilon))
        return decoder.finish(x)

    def _table_of(self, adapter: FusedAdapter) -> _Table:
        if adapter not in self._tables:
            self._tables[adapter] = _Table.of(adapter)
        return self._tables[adapter]


def _rows(places: Places) -> Tensor:
    """As kernels.h declares a `Row`."""

    def cache(entry: Tensor, length: int) -> tuple[int, int, int]:
        assert entry.is_contiguous() and length <= entry.shape[3]
        return structs.address(entry) or 0, entry.shape[3], length

    firsts, rows = set(places.firsts), []
    for index, (prompt, before, own) in enumerate(places.rows):
        caches = (*cache(places.prompt_cache[prompt], before), *cache(places.row_cache[index], own))
        rows.append((*caches, places.nodes[index], index in firsts))
    return torch.tensor(rows)
