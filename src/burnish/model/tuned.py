"""The tuned decoder as a `Backend`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.forest import Forest
from burnish.model.architecture import Architecture
from burnish.model.attention import ForestAttention
from burnish.model.decoder import Decoder
from burnish.model.decoding import TunedDecoding
from burnish.model.hardware import Placement, keep_freed_memory
from burnish.model.kernels import KERNELS
from burnish.model.lora import Adapter
from burnish.model.source import ModelSource
from burnish.model.weights import Weights


class TunedModel:
    def __init__(self, source: ModelSource, shape: Architecture, placement: Placement) -> None:
        self.device, self.dtype = torch.device(placement.device), placement.torch_dtype
        self.vocabulary, self.max_context = shape.vocabulary, shape.max_context
        keep_freed_memory()
        weights = Weights(source.weight_files())
        self._decoder = Decoder(shape, weights, self.device, self.dtype, KERNELS[placement.kernel])
        self.head = self._decoder.head

    def hidden(
        self, forest: Forest, at: Sequence[int], adapter: Adapter | None, checkpointing: bool
    ) -> Tensor:
        *inner, last = self._decoder.shape.windows
        everywhere = {
            window: ForestAttention(forest, range(len(forest)), window, self.device)
            for window in set(inner)
        }
        layers = [
            *map(everywhere.__getitem__, inner),
            ForestAttention(forest, at, last, self.device),
        ]

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return layers[layer](queries.to(self.dtype), keys.to(self.dtype), values.to(self.dtype))

        tokens, positions = torch.tensor([forest.tokens, forest.positions], device=self.device)
        wanted = torch.tensor(at, device=self.device)
        lora = self._decoder.fuse(adapter)
        return self._decoder.forward(tokens, positions, lora, attend, wanted, checkpointing)

    def decoding(self) -> TunedDecoding:
        return TunedDecoding(self._decoder)
