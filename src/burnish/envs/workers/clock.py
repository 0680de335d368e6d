"""Counts each episode's own time, on an event loop that many episodes share.

Waiting for the policy is not counted, and nor is time for which another episode blocks the loop.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Generator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from burnish.envs.workers.wire import NOBODY, Marker


@dataclass
class Account:
    episode: int
    questions: int = 0  # that await their reply
    seconds: float = 0.0
    blocked: float = 0.0  # the part in which it held the loop
    computed: float = 0.0  # the part of that in which it held a core


current_account: ContextVar[Account | None] = ContextVar("account", default=None)


class Clock:
    def __init__(self, marker: Marker, deadline: float) -> None:
        self._marker, self.deadline = marker, deadline
        self._settled, self._blocked = time.monotonic(), 0.0
        self.accounts: dict[int, Account] = {}

    def settle(self) -> None:
        """Charges the time since the last call, in which the loop was idle, to all that run."""
        now = time.monotonic()
        idle, self._settled, self._blocked = now - self._settled - self._blocked, now, 0.0
        for account in self.accounts.values():
            account.seconds += 0 if account.questions else idle
        self._mark_idle(now)

    def create_task(
        self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
    ) -> asyncio.Task[Any]:
        """As the loop's task factory, this also times the tasks that an episode starts."""
        return asyncio.Task(TimedCoroutine(coroutine, self._time), loop=loop, **options)

    def _time(self, step: Callable[..., Any], *arguments: Any) -> Any:
        if (account := current_account.get()) is None:
            return step(*arguments)
        started, computing = time.monotonic(), time.thread_time()
        self._marker.write(account.episode, started + max(self.deadline - account.seconds, 0))
        try:
            return step(*arguments)
        finally:
            ended = time.monotonic()
            self._blocked += ended - started
            account.seconds += ended - started
            account.blocked += ended - started
            account.computed += time.thread_time() - computing
            self._mark_idle(ended)

    def _mark_idle(self, now: float) -> None:
        """A callback or a thread can stall the loop too, although it has no account."""
        self._marker.write(NOBODY, now + self.deadline if self.accounts else float("inf"))


class TimedCoroutine(Coroutine[Any, Any, Any]):
    def __init__(self, inner: Coroutine[Any, Any, Any], timer: Callable[..., Any]) -> None:
        self._inner, self._timer = inner, timer

    def send(self, value: Any) -> Any:
        return self._timer(self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._timer(self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._inner.__await__()

    def __getattr__(self, name: str) -> Any:
        """Libraries such as anyio look into a task's coroutine."""
        return getattr(self._inner, name)
