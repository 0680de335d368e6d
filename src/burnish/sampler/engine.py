"""The local sampler: runs the scheduler's batch on a model backend."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.forest import Forest
from burnish.images import with_placeholders
from burnish.model.backend import Backend
from burnish.model.lora import Adapter
from burnish.model.memory import Compute
from burnish.sampler.drawing import checked, draw
from burnish.sampler.guide import Guide
from burnish.sampler.prefix_cache import Owner, PrefixCache
from burnish.sampler.protocol import Request
from burnish.sampler.scheduler import Generation, Scheduler
from burnish.sampler.scoring import score
from burnish.types import Ids, Sample, Token

# Tokens that are drawn before any is read. Reading makes an accelerator's queue of work run dry.
BURSTS = {"cpu": 1, "accelerator": 8}


class LocalSampler:
    """Computes on the event loop's thread, and yields to other tasks after every burst."""

    def __init__(
        self,
        model: Backend,
        compute: Compute,
        on_progress: Callable[[], None] = lambda: None,
        tokenizer: Any = None,
        serving: bool = False,
    ) -> None:
        """Stop sequences and grammars need the `tokenizer`.

        A server must set `serving`, so that its clients do not wait for the sake of throughput.
        """
        self._serving = serving
        self._model, self._compute, self._on_progress = model, compute, on_progress
        self._tokenizer = tokenizer
        self._waiters: dict[Generation, asyncio.Future[Sample]] = {}
        self._engine: asyncio.Task[None] | None = None
        self.prefilled_tokens = 0
        self._start_afresh()

    @property
    def running(self) -> int:
        """Requests that are being computed."""
        return sum(not one.abandoned for one in self._scheduler.running)

    @property
    def waiting(self) -> int:
        return len(self._waiters) - self.running

    async def sample(
        self, request: Request, on_token: Callable[[Token], None] | None = None
    ) -> Sample:
        self._check(request)
        generation = Generation(request, on_token, self._guide(request))
        self._waiters[generation] = asyncio.get_running_loop().create_future()
        self._scheduler.waiting.append(generation)
        if self._engine is None or self._engine.done():
            self._engine = asyncio.create_task(self._run())
        try:
            return await self._waiters[generation]
        finally:
            generation.abandoned = True
            del self._waiters[generation]

    async def score(self, prompt: Ids, adapter: Adapter | None, likeliest: int = 0) -> list[Token]:
        """Each of the prompt's tokens but the first, at temperature 1."""
        self._check_prompt(prompt, 0)
        hidden = self._decoding.read(prompt[:-1], adapter, self._compute.token_budget)
        tokens: list[Token] = []
        for piece in score(self._model, hidden, tuple(with_placeholders(prompt[1:])), likeliest):
            tokens += piece
            await asyncio.sleep(0)
        return tokens

    def forget(self, adapter: Adapter) -> None:
        """Releases what is cached for it. Its requests go on, and it may be used again."""
        self._prefixes.forget(adapter.key)

    def reset(self, to_train: bool = False) -> None:
        if self._waiters:
            self._prefixes = PrefixCache(self._compute.cache_tokens)
        else:
            self._start_afresh(self._compute.kept_tokens if to_train else 0)

    def _start_afresh(self, kept_tokens: int = 0) -> None:
        self._scheduler = Scheduler(
            self._compute.max_sequences, self._compute.cache_tokens, self._serving
        )
        self._prefixes = PrefixCache(self._compute.cache_tokens)
        self._decoding = self._model.decoding(kept_tokens)

    def _check(self, request: Request) -> None:
        if request.sampling.max_tokens < 1:
            raise ValueError("A reply needs room for at least one token after its prompt.")
        self._check_prompt(request.prompt, request.sampling.max_tokens)

    def _check_prompt(self, ids: Ids, max_tokens: int) -> None:
        prompt, model = with_placeholders(ids), self._model
        if not prompt or min(prompt) < 0 or max(prompt) >= model.vocabulary:
            raise ValueError(
                "A prompt needs at least one token, and all in the model's vocabulary."
            )
        if len(prompt) + max_tokens > model.max_context:
            raise ValueError(
                f"Prompt and reply must fit the context of {model.max_context} tokens."
            )

    def _guide(self, request: Request) -> Guide | None:
        if not (request.sampling.stop_sequences or request.sampling.grammar):
            return None
        if self._tokenizer is None:
            raise ValueError("Stop sequences and grammars need a sampler with a tokenizer.")
        return Guide(request, self._tokenizer, self._model.vocabulary)

    async def _run(self) -> None:
        try:
            while self._scheduler.waiting or self._scheduler.running:
                self._step()
                self._on_progress()
                await asyncio.sleep(0)
        except Exception as error:
            self._start_afresh()
            for waiter in self._waiters.values():
                if not waiter.done():
                    waiter.set_exception(error)

    @torch.inference_mode()
    def _step(self) -> None:
        if admitted := self._scheduler.admit():
            self._prefill(admitted)
        batch = self._scheduler.running
        if not batch:
            return
        for generation, drawn in zip(batch, self._draw_burst(batch), strict=True):
            for token in drawn:
                if not (generation.finish_reason or generation.abandoned):
                    self._add(generation, token)
        ended, rows = self._scheduler.retire()
        if ended:
            self._decoding.keep(rows)
        for generation in ended:
            waiter = self._waiters.get(generation)
            if waiter and not waiter.done():
                waiter.set_result(generation.sample())

    def _draw_burst(self, batch: Sequence[Generation]) -> Iterator[Iterable[Token]]:
        """Each row's next tokens, which may go on past the end of its reply."""
        kind = "cpu" if self._model.device.type == "cpu" else "accelerator"
        most = 1 if self._decoding.reads_tokens else BURSTS[kind]
        fed: Sequence[int] | Tensor = [one.next_input for one in batch]
        burst = []
        for ahead in range(min(most, *(one.foreseeable for one in batch))):
            burst.append(draw(self._decoding.step(fed, batch[0].request.adapter), batch, ahead))
            fed = burst[-1].tokens
        return zip(*(drawn.read() for drawn in burst), strict=True)

    def _add(self, generation: Generation, token: Token) -> None:
        checked(token)
        try:
            generation.add(*token)
        except Exception as error:  # its own grammar or callback: the others go on
            generation.abandoned = True
            if (waiter := self._waiters.get(generation)) and not waiter.done():
                waiter.set_exception(error)

    def _prefill(self, admitted: dict[Ids, list[Generation]]) -> None:
        request = self._scheduler.running[0].request
        adapter = request.adapter
        # A prompt's last token is its row's first input, so a cached prompt needs no pass at all.
        forest = Forest.of([prompt[:-1] for prompt in admitted])
        slots, fresh = self._prefixes.place(
            forest, [Owner(adapter and adapter.key, request.cache_salt)] * len(forest)
        )
        budget = self._compute.token_budget
        for start in range(0, len(fresh), budget):
            self._decoding.prefill(forest, slots, fresh[start : start + budget], adapter)
            self._on_progress()
        self.prefilled_tokens += len(fresh)
        groups = [
            ([slots[node] for node in path], len(group))
            for path, group in zip(forest.paths, admitted.values(), strict=True)
        ]
        longest = max(one.request.sampling.max_tokens for one in self._scheduler.running)
        self._decoding.add(groups, longest)
