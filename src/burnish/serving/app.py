"""The routes, and the gate in front of them."""

from collections.abc import Mapping
from functools import partial

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from burnish.errors import shorten
from burnish.openai_api.chat import ChatRequest
from burnish.openai_api.errors import ApiError
from burnish.openai_api.guards import read_json, require_key, require_loopback_host
from burnish.serving.answering import Answerer
from burnish.serving.catalog import Catalog, LoadRequest, UnloadRequest
from burnish.serving.completions import CompletionRequest
from burnish.serving.metrics import Metrics
from burnish.serving.sending import OUTCOME, WhileConnected, as_api_error

_SMALL_BODY_BYTES = 2**16


def build_app(
    catalog: Catalog,
    answerer: Answerer,
    key: str | None,
    context: int,
    of_base: Mapping[str, str | None],
) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    card = partial(catalog.card, context=context, of_base=of_base)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(answerer.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(card, catalog.listed()))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(card(catalog.find(name)))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return WhileConnected(partial(answerer.answer, ChatRequest.read(await read_json(request))))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = CompletionRequest.read(await read_json(request))
        return WhileConnected(partial(answerer.answer, body))

    @app.post("/v1/load_lora_adapter")
    async def load(request: Request) -> Response:
        body = LoadRequest.read(await read_json(request, _SMALL_BODY_BYTES))
        await catalog.load(body.lora_name, body.lora_path)
        return PlainTextResponse(f"Loaded {body.lora_name!r}.")

    @app.post("/v1/unload_lora_adapter")
    async def unload(request: Request) -> Response:
        body = UnloadRequest.read(await read_json(request, _SMALL_BODY_BYTES))
        catalog.unload(body.lora_name)
        return PlainTextResponse(f"Unloaded {body.lora_name!r}.")

    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    return _Gate(app, key, answerer.metrics)


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        cause = f"There is no {request.method} {shorten(request.scope['path'])!r} here."
        error = ApiError(error.status_code, cause, headers=error.headers)
    return as_api_error(error).response()


class _Gate:
    """Checks who is asking before any body is read, and counts how each request ended."""

    def __init__(self, app: ASGIApp, key: str | None, metrics: Metrics) -> None:
        self._app, self._key, self._metrics = app, key, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                scope.setdefault(OUTCOME, message["status"])
            await send(message)

        try:
            await self._taker(Request(scope))(scope, receive, noting)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(route, scope.get(OUTCOME, 500)).inc()

    def _taker(self, request: Request) -> ASGIApp:
        try:
            if self._key is None:
                require_loopback_host(request)
            elif request.scope["path"] != "/health":
                require_key(request, self._key)
        except ApiError as refusal:
            return refusal.response()
        return self._app
