"""What sampler and learner may ask of a model. Attention and cached state stay behind it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from burnish.forest import Forest
from burnish.model.lora import Adapter
from burnish.types import Ids

Asked = tuple[Forest, Sequence[int]]  # and the nodes whose hidden states will be asked for


class Decoding(Protocol):
    """Cached state: a pool of prompt tokens in numbered slots, and a batch of growing replies."""

    reads_tokens: bool  # on the host, so that nothing is gained by queuing steps

    def prefill(
        self, forest: Forest, slots: Sequence[int], fresh: Sequence[int], adapter: Adapter | None
    ) -> None:
        """Computes the `fresh` nodes into their slots. The other nodes are in theirs already."""

    def add(self, groups: Sequence[tuple[Sequence[int], int]], max_tokens: int) -> None:
        """For each (slots, count), appends rows that continue those slots, which are then free."""

    def step(self, tokens: Sequence[int] | Tensor, adapter: Adapter | None) -> Tensor:
        """Feeds each row a token, and returns each row's logits for the next one.

        A tensor is on the model's device, and is best not read.
        """

    def keep(self, rows: Sequence[int]) -> None:
        """Row `rows[i]` becomes row `i`, and the rest leave. A row stays or takes a free place."""

    def read(self, ids: Ids, adapter: Adapter | None, budget: int) -> Iterator[Tensor]:
        """Final hidden states, apart from pool and batch. It may do `budget` tokens at a time."""


class Backend(Protocol):
    device: torch.device
    dtype: torch.dtype
    vocabulary: int
    max_context: int
    shares_prefixes: bool  # if not, a forest costs as much as its leaves' whole sequences

    def differentiating(
        self, adapter: Adapter, snapshot: Adapter, wanted: Sequence[Asked]
    ) -> AbstractContextManager[None]:
        """Gradients of `hidden` under `adapter` have reached its weights when this ends.

        What the sampler computed with `snapshot`, which has the same values, may be used once.
        """

    def hidden(
        self, forest: Forest, at: Sequence[int], adapter: Adapter | None, checkpointing: bool
    ) -> Tensor:
        """The final hidden states of the nodes `at` (ascending)."""

    def logits(self, hidden: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Logits, which may be overwritten, and what takes their gradient back to `hidden`."""

    def decoding(self, kept_tokens: int = 0) -> Decoding:
        """It may keep the activations of so many prompt tokens, for `differentiating`."""
