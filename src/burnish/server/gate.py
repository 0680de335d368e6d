"""Who is asking, and how much they may send. It is settled before any body is read."""

from collections.abc import Awaitable, Callable
from typing import get_args

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from burnish.client.wire import Role
from burnish.dashboard.rendering import explain
from burnish.dashboard.site import Viewer
from burnish.hosting.http import require_own_origin
from burnish.openai_api.errors import ApiError
from burnish.openai_api.guards import MAX_BODY_BYTES, bearer_key, wrong_key
from burnish.server.keys import Keys
from burnish.training.progress import size

COOKIE = "burnish_session"
# These hold nothing of the team's. Any other path needs a key, whether or not it has a route.
_OPEN, _OPEN_UNDER = ("/health", "/openapi.json", "/login"), "/static/"
_FOR_PROGRAMS = ("/api/", "/v1/")  # where a browser's session does not count
_UPLOADS, _OPEN_BODY_BYTES = "/api/files/", 2**14
_VIEWER = "burnish.viewer"


class Gate:
    def __init__(self, app: ASGIApp, keys: Keys, max_upload_bytes: int) -> None:
        self._app, self._keys, self._max_upload_bytes = app, keys, max_upload_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        try:
            scope[_VIEWER] = viewer = await run_in_threadpool(self._identified, request)
            limit = self._limit(request, viewer)
        except ApiError as refusal:
            is_page = not scope["path"].startswith(_FOR_PROGRAMS)
            response = explain(request, refusal) if is_page else refusal.response()
            return await response(scope, receive, send)
        return await self._app(scope, _at_most(limit, receive), send)

    def _identified(self, request: Request) -> Viewer | None:
        path, key = request.scope["path"], bearer_key(request)
        if not key:  # a browser adds a cookie to any page's request, but never a key
            require_own_origin(request)
        if path in _OPEN or path.startswith(_OPEN_UNDER):
            return None
        if key or path.startswith(_FOR_PROGRAMS):
            viewer = self._keys.holder(key)
        else:
            viewer = self._keys.visitor(request.cookies.get(COOKIE, ""))
        if not viewer:
            raise wrong_key()
        return viewer

    def _limit(self, request: Request, viewer: Viewer | None) -> int:
        is_upload = request.method == "PUT" and request.scope["path"].startswith(_UPLOADS)
        limit = self._max_upload_bytes if is_upload else MAX_BODY_BYTES
        limit = limit if viewer else _OPEN_BODY_BYTES
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared[:20]) > limit:
            raise ApiError(413, _too_large(limit), code="body_too_large")
        return limit


def viewer_of(request: Request) -> Viewer:
    if not (viewer := request.scope.get(_VIEWER)):
        raise wrong_key()
    assert isinstance(viewer, Viewer)
    return viewer


def require_role(viewer: Viewer, role: Role) -> Viewer:
    ranks = get_args(Role)
    if ranks.index(viewer.role) < ranks.index(role):
        raise ApiError(403, f"This needs the role {role}, and the key's is {viewer.role}.")
    return viewer


def at_least(role: Role) -> Callable[[Request], Awaitable[Viewer]]:
    async def checked(request: Request) -> Viewer:
        return require_role(viewer_of(request), role)

    return checked


def _at_most(limit: int, receive: Receive) -> Receive:
    left = limit

    async def counting() -> Message:
        nonlocal left
        message = await receive()
        if (left := left - len(message.get("body", b""))) < 0:
            raise HTTPException(413, _too_large(limit))  # the one error that FastAPI lets through
        return message

    return counting


def _too_large(limit: int) -> str:
    return f"The body is larger than the limit of {size(limit)}."
