"""The list of groups, one group in full, and its lines as they are stored."""

from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from burnish.dashboard.links import run_url
from burnish.dashboard.rendering import HEADERS, render
from burnish.dashboard.rollouts.episodes import LARGEST_NUMBER, Episode, step_files
from burnish.dashboard.rollouts.filters import Filters
from burnish.dashboard.rollouts.gold import MEGABYTES_READ, gold_answers
from burnish.dashboard.rollouts.groups import Group, group_of
from burnish.dashboard.rollouts.marking import Excerpt
from burnish.dashboard.rollouts.search import PAGE_SIZE, search
from burnish.dashboard.rollouts.strip import strip_of
from burnish.dashboard.rollouts.system import system_messages
from burnish.dashboard.visits import AnyViewer, TheSite
from burnish.openai_api.errors import ApiError
from burnish.runs.folder import RunFolder
from burnish.runs.status import RunStatus

_CARDS_LISTED, _CARDS_IN_FULL = 8, 128
_CHARACTERS_LISTED, _ITEMS_LISTED = 600, 8

Asked = Annotated[Filters, Query()]
Step = Annotated[int, Path(ge=1, le=LARGEST_NUMBER)]
Number = Annotated[int, Path(ge=0, le=LARGEST_NUMBER)]

router = APIRouter(prefix="/runs/{name}/rollouts")


@router.get("", response_class=HTMLResponse)
def rollouts(
    viewer: AnyViewer, site: TheSite, request: Request, name: str, filters: Asked
) -> Response:
    """The groups that have a reply which passes the filters."""
    run = site.status(name)
    if problem := filters.backward_range:
        raise ApiError(422, problem)
    if not (files := step_files(run.path)):
        return render("rollouts_none.html", viewer, run=run, tab="rollouts")
    found = search(run.path, files, filters, request.headers.get("prefer") == "wait=1")
    groups = [
        group_of(hit.step, [episode for episode, _ in lines], filters, _CARDS_LISTED)
        for hit in found.hits
        if (lines := found.known[hit.step].file.group(hit.group))
    ]
    return render(
        "rollouts.html",
        viewer,
        **_shown(run, groups, filters),
        excerpt=Excerpt(filters.q, _CHARACTERS_LISTED, _ITEMS_LISTED),
        found=found,
        before=(filters.page - 1) * PAGE_SIZE,
        newest=files[-1].step,
        strip=strip_of(run.path, files, filters, found),
        environments=_environments(run, groups, filters),
    )


@router.get("/{step}/{group}", response_class=HTMLResponse)
def rollout_group(
    viewer: AnyViewer, site: TheSite, name: str, step: Step, group: Number, filters: Asked
) -> Response:
    """One group in full. The filters only mark what matches."""
    run = site.status(name)
    episodes = [episode for episode, _ in _lines(run, step, group)]
    shown = _shown(run, [group_of(step, episodes, filters, _CARDS_IN_FULL)], filters)
    return render("rollouts_group.html", viewer, **shown, excerpt=Excerpt(filters.q))


@router.get("/{step}/{group}/raw", response_class=Response)
def rollout_lines(_: AnyViewer, site: TheSite, name: str, step: Step, group: Number) -> Response:
    """One group's lines of its step file, with their ids and logprobs."""
    lines = b"".join(line for _, line in _lines(site.status(name), step, group))
    saved = {"Content-Disposition": f'attachment; filename="step-{step}-group-{group}.jsonl"'}
    return Response(lines, headers=HEADERS | saved, media_type="application/x-ndjson")


def _lines(run: RunStatus, step: int, group: int) -> list[tuple[Episode, bytes]]:
    for file in step_files(run.path):
        if file.step == step and (lines := file.group(group)):
            return lines
    raise ApiError(404, f"The run has no group {group} in step {step}.")


def _shown(run: RunStatus, groups: Sequence[Group], filters: Filters) -> dict[str, Any]:
    def address(group: Group | None = None, **changes: Any) -> str:
        page = f"rollouts/{group.step}/{group.number}" if group else "rollouts"
        return run_url(run.name, page, **filters.query(**changes))

    gold = {"gold": gold_answers(run.path, groups), "gold_megabytes": MEGABYTES_READ}
    usual = {"run": run, "tab": "rollouts", "groups": groups, "filters": filters}
    systems = system_messages(RunFolder(run.path), groups)
    return usual | gold | {"systems": systems, "address": address}


def _environments(run: RunStatus, groups: Sequence[Group], filters: Filters) -> list[str]:
    """Those that are trained on, if there are several."""
    copied = {path.name for path in run.path.glob("environments/*") if "." not in path.name}
    named = {filters.environment, *(group.environment or "" for group in groups)}
    return sorted((copied | named) - {""})
