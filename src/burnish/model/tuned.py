"""The tuned decoder as a `Backend`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from burnish.forest import Forest
from burnish.model.architecture import Architecture
from burnish.model.attention import Attended
from burnish.model.decoder import Decoder
from burnish.model.decoding import TunedDecoding
from burnish.model.hardware import keep_freed_memory
from burnish.model.lora import Adapter
from burnish.model.operations import Operations
from burnish.model.placement import Placement
from burnish.model.source import ModelSource
from burnish.model.weights import Weights


def check_weights(source: ModelSource, shape: Architecture) -> None:
    """Fetches the weights, and builds the decoder from their shapes alone."""
    weights = Weights(source, shapes_only=True)
    Decoder(shape, weights, Operations(torch.device("meta"), torch.float32))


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
        self._decoder = Decoder(shape, weights, placement.operations(), quantization)
        self.head = self._decoder.head

    def hidden(
        self, forest: Forest, at: Sequence[int], adapter: Adapter | None, checkpointing: bool
    ) -> Tensor:
        shape, over = self._decoder.shape, self._decoder.operations.over_forest
        *inner, last = shape.windows
        everywhere = {window: over(forest, range(len(forest)), window) for window in set(inner)}
        layers = [*(everywhere[window] for window in inner), over(forest, at, last)]
        tokens, positions = torch.tensor([forest.tokens, forest.positions], device=self.device)
        wanted = torch.tensor(at, device=self.device)

        def attend(layer: int, heads: Tensor) -> Attended:
            queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
            is_last = layer == shape.layers - 1
            mixed, back = layers[layer](queries[wanted] if is_last else queries, keys, values)

            def pull_back(grad: Tensor) -> Tensor:
                grad_queries, grad_table = back(grad)
                if is_last:
                    grad_queries = torch.zeros_like(queries).index_copy_(0, wanted, grad_queries)
                return torch.cat([grad_queries, grad_table], dim=1)

            return Attended(mixed, pull_back)

        lora = self._decoder.fuse(adapter)
        return self._decoder.forward(tokens, positions, lora, attend, wanted, checkpointing)

    def logits(self, hidden: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return self.head.forward(hidden), lambda grad: self.head.backward(grad.to(hidden.dtype))

    def decoding(self) -> TunedDecoding:
        return TunedDecoding(self._decoder)
