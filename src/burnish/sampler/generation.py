"""A request in progress. Holds no tensors."""

import itertools
import random
from collections.abc import Callable
from typing import TYPE_CHECKING

from burnish.sampler.protocol import Request
from burnish.types import FinishReason, Mask, Sample, Token

if TYPE_CHECKING:
    from burnish.sampler.guide import Guide

_ARRIVALS = itertools.count()


class Generation:
    def __init__(
        self,
        request: Request,
        on_token: Callable[[Token], None] | None = None,
        guide: "Guide | None" = None,
    ) -> None:
        self.request = request
        self.on_token = on_token
        self.arrival = next(_ARRIVALS)
        self.context = request.prompt  # what its row continues: after a pause, the reply so far too
        self.random = random.Random(request.seed)
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self._likeliest: list[tuple[tuple[int, float], ...]] = []
        self._guide = guide
        self.allowed = guide.allowed(0) if guide else None  # for the next token
        self._were_allowed: list[bytes | None] = []
        self._stop_sequence: str | None = None
        self.abandoned = False
        self.error: Exception | None = None
        self.prompt_copy = object()  # the same for rows that read one copy of their prompt

    @property
    def has_ended(self) -> bool:
        return bool(self.finish_reason or self.abandoned or self.error)

    def row_length(self, ahead: int) -> int:
        """The most tokens that its row may hold after so many more steps."""
        drawn = min(len(self.tokens) + ahead, self.request.sampling.max_tokens)
        return len(self.request.prompt) + drawn - len(self.context)

    def pause(self) -> None:
        self.context = (*self.request.prompt, *self.tokens)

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
