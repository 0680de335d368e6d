"""The tuned decoder as a `Backend`."""

from collections.abc import Callable, Sequence
from functools import partial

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


def check_weights(source: ModelSource, shape: Architecture) -> None:
    """Fetches the weights, and builds the decoder from their shapes alone."""
    weights = Weights(source, shapes_only=True)
    Decoder(shape, weights, torch.device("meta"), torch.float32, KERNELS["plain"])


class TunedModel:
    shares_prefixes = True

    def __init__(
        self,
        source: ModelSource,
        shape: Architecture,
        placement: Placement,
        on_progress: Callable[[], None] = lambda: None,
        quantization: str | None = None,
    ) -> None:
        self.device, self.dtype = torch.device(placement.device), placement.torch_dtype
        self.vocabulary, self.max_context = shape.vocabulary, shape.max_context
        keep_freed_memory()
        weights = Weights(source, on_progress=on_progress)
        kernel = KERNELS[placement.kernel]
        self._decoder = Decoder(shape, weights, self.device, self.dtype, kernel, quantization)
        self.head = self._decoder.head

    def hidden(
        self, forest: Forest, at: Sequence[int], adapter: Adapter | None, checkpointing: bool
    ) -> Tensor:
        *inner, last = self._decoder.shape.windows
        over = partial(ForestAttention, forest, device=self.device, dtype=self.dtype)
        everywhere = {window: over(range(len(forest)), window) for window in set(inner)}
        layers = [*(everywhere[window] for window in inner), over(at, last)]

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return layers[layer](queries, keys, values)

        tokens, positions = torch.tensor([forest.tokens, forest.positions], device=self.device)
        wanted = torch.tensor(at, device=self.device)
        lora = self._decoder.fuse(adapter)
        return self._decoder.forward(tokens, positions, lora, attend, wanted, checkpointing)

    def logits(self, hidden: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return self.head.forward(hidden), lambda grad: self.head.backward(grad.to(hidden.dtype))

    def decoding(self) -> TunedDecoding:
        return TunedDecoding(self._decoder)
