"""Runs the sampler on this thread, and HTTP on another, until it is cancelled."""

import asyncio
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import uvicorn
from starlette.types import ASGIApp

from burnish.open_files import allow_many_open_files
from burnish.serving.address import listen

# Longer than clients and proxies keep an idle connection, so none is closed as they reuse it.
_KEEP_ALIVE_SECONDS = 75
_GRACE_SECONDS = 2


def http_server(app: ASGIApp, lifespan: Literal["on", "off"] = "off") -> uvicorn.Server:
    allow_many_open_files()  # or they would run out before the queue is full
    config = uvicorn.Config(
        app,
        loop="asyncio",
        ws="none",
        lifespan=lifespan,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    return uvicorn.Server(config)


async def run_server(
    app: ASGIApp, listener: socket.socket, on_ready: Callable[[str], None]
) -> None:
    server, url = http_server(app), listen(listener)
    with ThreadPoolExecutor(1, thread_name_prefix="burnish-http") as thread:
        serving = asyncio.wrap_future(thread.submit(server.run, [listener]))
        try:
            on_ready(url)
            await asyncio.shield(serving)
        finally:
            server.should_exit = True
            await serving  # meanwhile, the engine fails the replies that are in progress
