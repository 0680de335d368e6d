"""Takes a request for replies from the queue to its last byte."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager

from starlette.responses import Response
from starlette.types import Send

from burnish.images import with_placeholders
from burnish.openai_api import responses
from burnish.openai_api.chat import ChatRequest
from burnish.openai_api.errors import ApiError
from burnish.openai_api.responses import Json
from burnish.serving.catalog import Catalog
from burnish.serving.chats import order_chat
from burnish.serving.choice import Order
from burnish.serving.completions import CompletionRequest, order_completions, prompt_logprobs
from burnish.serving.drawing import Limits
from burnish.serving.engine import Engine, Event
from burnish.serving.metrics import Metrics
from burnish.serving.sending import send_events, send_whole, start_events
from burnish.types import Sample

Asked = ChatRequest | CompletionRequest


class Answerer:
    def __init__(self, engine: Engine, catalog: Catalog, limits: Limits, max_queue: int) -> None:
        self._engine, self._catalog, self._limits = engine, catalog, limits
        self._max_queue, self._accepted = max_queue, 0
        self.metrics = Metrics(
            running=lambda: engine.sampler.running,
            waiting=lambda: max(0, self._accepted - engine.sampler.running),
            adapters=lambda: catalog.adapters,
        )

    async def answer(self, body: Asked, send: Send) -> None:
        arrived = time.monotonic()
        with self._catalog.using(body.model) as model, self._place_in_queue(body):
            # Long prompts, images and grammars take a while.
            if isinstance(body, ChatRequest):
                order = await asyncio.to_thread(order_chat, body, model, self._limits)
            else:
                order = await asyncio.to_thread(order_completions, body, model, self._limits)
            await (self._stream if body.stream else self._whole)(body, order, send, arrived)

    @contextmanager
    def _place_in_queue(self, body: Asked) -> Iterator[None]:
        replies = body.n if isinstance(body, ChatRequest) else body.replies
        if replies > self._max_queue:
            cause = f"The request is for {replies} replies, and the queue holds {self._max_queue}."
            raise ApiError(400, cause, param="n")
        if self._accepted + replies > self._max_queue:
            cause = f"The queue of {self._max_queue} replies is full. Try again shortly."
            raise ApiError(429, cause, code="queue_full", headers={"Retry-After": "1"})
        self._accepted += replies
        try:
            yield
        finally:
            self._accepted -= replies

    async def _whole(self, body: Asked, order: Order, send: Send, arrived: float) -> None:
        samples = await self._sample(order, arrived)
        choices = [one.whole(sample) for one, sample in zip(order.choices, samples, strict=True)]
        if isinstance(body, CompletionRequest) and body.prompt_logprobs is not None:
            adapter = order.choices[0].request.adapter
            for place, prompt in enumerate(order.prompts):
                scored = await self._engine.score(prompt, adapter, body.prompt_logprobs)
                entries = prompt_logprobs(scored, self._limits.speller)
                for choice in choices[place * body.n : (place + 1) * body.n]:
                    choice["prompt_logprobs"] = entries
        whole = order.envelope.whole(choices, _usage(order, samples)) | _prompt_ids(body, order)
        await send_whole(Response(responses.encoded(whole), media_type="application/json"), send)

    async def _stream(self, body: Asked, order: Order, send: Send, arrived: float) -> None:
        envelope = order.envelope
        unsent = [envelope.chunk(part) for one in order.choices for part in one.opening()]
        unsent = [chunk | _prompt_ids(body, order) for chunk in unsent[:1]] + unsent[1:]
        started = False

        async def show(events: Sequence[Event]) -> None:
            nonlocal started
            if not started:  # only now, so that a request that fails at once gets its status
                await start_events(send)
                started = True
            for place, news, _ in events:
                assert not isinstance(news, Exception)
                unsent.extend(map(envelope.chunk, order.choices[place].chunks(news)))
            await send_events(unsent, send)
            unsent.clear()

        usage = _usage(order, await self._sample(order, arrived, show))
        await send_events([envelope.usage_chunk(usage)] * body.streams_usage, send, last=True)

    async def _sample(
        self,
        order: Order,
        arrived: float,
        show: Callable[[Sequence[Event]], Awaitable[None]] | None = None,
    ) -> list[Sample]:
        requests, metrics = [choice.request for choice in order.choices], self.metrics
        samples: dict[int, Sample] = {}
        has_begun = False
        with self._engine.sampling(requests, streams=show is not None) as queue:
            while len(samples) < len(requests):
                events = [await queue.get()]
                events += [queue.get_nowait() for _ in range(queue.qsize())]
                for place, news, _ in events:
                    if isinstance(news, Exception):
                        raise news
                    if isinstance(news, Sample):
                        samples[place] = news
                if not has_begun:
                    metrics.first_token.observe(events[0].time - arrived)
                    has_begun = True
                if show:
                    await show(events)
        metrics.duration.observe(time.monotonic() - arrived)
        metrics.prompt_tokens.inc(sum(map(len, order.prompts)))
        metrics.reply_tokens.inc(sum(len(sample.tokens) for sample in samples.values()))
        return [samples[place] for place in range(len(requests))]


def _usage(order: Order, samples: Sequence[Sample]) -> Json:
    return responses.usage(
        sum(map(len, order.prompts)),
        sum(len(sample.tokens) for sample in samples),
        sum(choice.reasoning_tokens for choice in order.choices),
    )


def _prompt_ids(body: Asked, order: Order) -> Json:
    """vLLM has a chat's beside the choices, and a completion's in each."""
    wanted = isinstance(body, ChatRequest) and body.return_token_ids
    return {"prompt_token_ids": with_placeholders(order.prompts[0])} if wanted else {}
