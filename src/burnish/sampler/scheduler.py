"""Decides which requests are in the batch. Holds no tensors."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from burnish.sampler.generation import Generation
from burnish.sampler.prefix_cache import Owner
from burnish.types import Ids

if TYPE_CHECKING:
    from burnish.model.lora import Adapter

_REFILL_SHARE = 8  # a running batch waits until an eighth of it is free: each prefill is a pass
_PATIENCE = 4  # steps for which that may hold up a server's request
_HEADROOM = 128  # tokens by which a server's rows must be able to grow before another joins


class Prompt(NamedTuple):
    """Rows that agree in all of this read one copy of it."""

    ids: Ids
    adapter: "Adapter | None"
    salt: str

    @property
    def owner(self) -> Owner:
        return Owner(self.adapter and self.adapter.key, self.salt)


Admitted = dict[Prompt, list[Generation]]


class Scheduler:
    """First come, first served, within limits on rows and cached tokens.

    In training a row has room for its longest reply, so nothing is computed twice. A server's
    requests often set no real limit. There rows grow as they go, and the latest make way.
    """

    def __init__(
        self,
        max_sequences: int,
        cache_tokens: int,
        serving: bool = False,
        mixes_adapters: bool = True,
        pads: bool = True,
    ) -> None:
        self._max_sequences, self._cache_tokens = max_sequences, cache_tokens
        self._serving, self._mixes_adapters, self._pads = serving, mixes_adapters, pads
        self._waited = 0
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []

    def admit(self) -> Admitted:
        """Takes what fits beside the running rows. It must `start`, or end, before any more can."""
        admitted: Admitted = {}
        if not self._is_time_to_refill():
            return admitted
        batch, ahead = list(self.running), _HEADROOM if self._serving else self._cache_tokens
        while self.waiting:
            generation, request = self.waiting[0], self.waiting[0].request
            prompt = Prompt(generation.context, request.adapter, request.cache_salt)
            twins = admitted.get(prompt)
            generation.prompt_copy = twins[0].prompt_copy if twins else object()
            if batch and not self._fits([*batch, generation], ahead):
                break
            admitted.setdefault(prompt, []).append(self.waiting.popleft())
            batch.append(generation)
            self._waited = 0
        return admitted

    def start(self, admitted: Iterable[Generation]) -> None:
        self.running += admitted

    def abandon(self, generation: Generation) -> None:
        if not generation.has_ended:
            with suppress(ValueError):
                self.waiting.remove(generation)
        generation.abandoned = True

    def retire(self) -> tuple[list[Generation], list[int]]:
        """Removes what has ended or must pause. Returns the ended, and which rows the rest were."""
        ended = [one for one in self.running if one.has_ended]
        leaving = {*ended, *(self._pause_the_latest() if self._serving else ())}
        stays = [one not in leaving for one in self.running]
        count = sum(stays)
        # The last rows fill the gaps, so that few have to move.
        movers = (row for row in range(count, len(stays)) if stays[row])
        rows = [row if stays[row] else next(movers) for row in range(count)]
        self.running = [self.running[row] for row in rows]
        return ended, rows

    def _is_time_to_refill(self) -> bool:
        self._waited = self._waited + 1 if self.waiting else 0
        free = self._max_sequences - len(self.running)
        is_overdue = self._serving and self._waited > _PATIENCE
        return is_overdue or free * _REFILL_SHARE >= self._max_sequences

    def _pause_the_latest(self) -> list[Generation]:
        """Sends rows back to the head of the queue until the others can take a step."""
        paused: list[Generation] = []
        going = sorted(
            (one for one in self.running if not one.has_ended), key=lambda one: one.arrival
        )
        while len(going) > 1 and not self._fits(going, ahead=1):
            paused.append(going.pop())
            paused[-1].pause()
        self.waiting.extendleft(paused)
        return paused

    def _fits(self, batch: list[Generation], ahead: int) -> bool:
        is_mixed = batch[-1].request.adapter is not batch[0].request.adapter
        if len(batch) > self._max_sequences or (is_mixed and not self._mixes_adapters):
            return False
        prompts = list({one.prompt_copy: len(one.context) for one in batch}.values())
        replies = [one.row_length(ahead) for one in batch]
        return self._room(prompts) + self._room(replies) <= self._cache_tokens

    def _room(self, lengths: list[int]) -> int:
        return len(lengths) * max(lengths) if self._pads else sum(lengths)
