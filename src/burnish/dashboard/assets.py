"""The static files. They hold nothing of any run, so anybody may fetch them."""

import hashlib
from functools import cache
from importlib.resources import files

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from burnish.dashboard.rendering import HEADERS
from burnish.experiments.reports.page import LOOK
from burnish.openai_api.errors import ApiError

_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}

router = APIRouter()


@router.get("/static/{name}", response_class=Response)
async def static_file(name: str, request: Request) -> Response:
    if name not in _files():
        raise ApiError(404, "There is no such file.")
    content, tag = _files()[name]
    headers = HEADERS | {"Cache-Control": "no-cache", "ETag": tag}
    if request.headers.get("if-none-match") == tag:
        return Response(None, 304, headers)
    return Response(content, 200, headers, _TYPES[name.rpartition(".")[2]])


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Each one's content and its ETag."""
    found = [*(files(__package__) / "static").iterdir(), LOOK]
    read = {one.name: one.read_bytes() for one in found if one.name.rpartition(".")[2] in _TYPES}
    return {name: (one, f'"{hashlib.sha256(one).hexdigest()[:16]}"') for name, one in read.items()}
