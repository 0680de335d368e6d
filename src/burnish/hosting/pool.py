"""Decides which base models are in memory, and passes requests on to them."""

import asyncio
import json
import os
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, Self

import httpx2
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from burnish.errors import InputError
from burnish.hosting.host import Adapter, Base, Host
from burnish.openai_api.errors import ApiError
from burnish.runs.reference import check_is_name
from burnish.serving.sending import WhileConnected

MAX_MODELS = 2
CHAT, COMPLETION = "/chat/completions", "/completions"
_IDLE_SECONDS, _LOOK_SECONDS = 600, 30


class Pool:
    """Use it within `async with`. A model that nothing keeps is dropped once it is idle."""

    def __init__(self, variables: Mapping[str, str] = os.environ, limit: int = MAX_MODELS) -> None:
        self._variables, self._limit = variables, limit
        self._hosts: dict[Base, Host] = {}
        self.kept: dict[str, Adapter] = {}  # by the name that each is served under

    async def __aenter__(self) -> Self:
        self._logs = tempfile.TemporaryDirectory(prefix="burnish-models-")
        self._tidying = asyncio.create_task(self._drop_the_idle())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._tidying.cancel()
        while self._hosts:
            await self._hosts.popitem()[1].close()
        self._logs.cleanup()

    async def chat(self, body: dict[str, Any], base: bool) -> Response:
        """With the run that `model` names, or with its base."""
        name = body.get("model")
        if not isinstance(name, str):
            raise ApiError(400, "'model' must name a run.", param="model")
        try:
            adapter = await asyncio.to_thread(Adapter.find, check_is_name(name, with_step=True))
        except InputError as error:
            raise ApiError.of(error, "model", 404) from None
        return await self.answer(CHAT, body, adapter, base)

    async def answer(
        self, route: str, body: dict[str, Any], adapter: Adapter, base: bool = False
    ) -> Response:
        name = adapter.base.model if base else adapter.token
        try:
            asked = json.dumps(body | {"model": name}, allow_nan=False).encode()
        except (ValueError, RecursionError):
            cause = "The body holds a number that JSON does not have, or is nested too deeply."
            raise ApiError(400, cause) from None
        held = AsyncExitStack()
        host = await held.enter_async_context(self.serving(adapter))

        async def relay(send: Send) -> None:
            async with host.asking(route, asked) as reply:
                await _as_called(body["model"], reply, adapter.token).stream_response(send)

        return _Relay(relay, held)

    def is_loaded(self, adapter: Adapter) -> bool:
        return adapter.base in self._hosts and self._hosts[adapter.base].has(adapter)

    @asynccontextmanager
    async def serving(self, adapter: Adapter) -> AsyncIterator[Host]:
        """The adapter is loaded, and its base stays until this ends."""
        while adapter.base not in self._hosts and len(self._hosts) >= self._limit:
            await self._make_room()
        if not (host := self._hosts.get(adapter.base)):
            descriptor, log = tempfile.mkstemp(dir=self._logs.name)
            os.close(descriptor)
            host = self._hosts[adapter.base] = Host(adapter.base, Path(log), self._variables)
        host.users += 1
        try:
            await host.prepare(adapter, {one.token for one in self.kept.values()})
            yield host
        finally:
            host.users, host.last_used = host.users - 1, time.monotonic()

    def _spare(self) -> list[Base]:
        """The longest unused first."""
        kept = {adapter.base for adapter in self.kept.values()}
        spare = [base for base, host in self._hosts.items() if not (host.users or base in kept)]
        return sorted(spare, key=lambda base: self._hosts[base].last_used)

    async def _make_room(self) -> None:
        if not (spare := self._spare()):
            raise ApiError(
                503,
                f"There is room for {self._limit} base model(s), and each is deployed or in use. "
                "Try later, undeploy one, or raise the server's --max-models.",
            )
        await self._hosts.pop(spare[0]).close()

    async def _drop_the_idle(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            for base in self._spare()[:1]:
                if time.monotonic() > self._hosts[base].last_used + _IDLE_SECONDS:
                    await self._hosts.pop(base).close()


class _Relay(WhileConnected):
    """A client that leaves gives up its place in the batch, whether or not it streams."""

    def __init__(self, work: Callable[[Send], Awaitable[None]], held: AsyncExitStack) -> None:
        super().__init__(work)
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await super().__call__(scope, receive, send)


def _as_called(name: str, reply: httpx2.Response, token: str) -> StreamingResponse:
    """A host's reply as it comes, with the name that the client asked for."""
    shown = ("content-type", "retry-after", "cache-control")
    headers = {key: reply.headers[key] for key in shown if key in reply.headers}
    lines = _renamed(reply, token.encode(), json.dumps(name)[1:-1].encode())
    return StreamingResponse(lines, reply.status_code, headers)


async def _renamed(reply: httpx2.Response, old: bytes, new: bytes) -> AsyncIterator[bytes]:
    pending = b""
    try:
        async for piece in reply.aiter_bytes():
            whole, newline, pending = (pending + piece).rpartition(b"\n")
            if newline:
                yield whole.replace(old, new) + newline
        yield pending.replace(old, new)
    except httpx2.TransportError:
        error = ApiError(502, "The model's process ended during the reply.")
        yield f"\n\ndata: {json.dumps(error.body())}\n\n".encode()
