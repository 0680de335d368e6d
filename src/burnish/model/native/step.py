"""A step of generation, by step.c."""

import torch
from torch import Tensor

from burnish.model.architecture import PROJECTIONS
from burnish.model.decoder import Decoder
from burnish.model.low_rank import FusedAdapter
from burnish.model.native import structs
from burnish.model.native.library import Library
from burnish.model.native.panels import NativeKernel, factors_of
from burnish.model.reply_batch import Places


class NativeStep:
    def __init__(self, library: Library, decoder: Decoder, adapter: FusedAdapter) -> None:
        self._library, self._decoder, self._adapter = library, decoder, adapter
        self._blocks = (structs.Block * len(decoder.blocks))()
        self._widest = 0
        layers = zip(
            self._blocks, decoder.blocks, adapter.blocks, decoder.shape.windows, strict=True
        )
        for struct, block, lora, window in layers:
            for index, name in enumerate(PROJECTIONS):
                kernel, factors = block.projections[name], factors_of(lora.get(name))
                assert isinstance(kernel, NativeKernel)
                panels = kernel.panels
                struct.weights[index], struct.factors[index] = panels.struct, factors
                sizes = (panels.inputs, panels.outputs, factors.rank, panels.scratch_per_row // 4)
                self._widest = max(self._widest, *sizes)
            norms = (block.attention_norm, block.mlp_norm, block.qk_norm)
            struct.attention_norm, struct.mlp_norm, struct.qk_norm = map(structs.address, norms)
            struct.window = window or 0

    def __call__(self, tokens: Tensor, positions: Tensor, places: Places) -> Tensor:
        decoder, shape, firsts = self._decoder, places.shape, set(places.firsts)
        table = enumerate(zip(places.rows, places.nodes, strict=True))
        rows = torch.tensor([(*row, node, index in firsts) for index, (row, node) in table])
        caches = (places.prompt_cache, places.row_cache)
        batch = structs.Batch(
            *(structs.Cache(structs.address(cache), *cache.stride()[:4]) for cache in caches),
            *(structs.address(rows), len(rows)),
            *(shape.kv_heads, shape.heads // shape.kv_heads, shape.head_width),
        )
        x, room = decoder.embed(tokens), torch.empty(4, len(tokens), self._widest)
        arguments = (self._blocks, shape.layers, batch, *decoder.rotation(positions), room)
        self._library.call("step", x, len(x), *arguments, self._widest, float(shape.norm_epsilon))
        return decoder.finish(x)
