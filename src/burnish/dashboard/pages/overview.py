"""A run's verdict and curves, in its report's own blocks; its settings; and cancelling it."""

import shlex
from dataclasses import replace

from fastapi import APIRouter
from starlette.responses import HTMLResponse, RedirectResponse

from burnish.dashboard.links import run_url
from burnish.dashboard.readings import history_of, noting_damage, standing_of
from burnish.dashboard.visits import Actor, TheSite, Visit
from burnish.experiments.reports import of_run, of_verdict, parts
from burnish.experiments.reports.document import Block, Table, sections
from burnish.openai_api.errors import ApiError

router = APIRouter()


@router.get("/runs/{name}")
def overview(visit: Visit) -> HTMLResponse:
    run, folder = visit.run, visit.folder
    headline, summary = of_run.headline(run, None), []
    verdict: list[Block] = []
    curves: list[Block] = []
    audit: list[Block] = []
    time: list[Block] = []
    problems: list[str] = []
    if folder:
        with noting_damage(folder, problems):
            if standing := standing_of(folder, run):
                headline = of_run.headline(run, standing)
                summary = list(of_verdict.summary(standing))
                verdict += of_verdict.verdict_blocks(standing)
                audit += of_verdict.audit_blocks(standing) if standing.is_final else []
        with noting_damage(folder, problems):
            history = history_of(folder)
            curves += parts.charts({run.name: [history]})
            time += of_run.time_blocks(folder, run, history) if history else []
    blocks: dict[str, list[Block]] = {  # the main curves belong on the first screen
        "": [*(one for one in verdict if not isinstance(one, Table)), *curves[:1]],
        "Held-out results": [one for one in verdict if isinstance(one, Table)],
        "More curves": curves[1:],
        "Audit": audit,
        "Time and throughput": time,
    }
    return visit.render(
        "overview",
        headline=headline,
        summary=summary,
        resume=shlex.join(["burnish", "runs", "resume", run.name]),
        sections=sections(blocks),
        problems=[problem for problem in problems if problem != run.error],
    )


@router.get("/runs/{name}/config")
def config(visit: Visit) -> HTMLResponse:
    blocks: list[Block] = []
    problems: list[str] = []
    if visit.folder:
        with noting_damage(visit.folder, problems):
            blocks = of_run.settings_blocks(visit.folder, visit.run)
    tables = [replace(one, folded=False) for one in blocks if isinstance(one, Table) and one.rows]
    return visit.render("config", tables=tables, problems=problems)


@router.post("/runs/{name}/cancel", status_code=303, response_class=RedirectResponse)
def cancel(viewer: Actor, site: TheSite, name: str) -> RedirectResponse:
    """Answers once the run has saved and stopped."""
    if not viewer.may_change(site.status(name).owner):
        raise ApiError(403, "Only a run's owner or an admin may cancel it.")
    site.cancel(viewer, name)
    return RedirectResponse(run_url(name), 303)
