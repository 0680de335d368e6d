"""Runs a web app that holds no model itself, and keeps other sites' pages from driving it."""

import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from starlette.requests import Request
from starlette.types import ASGIApp

from burnish.errors import shorten
from burnish.openai_api.errors import ApiError
from burnish.serving.address import listen
from burnish.serving.server import http_server


def serve_http(app: ASGIApp, listener: socket.socket, on_ready: Callable[[str], None]) -> None:
    """Until Ctrl-C. It has a thread of its own, since a notebook's is running a loop already."""
    server, url = http_server(app, lifespan="on"), listen(listener).removesuffix("/v1")
    with ThreadPoolExecutor(1, thread_name_prefix="burnish-http") as thread:
        serving = thread.submit(server.run, [listener])
        try:
            with suppress(KeyboardInterrupt):
                on_ready(url)
                serving.result()
        finally:
            server.should_exit = True


def require_own_origin(request: Request) -> None:
    """A browser names the page that a request comes from, and no page can lie about that."""
    if (origin := request.headers.get("origin")) is None:
        return
    is_own = origin.partition("://")[2].lower() == request.headers.get("host", "").lower()
    # Behind a proxy that rewrites Host, only the browser can still tell.
    if not (is_own or request.headers.get("sec-fetch-site") == "same-origin"):
        raise ApiError(403, f"Pages from {shorten(origin)!r} may not use this server.")
