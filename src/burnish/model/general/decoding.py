"""Generation on the general path. A group's prompt is read once, at the group's first step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.forest import Forest
from burnish.model.backend import Joining
from burnish.model.general.adapting import Adapting
from burnish.model.general.network import Network, Pass
from burnish.model.general.rows import Rows
from burnish.model.lora import Adapter
from burnish.types import Ids


class _Unread(NamedTuple):
    ids: Ids
    adapter: Adapter | None
    group: object  # only rows that joined together may be read as one

    def then(self, token: int) -> "_Unread":
        return self._replace(ids=(*self.ids, token))


class UncachedDecoding:
    """Reads every row anew for each token: for a model whose cache cannot be shared by rows."""

    reads_tokens = mixes_adapters = pads = True

    def __init__(self, network: Network, adapting: Adapting) -> None:
        self._network, self._adapting = network, adapting
        # Recurrent state cannot be cut at a token, so a slot holds only the token itself.
        self._token_in: dict[int, int] = {}
        self._unread: list[_Unread] = []

    def prefill(
        self,
        forest: Forest,
        slots: Sequence[int],
        fresh: Sequence[int],
        adapters: Sequence[Adapter | None],
    ) -> None:
        self._token_in |= {slots[node]: forest.tokens[node] for node in fresh}

    def are_finite(self, slots: Sequence[int]) -> bool:
        return True

    def add(self, groups: Sequence[Joining], max_tokens: int) -> None:
        for slots, count, adapter in groups:
            ids = tuple(self._token_in[slot] for slot in slots)
            self._unread += [_Unread(ids, adapter, object())] * count

    def step(self, tokens: Sequence[int] | Tensor) -> Tensor:
        assert not isinstance(tokens, Tensor), "it `reads_tokens`"
        # What is remembered of an image is used in training too, which inference mode forbids.
        with torch.inference_mode(False), torch.no_grad():
            return self._step(tokens)

    def keep(self, rows: Sequence[int]) -> None:
        self._unread = [self._unread[row] for row in rows]

    def read(self, ids: Ids, adapter: Adapter | None, budget: int) -> Iterator[Tensor]:
        if ids:
            with torch.inference_mode(False), torch.no_grad():
                hidden = self._pass(ids, adapter).hidden[0]
            yield hidden

    def forget(self, adapter: Adapter) -> None:
        """The hooks read an adapter's own weights, so nothing is derived from it."""

    def _step(self, tokens: Sequence[int]) -> Tensor:
        self._unread = [row.then(token) for row, token in zip(self._unread, tokens, strict=True)]
        logits = {
            row: self._pass(row.ids, row.adapter).logits for row in dict.fromkeys(self._unread)
        }
        return torch.cat([logits[row] for row in self._unread])

    def _pass(self, ids: Ids, adapter: Adapter | None, use_cache: bool = False) -> Pass:
        with self._adapting.using(adapter):
            return self._network.read([ids], use_cache)


class CachedDecoding(UncachedDecoding):
    """Prompts are read without padding, which recurrent layers would see, and then join a batch."""

    def __init__(self, network: Network, adapting: Adapting, mixes_adapters: bool) -> None:
        super().__init__(network, adapting)
        self.mixes_adapters = mixes_adapters
        self._rows: Rows | None = None
        self._adapters: list[Adapter | None] = []  # of those rows

    @torch.inference_mode(False)  # `step` changes the cache in place
    def keep(self, rows: Sequence[int]) -> None:
        self._adapters = [self._adapters[row] for row in rows]
        if rows and self._rows:
            self._rows.select(rows, self._network.device)
        else:
            self._rows = None

    def _step(self, tokens: Sequence[int]) -> Tensor:
        device, running = self._network.device, len(self._adapters)
        logits, parts = [], []
        if rows := self._rows:
            fed = torch.tensor(tokens[:running], device=device)
            with self._adapting.using_each(self._adapters, device):
                logits.append(self._network.extend(fed, rows.cache, *rows.advance(device)))
            parts.append(rows)
        if not self._unread:
            return logits[0]
        prompts = [
            row.then(token) for row, token in zip(self._unread, tokens[running:], strict=True)
        ]
        row_of = {prompt: running + place for place, prompt in enumerate(dict.fromkeys(prompts))}
        for ids, adapter, _ in row_of:
            read = self._pass(ids, adapter, use_cache=True)
            logits.append(read.logits)
            parts.append(Rows(read.cache, [len(ids)], [self._network.next_position(ids)]))
        order = [*range(running), *(row_of[prompt] for prompt in prompts)]
        self._adapters += [prompt.adapter for prompt in prompts]
        self._rows, self._unread = Rows.joined(parts), []
        self._rows.select(order, device)
        return torch.cat(logits)[order]
