"""What a browser or a probe may ask without a key."""

import re
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import RedirectResponse, Response

from burnish.dashboard.rendering import render
from burnish.server.gate import COOKIE
from burnish.server.keys import SESSION_SECONDS
from burnish.server.routes import Here, Reader

router = APIRouter(include_in_schema=False)
_OWN_PAGE = re.compile(r"/(?!/)[!-\[\]-~]*")  # browsers read a backslash as a slash


@router.get("/health")
async def health() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/login")
def login_page() -> Response:
    return render("login.html", None, next="/", problem=None)


@router.post("/login")
async def log_in(request: Request, team: Here) -> Response:
    form = dict(parse_qsl((await request.body()).decode("latin-1")))
    wanted = form["next"] if _OWN_PAGE.fullmatch(form.get("next", "")) else "/"
    token = await run_in_threadpool(team.keys.open_session, form.get("key", "").strip())
    if not token:
        problem = "The key is wrong, or was revoked."
        return render("login.html", None, 401, next=wanted, problem=problem)
    response = RedirectResponse(wanted, 303)
    is_secure = request.headers.get("origin", "").startswith("https:")
    response.set_cookie(COOKIE, token, SESSION_SECONDS, secure=is_secure, httponly=True)
    return response


@router.post("/logout")
def log_out(_: Reader, request: Request, team: Here) -> Response:
    team.keys.close_session(request.cookies.get(COOKIE, ""))
    response = RedirectResponse("/login", 303)
    response.delete_cookie(COOKIE)
    return response
