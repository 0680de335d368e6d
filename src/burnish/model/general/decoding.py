"""Generation on the general path. A group's prompt is read once, at the group's first step."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from burnish.forest import Forest
from burnish.model.general.adapting import Adapting
from burnish.model.general.network import Network
from burnish.model.general.rows import Rows
from burnish.model.lora import Adapter
from burnish.types import Ids


class UncachedDecoding:
    """Reads every row anew for each token: for a model whose cache cannot be shared by rows."""

    reads_tokens = True

    def __init__(self, network: Network, adapting: Adapting) -> None:
        self._network, self._adapting = network, adapting
        # Recurrent state cannot be cut at a token, so a slot holds only the token itself.
        self._token_in: dict[int, int] = {}
        self._unread: list[Ids] = []

    def prefill(
        self, forest: Forest, slots: Sequence[int], fresh: Sequence[int], adapter: Adapter | None
    ) -> None:
        self._token_in |= {slots[node]: forest.tokens[node] for node in fresh}

    def add(self, groups: Sequence[tuple[Sequence[int], int]], max_tokens: int) -> None:
        for slots, count in groups:
            self._unread += [tuple(self._token_in[slot] for slot in slots)] * count

    def step(self, tokens: Sequence[int] | Tensor, adapter: Adapter | None) -> Tensor:
        # What is remembered of an image is used in training too, which inference mode forbids.
        with self._adapting.using(adapter), torch.inference_mode(False), torch.no_grad():
            return self._step(tokens.tolist() if isinstance(tokens, Tensor) else tokens)

    def keep(self, rows: Sequence[int]) -> None:
        self._unread = [self._unread[row] for row in rows]

    def read(self, ids: Ids, adapter: Adapter | None, budget: int) -> Iterator[Tensor]:
        if ids:
            with self._adapting.using(adapter), torch.inference_mode(False), torch.no_grad():
                hidden = self._network.read([ids]).hidden[0]
            yield hidden

    def _step(self, tokens: Sequence[int]) -> Tensor:
        self._unread = [(*ids, token) for ids, token in zip(self._unread, tokens, strict=True)]
        logits = {ids: self._network.read([ids]).logits for ids in dict.fromkeys(self._unread)}
        return torch.cat([logits[ids] for ids in self._unread])


class CachedDecoding(UncachedDecoding):
    """Prompts are read without padding, which recurrent layers would see, and then join a batch."""

    _rows: Rows | None = None

    @torch.inference_mode(False)  # `step` changes the cache in place
    def keep(self, rows: Sequence[int]) -> None:
        if rows and self._rows:
            self._rows.select(rows, self._network.device)
        else:
            self._rows = None

    def _step(self, tokens: Sequence[int]) -> Tensor:
        device, running = self._network.device, len(tokens) - len(self._unread)
        logits, parts = [], []
        if rows := self._rows:
            fed = torch.tensor(tokens[:running], device=device)
            logits.append(self._network.extend(fed, rows.cache, *rows.advance(device)))
            parts.append(rows)
        if not self._unread:
            return logits[0]
        prompts = [(*ids, token) for ids, token in zip(self._unread, tokens[running:], strict=True)]
        row_of = {ids: running + place for place, ids in enumerate(dict.fromkeys(prompts))}
        for ids in row_of:
            read = self._network.read([ids], use_cache=True)
            logits.append(read.logits)
            parts.append(Rows(read.cache, [len(ids)], [self._network.next_position(ids)]))
        order = [*range(running), *(row_of[ids] for ids in prompts)]
        self._rows, self._unread = Rows.joined(parts), []
        self._rows.select(order, device)
        return torch.cat(logits)[order]
