"""`burnish ui`: the dashboard of this machine's runs, for this machine alone."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from burnish.dashboard.app import add_dashboard
from burnish.dashboard.local import LocalSite
from burnish.dashboard.rendering import explain
from burnish.display.text import write
from burnish.errors import BurnishError, shorten
from burnish.hosting.http import require_own_origin, serve_http
from burnish.hosting.pool import Pool
from burnish.openai_api.errors import ApiError
from burnish.openai_api.guards import require_loopback_host
from burnish.runs.folder import runs_root
from burnish.serving.address import bound

_REFUSALS = {404: "There is no such page.", 405: "This address does not take that method."}


def ui(*, port: int = 8100) -> None:
    """Serves the dashboard on this machine until Ctrl-C. Port 0 picks a free one."""

    def announce(url: str) -> None:
        write(f"The runs in {runs_root().absolute()} are at {url}", sys.stdout)

    with bound("127.0.0.1", port, has_key=False) as listener:
        serve_http(local_app(), listener, announce)


def local_app() -> FastAPI:
    pool = Pool()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with pool:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    site = LocalSite(pool)
    site.runs()  # so that even the first page finds the ended runs already read
    add_dashboard(app, site)
    app.add_middleware(_only_for_this_machine)
    for kind in (ApiError, BurnishError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _explained)
    return app


def _only_for_this_machine(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            request = Request(scope)
            try:
                _require_localhost(request)
                require_own_origin(request)
            except ApiError as error:
                return await explain(request, error)(scope, receive, send)
        return await app(scope, receive, send)

    return guarded


def _require_localhost(request: Request) -> None:
    try:
        require_loopback_host(request)
    except ApiError:  # its mend is a key, which there is none of here
        cause = "`burnish ui` answers only to localhost. To share runs, use `burnish server`."
        raise ApiError(403, cause) from None


async def _explained(request: Request, error: Exception) -> Response:
    match error:
        case BurnishError():
            error = ApiError.of(error)
        case HTTPException():
            cause = _REFUSALS.get(error.status_code, error.detail)
            error = ApiError(error.status_code, cause, headers=error.headers)
        case RequestValidationError():
            first = error.errors()[0]
            name = shorten(first["loc"][-1])
            error = ApiError(422, f"The address has a bad {name!r}. {first['msg']}.", param=name)
    assert isinstance(error, ApiError)
    return explain(request, error)
