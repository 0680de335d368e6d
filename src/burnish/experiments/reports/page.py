"""A report as one HTML file, which has no script and may fetch nothing."""

import base64
import hashlib
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from jinja2 import BaseLoader, ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from burnish.experiments.reports import document, drawing, text
from burnish.runs.folder import now

OPENING = '<!doctype html>\n<html lang="en" data-made-by="Burnish report">\n'
_FOLDER = files(__package__) / "templates"
LOOK = _FOLDER / "look.css"


def as_html(report: document.Report) -> str:
    style = LOOK.read_text("utf-8") + (_FOLDER / "page.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; style-src 'sha256-{digest}'; "
        "img-src data:; base-uri 'none'; form-action 'none'"  # the empty icon spares a request
    )
    return OPENING + _templates().get_template("page.html").render(
        report=report,
        style=Markup(style),
        policy=policy,
        version=version("burnish"),
        written=now()[:16].replace("T", " "),
    )


def templates_with(*more: BaseLoader, has_scripts: bool = False) -> Environment:
    """Other templates can import the macros of these, and their text is as safe."""
    templates = Environment(
        loader=ChoiceLoader([*more, PackageLoader(__package__)]),
        autoescape=True,
        finalize=_finalised,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals |= {"drawing": drawing, "document": document, "number": text.number}
    templates.globals["has_scripts"] = has_scripts
    templates.filters["kind"] = lambda value: type(value).__name__
    return templates


@cache
def _templates() -> Environment:
    return templates_with()


def _finalised(value: Any) -> Any:
    """All text passes through here, so that no template can forget it."""
    return text.visible(value) if type(value) is str else value
