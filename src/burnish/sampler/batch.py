"""Runs the scheduler's choice on a model backend, a step at a time."""

import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from burnish.model.backend import Backend
from burnish.model.lora import Adapter
from burnish.model.memory import Compute
from burnish.sampler.drawing import checked, draw, not_finite
from burnish.sampler.generation import Generation
from burnish.sampler.prefill import Prefill
from burnish.sampler.prefix_cache import PrefixCache
from burnish.sampler.scheduler import Admitted, Prompt, Scheduler
from burnish.types import Token

# Tokens that are drawn before any is read. Reading makes an accelerator's queue of work run dry.
BURSTS = {"cpu": 1, "accelerator": 8}


class Batch:
    def __init__(self, model: Backend, compute: Compute, serving: bool, kept_tokens: int) -> None:
        self._model, self._compute, self._serving = model, compute, serving
        self.decoding = model.decoding(kept_tokens)
        limits = (compute.max_sequences, compute.cache_tokens)
        self.scheduler = Scheduler(
            *limits, serving, self.decoding.mixes_adapters, self.decoding.pads
        )
        self._prefixes = PrefixCache(compute.cache_tokens)
        self._with_prefixes: dict[Hashable, weakref.ref[Adapter]] = {}
        self._admitted: deque[Admitted] = deque()  # but not running yet
        self._prefill: Prefill | None = None  # of the first of those
        self.prefilled_tokens = 0

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.waiting or self._admitted or self.scheduler.running)

    def forget_prefixes(self) -> None:
        self._prefixes = PrefixCache(self._compute.cache_tokens)

    def forget(self, adapter: Adapter) -> None:
        self._prefixes.forget(adapter.key)
        self.decoding.forget(adapter)

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """At most one pass over prompts, and one burst. Returns what has ended."""
        ended = self._retire()
        if not self._admitted and (admitted := self.scheduler.admit()):
            self._admitted.append(admitted)
        if self._admitted:
            ended += self._continue_prefill()
        # In training nobody waits for a token, and fewer, fuller steps are quicker.
        if self.scheduler.running and (self._serving or not self._admitted):
            self._decode(self.scheduler.running)
            ended += self._retire()
        return ended

    def _continue_prefill(self) -> list[Generation]:
        """Returns the requests that have failed."""
        if self._serving and not self._prefill:
            self._put_off_what_needs_another_pass()
        wanted = {
            prompt: alive
            for prompt, group in self._admitted[0].items()
            if (alive := [one for one in group if not one.abandoned])
        }
        if self._prefill and len(wanted) < len(self._prefill.prompts):
            self._prefill.give_up()
            self._prefill = None
        prefill = self._prefill = self._prefill or self._place(list(wanted))
        self.prefilled_tokens += prefill.advance(self._compute.token_budget)
        if not prefill.is_done:
            return []
        self._admitted.popleft()
        self._prefill = None
        return self._start(wanted, prefill) if wanted else []

    def _put_off_what_needs_another_pass(self) -> None:
        """Prompts that are placed together start together, so the first would wait for the last."""
        groups, room = list(self._admitted[0].items()), self._compute.token_budget
        for place, (prompt, _) in enumerate(groups):
            room -= self._prefixes.missing(prompt.owner, prompt.ids[:-1])
            if room < 0 < place:
                self._admitted[0] = dict(groups[place:])
                self._admitted.appendleft(dict(groups[:place]))
                return

    def _start(self, admitted: Admitted, prefill: Prefill) -> list[Generation]:
        """Returns those that cannot."""
        rows = [one for group in admitted.values() for one in group]
        if prefill.is_finite:
            self.scheduler.start(rows)
            groups = [prefill.joining(prompt, len(group)) for prompt, group in admitted.items()]
            longest = max(one.request.sampling.max_tokens for one in self.scheduler.running)
            self.decoding.add(groups, longest)
            return []
        prefill.give_up()
        if len(admitted) > 1:  # attention spreads a NaN through a pass, so each is tried alone
            self._admitted += ({prompt: group} for prompt, group in admitted.items())
            return []
        for one in rows:
            one.error = not_finite()
        return rows

    def _place(self, prompts: Sequence[Prompt]) -> Prefill:
        """Adapters that are gone give up their slots first, so that the pool need not grow."""
        for key in [key for key, adapter in self._with_prefixes.items() if adapter() is None]:
            self._prefixes.forget(key)
            del self._with_prefixes[key]
        adapters = (prompt.adapter for prompt in prompts if prompt.adapter)
        self._with_prefixes |= {adapter.key: weakref.ref(adapter) for adapter in adapters}
        return Prefill(prompts, self._prefixes, self.decoding)

    def _decode(self, rows: Sequence[Generation]) -> None:
        for generation, tokens in zip(rows, self._draw_burst(rows), strict=True):
            try:
                for token in tokens:
                    if not generation.has_ended:
                        generation.add(*checked(token))
            except Exception as error:  # its own adapter, grammar or callback: the others go on
                generation.error = error

    def _draw_burst(self, rows: Sequence[Generation]) -> Iterator[Iterable[Token]]:
        """Each row's next tokens, which may go on past the end of its reply."""
        kind = "cpu" if self._model.device.type == "cpu" else "accelerator"
        most = 1 if self.decoding.reads_tokens else BURSTS[kind]
        fed: Sequence[int] | Tensor = [one.next_input for one in rows]
        burst = []
        for ahead in range(min(most, *(one.foreseeable for one in rows))):
            burst.append(draw(self.decoding.step(fed), rows, ahead))
            fed = burst[-1].tokens
        return zip(*(drawn.read() for drawn in burst), strict=True)

    def _retire(self) -> list[Generation]:
        before = len(self.scheduler.running)
        ended, rows = self.scheduler.retire()
        if len(rows) < before:
            self.decoding.keep(rows)
        return ended
