"""Lets the thread that speaks HTTP use the sampler, which keeps its own thread busy.

On one event loop, a refusal or a health check would wait for several of the model's passes.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from burnish.model.backend import Backend
from burnish.model.lora import Adapter
from burnish.model.memory import Compute
from burnish.openai_api.errors import ApiError
from burnish.sampler.engine import LocalSampler
from burnish.sampler.protocol import Request
from burnish.types import Ids, Sample, Token


class Event(NamedTuple):
    """Tokens as they are drawn, and then the sample or the reason why there is none."""

    place: int  # of its request
    news: Token | Sample | Exception
    time: float


class Engine:
    """Made in the task that keeps the sampler's loop going, and ends when that is cancelled."""

    def __init__(self, model: Backend, compute: Compute, tokenizer: Any) -> None:
        self.sampler = LocalSampler(model, compute, self._between_passes, tokenizer, serving=True)
        self._loop, self._owner = asyncio.get_running_loop(), asyncio.current_task()
        self._errands: deque[Callable[[], object]] = deque()  # for the sampler's thread
        self._deliveries: list[tuple[asyncio.Queue[Event], Event]] = []  # for the other
        self._http: asyncio.AbstractEventLoop | None = None

    @contextmanager
    def sampling(
        self, requests: Sequence[Request], streams: bool
    ) -> Iterator[asyncio.Queue[Event]]:
        """Unless it `streams`, only first tokens are told. Leaving it frees the requests' rows."""
        self._http = asyncio.get_running_loop()
        events, tasks = asyncio.Queue[Event](), list[asyncio.Task[None]]()

        def start() -> None:
            for place, request in enumerate(requests):
                tell = partial(self._tell, events, place)
                tasks.append(asyncio.create_task(self._sample(request, tell, streams)))

        def cancel() -> None:
            for task in tasks:
                task.cancel()

        self._send(start)
        try:
            yield events
        finally:
            self._send(cancel)

    def score(self, prompt: Ids, adapter: Adapter | None, likeliest: int) -> Awaitable[list[Token]]:
        scoring = self.sampler.score(prompt, adapter, likeliest)
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(scoring, self._loop))

    def forget(self, adapter: Adapter) -> None:
        self._send(partial(self.sampler.forget, adapter))

    async def _sample(
        self, request: Request, tell: Callable[[Token | Sample | Exception], None], streams: bool
    ) -> None:
        wanted = True

        def on_token(token: Token) -> None:
            nonlocal wanted
            if wanted:
                tell(token)
            wanted = streams

        try:
            self._check_open()
            tell(await self.sampler.sample(request, on_token))
        except Exception as error:
            tell(error)
        self._deliver()

    def _between_passes(self) -> None:
        self._check_open()
        self._deliver()
        self._run_errands()  # now, or a new request would miss the next pass

    def _check_open(self) -> None:
        if self._owner and self._owner.cancelling():
            raise ApiError(503, "The server is shutting down.")

    def _send(self, errand: Callable[[], object]) -> None:
        self._errands.append(errand)
        self._loop.call_soon_threadsafe(self._run_errands)

    def _run_errands(self) -> None:
        while self._errands:
            self._errands.popleft()()

    def _tell(
        self, events: asyncio.Queue[Event], place: int, news: Token | Sample | Exception
    ) -> None:
        self._deliveries.append((events, Event(place, news, time.monotonic())))

    def _deliver(self) -> None:
        """A pass's tokens together, since the threads contend each time that one is woken."""
        deliveries, self._deliveries = self._deliveries, []

        def put() -> None:
            for events, event in deliveries:
                events.put_nowait(event)

        if deliveries and self._http and not self._http.is_closed():
            self._http.call_soon_threadsafe(put)
