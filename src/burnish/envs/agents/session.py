"""One endpoint's requests, each turned into calls of the policy exactly once.

Requests wait in the listener's thread. The policy is called on the episode's own loop.
"""

import asyncio
import contextvars
import hashlib
import json
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from burnish.envs.agents import deadlock
from burnish.envs.agents.history import History
from burnish.envs.agents.settings import REFUSED, cut_at, overruled, warn_once
from burnish.errors import InputError, Unscored, shorten
from burnish.openai_api.chat import ChatRequest
from burnish.openai_api.errors import ApiError
from burnish.types import Policy, Reply

_POLL_SECONDS = 0.1
_GAVE_UP = (
    "The agent did not wait for a reply that it had asked for, so its score is not the model's. "
    "Raise its timeouts: a reply can take as long as a training step."
)


@dataclass
class _Call:
    digest: bytes  # of the request's body
    replies: Future[list[Reply]]
    abandoned: bool = False  # its client has hung up, and may retry
    delivered: bool = False


class Session:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._history = policy, History()
        self._episode = deadlock.EpisodeLoop()
        self._context = contextvars.copy_context()  # so that the wait is not the episode's time
        self._calls: list[_Call] = []
        self._asking: set[asyncio.Task[Any]] = set()
        self._is_closed = self._has_answered = False
        self._refusal: str | None = None
        self.failure: Exception | None = None  # whatever the agent makes of it, it ends the episode

    async def answer(self, body: Any, is_retry: bool) -> tuple[ChatRequest, list[Reply]]:
        """Raises ApiError. If it is cancelled, the replies are kept for a retry."""
        request = ChatRequest.read(body)
        for name in (name for name in REFUSED if getattr(request, name)):
            cause = f"{name} is not supported in training. Leave it out."
            raise ApiError(400, cause, param=name, code="unsupported_parameter")
        digest = hashlib.sha256(json.dumps(body, sort_keys=True).encode()).digest()
        call = self._earlier(digest, is_retry) or self._start(digest, request)
        call.abandoned = False
        try:
            await self._wait_for(call.replies)
        except asyncio.CancelledError:
            call.abandoned = True
            raise
        call.delivered = True
        if call.replies.cancelled():
            raise ApiError(410, "The episode has ended.", code="episode_ended")
        replies, self._has_answered = call.replies.result(), True
        return request, replies

    def note_refusal(self, error: ApiError) -> None:
        """An agent may keep the error to itself."""
        if not self._is_closed:
            self._refusal = f"The agent's request was refused: {shorten(error, 400)}"
            warn_once(self._refusal)

    def check(self) -> None:
        """Raises where a score would say nothing of the model."""
        if self.failure:
            raise self.failure
        if self._refusal and not self._has_answered:
            raise Unscored(self._refusal)
        if not all(call.delivered for call in self._calls):
            raise Unscored(_GAVE_UP)

    def close(self) -> None:
        self._is_closed = True
        for asking in self._asking:
            asking.cancel()

    def _earlier(self, digest: bytes, is_retry: bool) -> _Call | None:
        """The same request again is a new turn, unless its reply never reached the agent."""
        same = [call for call in reversed(self._calls) if call.digest == digest]
        return next(
            (call for call in same if call.abandoned), same[0] if same and is_retry else None
        )

    def _start(self, digest: bytes, request: ChatRequest) -> _Call:
        start = asyncio.run_coroutine_threadsafe
        call = _Call(
            digest, self._context.copy().run(start, self._ask(request), self._episode.loop)
        )
        self._calls.append(call)
        return call

    async def _wait_for(self, replies: Future[list[Reply]]) -> None:
        loop, ended, was_stuck = asyncio.get_running_loop(), asyncio.Event(), False
        replies.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
        while not replies.done():
            is_stuck = self._episode.is_stuck()
            if is_stuck and was_stuck:
                self.failure = Unscored(deadlock.ADVICE)
                raise ApiError(400, deadlock.ADVICE)
            was_stuck = is_stuck
            if self._is_closed:
                replies.cancel()
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), _POLL_SECONDS)

    async def _ask(self, request: ChatRequest) -> list[Reply]:
        if self._is_closed or self.failure:
            raise asyncio.CancelledError
        messages = self._history.restored(request.conversation())
        tools = request.required_tools() or request.schemas()
        for warning in overruled(request):
            warn_once(warning)
        asking = [
            asyncio.create_task(self._policy(messages, tools or None)) for _ in range(request.n)
        ]
        self._asking.update(asking)
        try:
            replies = await asyncio.gather(*asking)
        except InputError as error:
            raise ApiError.of(error) from None
        except Exception as error:
            self.failure = self.failure or error
            raise ApiError(500, f"The episode has failed: {shorten(error, 400)}") from None
        finally:
            self._asking.difference_update(asking)
            for one in asking:
                one.cancel()
        for reply in replies:
            self._history.add(messages, reply)
        return [cut_at(request.stop or (), reply) for reply in replies]
