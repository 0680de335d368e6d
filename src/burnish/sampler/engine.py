"""The local sampler: runs the scheduler's batch on a model backend, a token at a time."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from burnish.errors import RunError
from burnish.forest import Forest
from burnish.images import with_placeholders
from burnish.model.backend import Backend
from burnish.model.distribution import log_distribution, pack
from burnish.model.memory import Compute
from burnish.sampler.guide import Guide
from burnish.sampler.prefix_cache import PrefixCache
from burnish.sampler.protocol import Request
from burnish.sampler.scheduler import Generation, Scheduler
from burnish.sampler.truncation import likely
from burnish.types import Ids, Sample

_STRETCH = 128


class LocalSampler:
    """Computes on the event loop's thread, and yields to other tasks after every token."""

    def __init__(
        self,
        model: Backend,
        compute: Compute,
        on_progress: Callable[[], None] = lambda: None,
        tokenizer: Any = None,
    ) -> None:
        """Stop sequences and grammars need the `tokenizer`."""
        self._model, self._compute, self._on_progress = model, compute, on_progress
        self._tokenizer = tokenizer
        self._waiters: dict[Generation, asyncio.Future[Sample]] = {}
        self._engine: asyncio.Task[None] | None = None
        self.prefilled_tokens = 0
        self._start_afresh()

    async def sample(
        self, request: Request, on_token: Callable[[int], None] | None = None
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

    def reset(self, to_train: bool = False) -> None:
        if self._waiters:
            self._prefixes = PrefixCache(self._compute.cache_tokens)
        else:
            self._start_afresh(self._compute.kept_tokens if to_train else 0)

    def _start_afresh(self, kept_tokens: int = 0) -> None:
        self._scheduler = Scheduler(self._compute.max_sequences, self._compute.cache_tokens)
        self._prefixes = PrefixCache(self._compute.cache_tokens)
        self._decoding = self._model.decoding(kept_tokens)

    def _check(self, request: Request) -> None:
        prompt, model = with_placeholders(request.prompt), self._model
        if not prompt or min(prompt) < 0 or max(prompt) >= model.vocabulary:
            raise ValueError(
                "A prompt needs at least one token, and all in the model's vocabulary."
            )
        if not 1 <= request.sampling.max_tokens <= model.max_context - len(prompt):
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
        logits = self._decoding.step([one.next_input for one in batch], batch[0].request.adapter)
        tokens, logprobs = draw(logits, batch)
        for generation, token, logprob in zip(batch, tokens, logprobs, strict=True):
            try:
                generation.add(token, logprob)
            except Exception as error:  # its own grammar or callback: the others go on
                generation.abandoned = True
                if (waiter := self._waiters.get(generation)) and not waiter.done():
                    waiter.set_exception(error)
        ended, rows = self._scheduler.retire()
        if ended:
            self._decoding.keep(rows)
        for generation in ended:
            waiter = self._waiters.get(generation)
            if waiter and not waiter.done():
                waiter.set_result(generation.sample())

    def _prefill(self, admitted: dict[Ids, list[Generation]]) -> None:
        adapter = self._scheduler.running[0].request.adapter
        # A prompt's last token is its row's first input, so a cached prompt needs no pass at all.
        forest = Forest.of([prompt[:-1] for prompt in admitted])
        slots, fresh = self._prefixes.place(forest, adapter and adapter.key)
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


def draw(logits: Tensor, batch: Sequence[Generation]) -> tuple[list[int], list[float]]:
    """Each row's next token and its log-probability, from that row's own random numbers."""
    samplings = [one.request.sampling for one in batch]
    temperatures = [sampling.temperature for sampling in samplings]
    logprobs = log_distribution(logits, temperatures, [one.mask for one in batch])
    _truncate(logprobs, batch)
    if any(temperatures):
        shares = torch.tensor([[1 - one.random.random()] for one in batch], device=logits.device)
        tokens = _at_share(logprobs.exp(), shares)
        if greedy := [row for row, temperature in enumerate(temperatures) if not temperature]:
            tokens[greedy] = logprobs[greedy].argmax(-1, keepdim=True)
    else:
        tokens = logprobs.argmax(-1, keepdim=True)
    chosen = logprobs.gather(1, tokens)[:, 0]
    if not chosen.isfinite().all():
        raise RunError(
            "The model's output is not finite.",
            mend="Lower train.learning_rate. If no step has run, the model's weights are damaged.",
        )
    return tokens[:, 0].tolist(), chosen.tolist()


def _at_share(probabilities: Tensor, shares: Tensor) -> Tensor:
    """The token at which each row's running total reaches its share, which is in (0, 1].

    A running total is slow, so it is taken over stretches of tokens, and then within one.
    """
    rows, width = probabilities.shape
    if width % _STRETCH:
        probabilities = functional.pad(probabilities, (0, -width % _STRETCH))
    stretches = probabilities.view(rows, -1, _STRETCH)
    stretch, shares = _reach(stretches.sum(-1), shares)
    within, _ = _reach(stretches.take_along_dim(stretch[:, :, None], dim=1)[:, 0], shares)
    return (stretch * _STRETCH + within).clamp_(max=width - 1)


def _reach(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Where the share falls, which is never on a weight of zero, and how far into that weight."""
    totals = weights.cumsum(-1)
    points = shares * totals[:, -1:]
    found = torch.searchsorted(totals, points).clamp_(max=weights.shape[1] - 1)
    before = functional.pad(totals, (1, 0)).gather(1, found)
    return found, (points - before) / (totals.gather(1, found) - before)


def _truncate(logprobs: Tensor, batch: Sequence[Generation]) -> None:
    """Narrows each row to its likely tokens, which become what its generation allows."""
    alike: dict[tuple[int | None, float, float], list[int]] = {}
    for row, generation in enumerate(batch):
        if (sampling := generation.request.sampling).truncates:
            alike.setdefault((sampling.top_k, sampling.top_p, sampling.min_p), []).append(row)
    for limits, rows in alike.items():
        chosen = logprobs[rows]
        kept = likely(chosen, *limits)
        logprobs[rows] = chosen.masked_fill_(~kept, -torch.inf).log_softmax(-1)
        for row, flags in zip(rows, kept.cpu().numpy(), strict=True):
            batch[row].allowed = pack(flags)
