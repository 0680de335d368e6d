"""A response that is worked out while it is sent, and dropped when its client leaves."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from burnish.errors import BurnishError, Unscored
from burnish.openai_api.errors import ApiError
from burnish.openai_api.responses import EVENT_STREAM, LAST_EVENT, Json, event

OUTCOME = "burnish.status"  # in the scope, where it is not the status that was sent
CLIENT_LEFT = 499  # as nginx has it


class WhileConnected(Response):
    """Starlette would notice a client's leaving only on writing to it, if at all."""

    def __init__(self, work: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        working = asyncio.create_task(self._answer(scope, send))
        leaving = asyncio.create_task(_until_gone(receive))
        try:
            await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                scope[OUTCOME] = CLIENT_LEFT
        finally:
            working.cancel()
            leaving.cancel()

    async def _answer(self, scope: Scope, send: Send) -> None:
        started = False

        async def noting(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            await self._work(noting)
        except Exception as error:
            failure = as_api_error(error)
            scope[OUTCOME] = failure.status
            if started:
                await send_events([failure.body()], send, last=True)
            else:
                await send_whole(failure.response(), send)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, Unscored):  # its grammar has a dead end
        return ApiError(400, str(error).replace("structured_outputs", "its format"))
    if isinstance(error, RecursionError):
        return ApiError(400, "The request is nested too deeply.")
    if isinstance(error, BurnishError):
        return ApiError(500, error.cause)
    logging.getLogger("uvicorn.error").error("A request failed.", exc_info=error)
    return ApiError(500, f"The server failed with {type(error).__name__}. Its log has the cause.")


async def send_whole(response: Response, send: Send) -> None:
    status, headers = response.status_code, response.raw_headers
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": response.body})


async def start_events(send: Send) -> None:
    headers = [(b"content-type", EVENT_STREAM.encode()), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


async def send_events(chunks: Sequence[Json], send: Send, last: bool = False) -> None:
    if body := b"".join(map(event, chunks)) + LAST_EVENT * last:
        await send({"type": "http.response.body", "body": body, "more_body": not last})


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
