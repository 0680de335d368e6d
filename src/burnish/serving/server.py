"""Runs the sampler on this thread, and HTTP on another, until it is cancelled."""

import asyncio
import resource
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp

from burnish.serving.address import listen

# Longer than clients and proxies keep an idle connection, so none is closed as they reuse it.
_KEEP_ALIVE_SECONDS = 75
_GRACE_SECONDS = 2
_OPEN_FILES = 10_240  # the most that macOS grants


async def run_server(
    app: ASGIApp, listener: socket.socket, on_ready: Callable[[str], None]
) -> None:
    _allow_many_connections()
    config = uvicorn.Config(
        app,
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server, url = uvicorn.Server(config), listen(listener)
    with ThreadPoolExecutor(1, thread_name_prefix="burnish-http") as thread:
        serving = asyncio.wrap_future(thread.submit(server.run, [listener]))
        try:
            on_ready(url)
            await asyncio.shield(serving)
        finally:
            server.should_exit = True
            await serving  # meanwhile, the engine fails the replies that are in progress


def _allow_many_connections() -> None:
    """The usual limit on open files would be reached before the queue is full."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        with suppress(ValueError, OSError):
            most = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
