"""The list of runs."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter
from starlette.responses import HTMLResponse

from burnish.dashboard import wording
from burnish.dashboard.links import view_url
from burnish.dashboard.paging import Page, PageNumber, Search
from burnish.dashboard.rendering import render
from burnish.dashboard.visits import AnyViewer, TheSite
from burnish.experiments.reports.history import is_number
from burnish.experiments.reports.parts import MAX_ARMS
from burnish.runs.status import RunStatus, State

PAGE_SIZE = 50

Column = Literal["name", "state", "progress", "change", "owner", "time", "created"]

_STATES = ("running", "queued", "done", "failed", "cancelled")
_KEYS: dict[Column, Callable[[RunStatus], Any]] = {
    "name": lambda run: run.name.casefold(),
    "state": lambda run: _STATES.index(run.state),
    "progress": lambda run: (run.step, run.steps) if run.steps else None,
    "change": lambda run: run.difference,
    "owner": lambda run: run.owner,
    "time": lambda run: run.seconds,
    "created": lambda run: wording.in_utc(run.created),
}
_DEFAULTS = {"state": "all", "sort": "created", "order": "descending", "page": 1}

router = APIRouter()


@router.get("/")
def run_list(
    viewer: AnyViewer,
    site: TheSite,
    q: Search = "",
    state: Literal["all", State] = "all",
    sort: Column = "created",
    order: Literal["ascending", "descending"] = "descending",
    page: PageNumber = 1,
) -> HTMLResponse:
    every, words = site.runs(), q.casefold().split()
    found = [run for run in every if _has(run, words)] if words else every
    counts = Counter[str](run.state for run in found)
    chosen = [run for run in found if state in ("all", run.state)]
    view = {"q": q, "state": state, "sort": sort, "order": order}
    return render(
        "runs.html",
        viewer,
        live=True,
        page=Page.of(_sorted(chosen, sort, order == "descending"), page, PAGE_SIZE),
        counts={"all": len(found)} | {one: counts[one] for one in _STATES},
        has_runs=bool(every),
        has_owners=any(run.owner for run in every),
        view=view,
        address=partial(view_url, "/", _DEFAULTS, view),
        latest=_latest,
        most=MAX_ARMS,
    )


def _has(run: RunStatus, words: list[str]) -> bool:
    facts = (run.name, run.model, run.algorithm, wording.algorithm(run), run.owner, run.verdict)
    text = " ".join(filter(None, facts)).casefold()
    return all(word in text for word in words)


def _sorted(runs: list[RunStatus], column: Column, is_descending: bool) -> list[RunStatus]:
    """Among equals the newest comes first, and those without a value come last."""
    keyed = [(_KEYS[column](run), run) for run in reversed(runs)]
    known = [pair for pair in keyed if pair[0] is not None]
    known.sort(key=lambda pair: pair[0], reverse=is_descending)
    return [run for _, run in known] + [run for key, run in keyed if key is None]


def _latest(run: RunStatus) -> tuple[str, float] | None:
    """The figure of its last step that says the most."""
    figures = ((name, (run.metrics or {}).get(name)) for name in ("reward", "divergence", "loss"))
    return next(
        ((name, value) for name, value in figures if value is not None and is_number(value)), None
    )
