"""Keys and values of the replies being generated. Rows that share a prompt share its copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from burnish.model.architecture import Architecture
from burnish.model.caches import Cache
from burnish.model.low_rank import FusedAdapter, Mixture

_RESERVED_TOKENS = 128


@dataclass(eq=False)
class _Prompt:
    length: int
    adapter: FusedAdapter


@dataclass(eq=False)
class _Row:
    prompt: _Prompt
    length: int = 0
    node: int = 0  # the same for rows of one prompt that have written the same tokens


@dataclass(frozen=True)
class Places:
    """Where each row's new token finds what came before it."""

    shape: Architecture
    prompt_cache: Cache
    row_cache: Cache
    rows: list[tuple[int, int, int]]  # its prompt's index and length, and its own tokens so far
    nodes: list[int]  # the same for rows that have written the same reply, which go as one
    firsts: list[int]  # each node's first row
    adapters: Mixture  # of the nodes

    @property
    def nodes_are_rows(self) -> bool:
        return self.firsts == list(range(len(self.rows)))


class ReplyBatch:
    def __init__(self, shape: Architecture, device: torch.device, cache: type[Cache]) -> None:
        self._shape = shape
        self._prompts: list[_Prompt] = []
        self._rows: list[_Row] = []
        self._prompt_cache, self._row_cache = cache(shape, device), cache(shape, device)

    def add(
        self,
        pool: Tensor,
        groups: Sequence[tuple[Sequence[int], int, FusedAdapter]],
        max_tokens: int,
    ) -> None:
        """`pool` is a `Pool`'s table. A group is (slots, rows, adapter)."""
        lengths = [prompt.length for prompt in self._prompts] + [len(group[0]) for group in groups]
        self._prompt_cache.fit(lengths)
        for slots, rows, adapter in groups:
            place = self._prompt_cache[len(self._prompts)][..., : len(slots), :]
            place.copy_(pool[:, list(slots)].unflatten(2, (2, -1)).movedim(1, 3))
            self._prompts.append(_Prompt(len(slots), adapter))
            self._rows += [_Row(self._prompts[-1]) for _ in range(rows)]
        # Growing is a copy, so short replies get all their room at once.
        room = min(max_tokens, _RESERVED_TOKENS)
        self._row_cache.fit([max(room, row.length) for row in self._rows])

    def keep(self, rows: Sequence[int]) -> None:
        self._row_cache.keep(rows, [row.length for row in self._rows])
        self._rows = [self._rows[row] for row in rows]
        in_use, prompts = {row.prompt for row in self._rows}, list(range(len(self._prompts)))
        for index in reversed(range(len(prompts))):
            if self._prompts[index] not in in_use:
                prompts[index] = prompts[-1]
                prompts.pop()
        self._prompt_cache.keep(prompts, [prompt.length for prompt in self._prompts])
        self._prompts = [self._prompts[index] for index in prompts]

    def advance(self, tokens: Sequence[int]) -> Places:
        """Moves each row along its token, and makes room for it."""
        firsts: dict[tuple[_Prompt, int, int], tuple[int, int]] = {}
        by_adapter: dict[FusedAdapter, list[tuple[int, _Row, int]]] = {}
        for index, (row, token) in enumerate(zip(self._rows, tokens, strict=True)):
            by_adapter.setdefault(row.prompt.adapter, []).append((index, row, token))
        for index, row, token in chain.from_iterable(by_adapter.values()):
            row.node, _ = firsts.setdefault((row.prompt, row.node, token), (len(firsts), index))
        self._row_cache.fit([row.length + 1 for row in self._rows])
        index_of = {prompt: index for index, prompt in enumerate(self._prompts)}
        rows = [(index_of[row.prompt], row.prompt.length, row.length) for row in self._rows]
        for row in self._rows:
            row.length += 1
        nodes, leaders = [row.node for row in self._rows], [index for _, index in firsts.values()]
        adapters = Mixture([self._rows[index].prompt.adapter for index in leaders])
        caches = (self._prompt_cache, self._row_cache)
        return Places(self._shape, *caches, rows, nodes, leaders, adapters)
