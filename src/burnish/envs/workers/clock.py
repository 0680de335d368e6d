"""Counts each episode's own time, on an event loop that many episodes share.

Waiting for the policy is not counted, and nor is time for which another episode blocks the loop.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from burnish.envs.workers.wire import NOBODY, Marker

_QUEUES = {
    wait.__code__ for wait in (asyncio.Lock.acquire, asyncio.Semaphore.acquire, asyncio.Queue.get)
}


@dataclass
class Account:
    episode: int
    questions: int = 0  # that await their reply
    excused: int = 0  # waits that have a deadline of their own
    stopped: bool = False
    seconds: float = 0.0
    blocked: float = 0.0  # the part in which it held the loop
    computed: float = 0.0  # the part of that in which it held a core
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)

    @property
    def is_queueing(self) -> bool:
        """Whether it waits for something that other episodes hold, such as a slot at a judge."""
        return any(frame.f_code in _QUEUES for task in self.tasks for frame in awaiting(task)[-1:])


def awaiting(task: asyncio.Task[Any]) -> list[FrameType]:
    """The stack of coroutines in which a task waits."""
    frames = []
    coroutine: Any = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = coroutine.cr_await
    return frames


current_account: ContextVar[Account | None] = ContextVar("account", default=None)


@contextmanager
def off_the_clock() -> Iterator[None]:
    """For waits that are sure to end, and whose length another setting governs."""
    account = current_account.get() or Account(NOBODY)
    account.excused += 1
    try:
        yield
    finally:
        account.excused -= 1


class Clock:
    def __init__(self, marker: Marker, deadline: float) -> None:
        self._marker, self.deadline = marker, deadline
        self._settled, self._blocked = time.monotonic(), 0.0
        self.accounts: dict[int, Account] = {}

    def settle(self) -> None:
        """Charges the time since the last call, in which the loop was idle, to all that run.

        Those that queue behind others are spared, unless all are: that is a deadlock.
        """
        now = time.monotonic()
        idle, self._settled, self._blocked = now - self._settled - self._blocked, now, 0.0
        queueing = {number for number, account in self.accounts.items() if account.is_queueing}
        spared = queueing if len(queueing) < len(self.accounts) else set()
        for account in self.accounts.values():
            is_waiting = account.questions or account.excused or account.episode in spared
            account.seconds += 0 if is_waiting else idle
        self._mark_idle(now)

    def mark_leaving(self) -> None:
        """Any change of the marker tells the trainer that the worker is tidying up."""
        self._marker.write(NOBODY, time.monotonic())

    def create_task(
        self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
    ) -> asyncio.Task[Any]:
        """As the loop's task factory, this also times the tasks that an episode starts."""
        task = asyncio.Task(TimedCoroutine(coroutine, self._time), loop=loop, **options)
        if account := (options.get("context") or copy_context()).get(current_account):
            account.tasks.add(task)
            task.add_done_callback(account.tasks.discard)
        return task

    def _time(self, step: Callable[..., Any], *arguments: Any) -> Any:
        if (account := current_account.get()) is None:
            return step(*arguments)
        if account.episode not in self.accounts:  # a task that outlives its episode may serve all
            account = Account(NOBODY)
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
