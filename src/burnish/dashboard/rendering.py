"""Templates to responses. A page may load its own static files, and run no script but theirs."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from burnish.dashboard import links, wording
from burnish.dashboard.site import Viewer
from burnish.experiments.reports import text
from burnish.experiments.reports.page import templates_with
from burnish.openai_api.errors import ApiError

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # with none at all, a form's Origin would be "null"
    "Cache-Control": "no-store",
}


def render(template: str, viewer: Viewer | None, status: int = 200, **values: Any) -> HTMLResponse:
    """With `live`, the page keeps itself up to date: from its own address, or from that one."""
    usual = {"viewer": viewer, "status_code": status, "live": False}
    with text.one_page():
        page = _templates().get_template(template).render(usual | values)
    return HTMLResponse(page.encode(errors="replace"), status, HEADERS)


def explain(request: Request, error: ApiError) -> Response:
    if "text/html" not in request.headers.get("accept", ""):
        return error.response()
    if error.status == 401:
        return _login_page(request)
    response = render("error.html", None, error.status, message=str(error))
    response.headers.update(error.headers or {})
    return response


def _login_page(request: Request) -> Response:
    if request.method != "GET":
        problem = "Your login has ended, or its key was revoked. Nothing was changed."
        return render("login.html", None, 401, next="/", problem=problem)
    path, query = request.scope["raw_path"], request.scope["query_string"]
    wanted = (path + b"?" * bool(query) + query).decode("latin-1")
    return render("login.html", None, 401, next=wanted, problem=None)


@cache
def _templates() -> Environment:
    templates = templates_with(PackageLoader(__package__), has_scripts=True)
    templates.globals |= {"run_url": links.run_url, "url": links.url, "wording": wording}
    templates.globals |= {"whole": text.whole, "counted": text.counted, "clipped": text.clipped}
    return templates
