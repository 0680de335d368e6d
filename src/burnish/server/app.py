"""The routes behind their gate, and how an error becomes a response."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from burnish.client.wire import Failure
from burnish.dashboard.app import add_dashboard
from burnish.dashboard.rendering import explain
from burnish.errors import BurnishError, InputError, shorten
from burnish.openai_api.errors import ApiError
from burnish.redaction import redact
from burnish.runs.folder import runs_root
from burnish.server.gate import Gate
from burnish.server.routes import deployments, environments, jobs, keys, runs, sessions
from burnish.server.team import Team


def build_app(team: Team) -> FastAPI:
    app = _App(
        title="Burnish",
        version=version("burnish"),
        docs_url=None,  # their pages load scripts from the web
        redoc_url=None,
        redirect_slashes=False,
        lifespan=lambda _: team.working(),
    )
    app.state.team = team
    for module in (sessions, keys, environments, jobs, runs, deployments):
        app.include_router(module.router)
    add_dashboard(app, team.site)
    expected = (ApiError, BurnishError, HTTPException, RequestValidationError, ClientDisconnect)
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, _explain)
    app.add_middleware(Gate, keys=team.keys, max_upload_bytes=team.settings.max_upload_bytes)
    return app


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """FastAPI cannot see that the gate asks for a key."""
        spec = super().openapi()
        spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return spec | {"security": [{"key": []}]}


class _Refusal(ApiError):
    """One of Burnish's own errors, which a client raises again as it was."""

    def __init__(self, error: BurnishError) -> None:
        status = 400 if isinstance(error, InputError) else 409
        super().__init__(status, redact(f"{error.cause} {error.mend}".rstrip()))
        if error.where and Path(error.where).is_relative_to(runs_root()):
            error.where = str(Path(error.where).absolute())  # or it would pass for the client's
        self._failure = redact(Failure.of(error).model_dump())

    def body(self) -> dict[str, Any]:
        body = {"error": super().body()["error"] | {"failure": self._failure}}
        return dict(json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace")))


async def _explain(request: Request, error: Exception) -> Response:
    return explain(request, _as_api_error(error))


def _as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case BurnishError():
            return _Refusal(error)
        case HTTPException():
            return ApiError(
                error.status_code, f"{error.detail.rstrip('.')}.", headers=error.headers
            )
        case RequestValidationError():  # without the value, which may be a secret
            problem = error.errors()[0]
            place = (
                shorten(".".join(map(str, problem["loc"])), 200).encode(errors="replace").decode()
            )
            reason = shorten(problem["msg"], 300).encode(errors="replace").decode()
            return ApiError(422, f"{place}: {reason}.", param=place)
        case ClientDisconnect():
            return ApiError(400, "The connection closed before the body was complete.")
    return ApiError(500, "The server failed. Its own output says why.")
