"""Decides which requests are in the batch. Holds no tensors."""

import random
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from burnish.sampler.protocol import Request
from burnish.types import FinishReason, Ids, Mask, Sample, Token

if TYPE_CHECKING:
    from burnish.sampler.guide import Guide

_REFILL_SHARE = 8  # a running batch waits until an eighth of it is free: each prefill is a pass
_PATIENCE = 4  # steps for which a server's request waits on that rule


class Generation:
    """A request in progress."""

    def __init__(
        self,
        request: Request,
        on_token: Callable[[Token], None] | None = None,
        guide: "Guide | None" = None,
    ) -> None:
        self.request = request
        self.on_token = on_token
        self.random = random.Random(request.seed)
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self._likeliest: list[tuple[tuple[int, float], ...]] = []
        self._guide = guide
        self.allowed = guide.allowed(0) if guide else None  # for the next token
        self._were_allowed: list[bytes | None] = []
        self._stop_sequence: str | None = None
        self.abandoned = False
        self.prompt_copy = object()  # the same for rows that read one copy of their prompt

    @property
    def next_input(self) -> int:
        return (self.tokens or self.request.prompt)[-1]

    @property
    def foreseeable(self) -> int:
        """How many more tokens may be drawn before any is added."""
        sampling = self.request.sampling
        if sampling.grammar or sampling.truncates:  # `allowed` is new for each
            return 1
        return sampling.max_tokens - len(self.tokens)

    def mask(self, ahead: int) -> Mask:
        return Mask(self.request.sampling.barred(len(self.tokens) + ahead), self.allowed)

    @property
    def finish_reason(self) -> FinishReason | None:
        sampling = self.request.sampling
        if self._stop_sequence or (self.tokens and self.tokens[-1] in sampling.stop_ids):
            return "stop"
        return "length" if len(self.tokens) >= sampling.max_tokens else None

    def add(
        self, token: int, logprob: float, likeliest: tuple[tuple[int, float], ...] = ()
    ) -> None:
        likeliest = likeliest[: self.request.likeliest]  # another row may have asked for more
        self._likeliest.append(likeliest)
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self._were_allowed.append(self.allowed)
        guide = self._guide
        if guide and token not in self.request.sampling.stop_ids:
            self._stop_sequence = guide.add(token)
        if self.on_token and not self._stop_sequence:
            self.on_token(Token(token, logprob, likeliest))
        self.allowed = guide.allowed(len(self.tokens)) if guide and not self.finish_reason else None

    def sample(self) -> Sample:
        adapter = self.request.adapter
        versions = (adapter.version if adapter else 0,) * len(self.tokens)
        reason = self.finish_reason or "length"
        allowed = tuple(self._were_allowed) if any(self._were_allowed) else ()
        drawn = (tuple(self.tokens), tuple(self.logprobs), versions)
        likeliest = tuple(self._likeliest) if self.request.likeliest else ()
        return Sample(*drawn, reason, allowed, self._stop_sequence, likeliest)


class Scheduler:
    """First come, first served, within limits on rows and cached tokens, one adapter at a time."""

    def __init__(self, max_sequences: int, cache_tokens: int, serving: bool = False) -> None:
        self._serving, self._waited = serving, 0
        self._max_sequences, self._cache_tokens = max_sequences, cache_tokens
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []

    def admit(self) -> dict[Ids, list[Generation]]:
        """Moves what fits into the batch, and returns it by prompt, in the order of its rows."""
        admitted: dict[Ids, list[Generation]] = {}
        self._waited = self._waited + 1 if self.waiting else 0
        is_due = self._serving and self._waited > _PATIENCE
        free = self._max_sequences - len(self.running)
        if free * _REFILL_SHARE < self._max_sequences and not is_due:
            return admitted
        batch = list(self.running)
        while self.waiting:
            generation = self.waiting[0]
            if not generation.abandoned:
                twins = admitted.get(generation.request.prompt)
                generation.prompt_copy = twins[0].prompt_copy if twins else object()
                if batch and not self._fits([*batch, generation]):
                    break
                admitted.setdefault(generation.request.prompt, []).append(generation)
                batch.append(generation)
            self.waiting.popleft()
        self.running += [generation for group in admitted.values() for generation in group]
        return admitted

    def retire(self) -> tuple[list[Generation], list[int]]:
        """Removes what has ended. Returns it, and for each remaining row the row that it was."""
        stays = [not (one.finish_reason or one.abandoned) for one in self.running]
        ended = [one for one, staying in zip(self.running, stays, strict=True) if not staying]
        count = sum(stays)
        # The last rows fill the gaps, so that few have to move.
        movers = (row for row in range(count, len(stays)) if stays[row])
        rows = [row if stays[row] else next(movers) for row in range(count)]
        self.running = [self.running[row] for row in rows]
        return ended, rows

    def _fits(self, batch: list[Generation]) -> bool:
        requests = [generation.request for generation in batch]
        first, last = ((one.adapter, one.cache_salt) for one in (requests[0], requests[-1]))
        if len(batch) > self._max_sequences or first != last:
            return False
        # Prompts and replies are each padded to the longest.
        copies = len({generation.prompt_copy for generation in batch})
        prompts = copies * max(len(request.prompt) for request in requests)
        replies = len(batch) * max(request.sampling.max_tokens for request in requests)
        return prompts + replies <= self._cache_tokens
