"""Runs async work from ordinary code, also in a notebook, whose own event loop is running."""

import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")

# Always the same thread, because torch keeps a team of workers for each thread that calls it.
_beside_a_loop = ThreadPoolExecutor(1, thread_name_prefix="burnish")
_off_the_loop = ThreadPoolExecutor(1, thread_name_prefix="burnish-learner")


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """An interrupt cancels the work, waits for it to tidy up, and raises KeyboardInterrupt."""
    if not _loop_is_running():
        return asyncio.run(work)
    started: Future[asyncio.Task[T]] = Future()

    async def announce() -> T:
        task = asyncio.create_task(work)
        started.set_result(task)
        return await task

    result = _beside_a_loop.submit(asyncio.run, announce())
    try:
        return result.result()
    except KeyboardInterrupt:
        task = started.result()
        with suppress(RuntimeError, asyncio.CancelledError):  # it may have ended meanwhile
            task.get_loop().call_soon_threadsafe(task.cancel)
            result.result()
        raise


async def in_thread(work: Callable[[], T]) -> T:
    """As if it were called directly, a cancellation waits for it and lands at the next await."""
    result, task = _off_the_loop.submit(work), asyncio.current_task()
    assert task
    ended = asyncio.wrap_future(result)
    ended.add_done_callback(asyncio.Future.exception)  # it is raised from `result`
    try:
        await asyncio.wait([ended])
    except asyncio.CancelledError:
        if not result.exception():
            task.uncancel()
            task.cancel()
    return result.result()


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@contextmanager
def interruptible() -> Iterator[None]:
    """Lets Ctrl-C break in at once, where nothing is at stake and the next await is far off."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    interrupted = threading.Event()

    def interrupt(*_: object) -> None:
        interrupted.set()
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except Exception:
        if not interrupted.is_set():
            raise
    finally:
        signal.signal(signal.SIGINT, handler)
    if interrupted.is_set():  # an import may swallow it, or turn it into another error
        raise KeyboardInterrupt
