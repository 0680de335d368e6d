"""A run's verdict and curves, in its report's own blocks; its settings; and cancelling it."""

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
    blocks: dict[str, list[Block]] = {"": [], "Curves": [], "Audit": [], "Time and throughput": []}
    problems: list[str] = []
    if folder:
        with noting_damage(folder, problems):
            if standing := standing_of(folder, run):
                headline = of_run.headline(run, standing)
                summary = list(of_verdict.summary(standing))
                blocks[""] += of_verdict.verdict_blocks(standing)
                blocks["Audit"] += of_verdict.audit_blocks(standing) if standing.is_final else []
        with noting_damage(folder, problems):
            history = history_of(folder)
            blocks["Curves"] += parts.charts({run.name: [history]})
            if history:
                blocks["Time and throughput"] += of_run.time_blocks(folder, run, history)
    return visit.render(
        "overview",
        headline=headline,
        summary=summary,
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
