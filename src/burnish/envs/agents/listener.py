"""The HTTP side of a process's endpoints. A request's key says which episode it belongs to.

It has a thread of its own, so that it can still refuse a client that blocks the episodes' loop.
"""

import asyncio
import hashlib
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from burnish.envs.agents.session import Session
from burnish.envs.agents.settings import MODEL
from burnish.errors import InputError, shorten
from burnish.openai_api.chat import ChatRequest
from burnish.openai_api.errors import ApiError
from burnish.openai_api.guards import bearer_key, read_json, wrong_key
from burnish.openai_api.responses import (
    EVENT_STREAM,
    Envelope,
    chat_choice,
    chat_events,
    encoded,
    usage,
)
from burnish.types import Reply

_BACKLOG = 4096
_CARD = {"id": MODEL, "object": "model", "created": 0, "owned_by": "burnish"}


class Listener:
    def __init__(self, address: str) -> None:
        self._sessions: dict[bytes, Session] = {}  # by the key's digest, whose timing tells nothing
        bound = _bound(address)
        self._port = bound.getsockname()[1]
        config = uvicorn.Config(
            self,
            interface="asgi3",
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            backlog=_BACKLOG,
        )
        threading.Thread(target=uvicorn.Server(config).run, args=([bound],), daemon=True).start()

    def url(self, host: str) -> str:
        return f"http://{f'[{host}]' if ':' in host else host}:{self._port}/v1"

    @contextmanager
    def serving(self, key: str, session: Session) -> Iterator[None]:
        self._sessions[_digest(key)] = session
        try:
            yield
        finally:
            del self._sessions[_digest(key)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        session = self._sessions.get(_digest(bearer_key(request)))
        try:
            if session is None:
                raise wrong_key()
            response = await _respond(request, session)
            response.headers["Connection"] = "close"  # an agent may never close its client
        except ApiError as error:
            if session:
                session.note_refusal(error)
            response = error.response()
            response.headers["X-Should-Retry"] = "false"
        await response(scope, receive, send)


def listener_for(host: str, bind: str | None) -> Listener:
    is_name = isinstance(host, str) and re.fullmatch(
        r"[\w.-]+|[\da-fA-F.]*(:[\da-fA-F.]*){2,}", host
    )
    if not is_name or host in ("0.0.0.0", "::"):
        raise InputError(
            f"An agent cannot reach the host {shorten(repr(host))}.",
            mend="Give this machine's name or address, with no scheme and no port. To listen on "
            'every address, add bind="0.0.0.0".',
        )
    return _listener(bind or host)


_listener = cache(Listener)


def _bound(address: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, 0), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        raise InputError(
            f"The endpoint cannot listen on {shorten(address)!r}: {shorten(error)}",
            mend="If only the agent knows this machine by that name, give one of its own "
            "addresses as bind.",
        ) from None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


async def _respond(request: Request, session: Session) -> Response:
    route = f"{request.method} {request.scope['path'].rstrip('/')}"
    if route == "GET /v1/models":
        return JSONResponse({"object": "list", "data": [_CARD]})
    if route == f"GET /v1/models/{MODEL}":
        return JSONResponse(_CARD)
    if route != "POST /v1/chat/completions":
        cause = f"There is no {shorten(route)}. An episode has only chat completions and models."
        raise ApiError(404, cause)
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # as OpenAI's clients say
    answering = asyncio.create_task(session.answer(await read_json(request), is_retry))
    hanging_up = asyncio.ensure_future(request.receive())
    await asyncio.wait([answering, hanging_up], return_when=asyncio.FIRST_COMPLETED)
    hanging_up.cancel()
    if answering.cancel():
        return Response(status_code=499)  # nobody reads it
    return _completion(*answering.result())


def _completion(request: ChatRequest, replies: list[Reply]) -> Response:
    counted = usage(
        replies[0]._prompt_tokens,
        sum(len(reply._ids) for reply in replies),
        sum(reply._thinking_tokens for reply in replies),
    )
    envelope = Envelope(request.model)
    if request.stream:
        events = chat_events(envelope, replies, counted if request.streams_usage else None)
        return Response(events, media_type=EVENT_STREAM)
    choices = [chat_choice(reply, index) for index, reply in enumerate(replies)]
    return Response(encoded(envelope.whole(choices, counted)), media_type="application/json")
