import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel
from starlette.responses import Response, StreamingResponse

from burnish.api.comparing import are_names, comparison_among
from burnish.api.runs import Run, SavedCheckpoint
from burnish.client.wire import (
    CancelRequest,
    Compared,
    CompareRequest,
    LogPage,
    ReportFormat,
    RunSettings,
)
from burnish.config.stored import stored_config
from burnish.experiments.reports.destination import rendered
from burnish.experiments.reports.of_comparison import comparison_report
from burnish.experiments.reports.of_run import run_report
from burnish.launch.following import read_lines
from burnish.openai_api.errors import ApiError
from burnish.openai_api.guards import read_json
from burnish.runs.folder import LOG_FILE, RunFolder
from burnish.runs.status import RunStatus
from burnish.runs.submissions import LIVE, is_going
from burnish.server.jobs.queue import PAGE_BYTES
from burnish.server.lookup import unknown_run
from burnish.server.routes import Here, Member, Offset, Reader
from burnish.server.routes.deployments import OPENAI_BODY

router = APIRouter(prefix="/api", tags=["runs"])
Number = Annotated[int | None, Query(gt=-(10**9), lt=10**9)]


@router.get("/runs")
def list_runs(_: Reader, team: Here) -> list[RunStatus]:
    return team.site.runs()


@router.get("/runs/{name}")
def show_run(_: Reader, team: Here, name: str) -> RunStatus:
    return team.site.status(name)


@router.get("/runs/{name}/settings")
def show_settings(_: Reader, team: Here, name: str) -> RunSettings:
    owner = team.site.status(name).owner
    if not (run := RunFolder.named(name)).exists():
        secrets = team.queue.table.last_trainings(name)[name].folder.ticket().secrets
        return RunSettings(owner=owner, system=None, secrets=secrets)
    secrets = [*stored_config((manifest := run.manifest())["config"]).needed_variables()]
    return RunSettings(owner=owner, system=manifest.get("system"), secrets=secrets)


@router.get("/runs/{name}/log")
def read_log(_: Reader, team: Here, name: str, after: Offset = 0) -> LogPage:
    status, run = team.site.status(name), RunFolder.named(name)
    goes_on = status.state in LIVE or (run.exists() and is_going(run))
    text, after = read_lines(run.path / LOG_FILE, after, PAGE_BYTES) if run.exists() else ("", 0)
    waiting = status.waiting if status.state == "queued" else None
    error = None if run.exists() else status.error
    lines = text.split("\n")[:-1]
    return LogPage(lines=lines, after=after, is_going=goes_on, waiting=waiting, error=error)


@router.get("/runs/{name}/rollouts", response_class=StreamingResponse)
def read_rollouts(
    _: Reader, team: Here, name: str, step: Number = None, best: Number = None, worst: Number = None
) -> Response:
    """As JSON Lines."""
    found = Run(team.site.folder(name).path).rollouts(step=step, best=best, worst=worst)
    return StreamingResponse(_as_lines(found), media_type="application/jsonl")


@router.get("/runs/{name}/checkpoints")
def list_checkpoints(_: Reader, team: Here, name: str) -> list[SavedCheckpoint]:
    with suppress(ApiError):
        return Run(team.site.folder(name).path).checkpoints()
    team.site.status(name)
    return []


@router.get("/runs/{name}/report", response_class=Response)
def write_report(_: Reader, team: Here, name: str, format: ReportFormat = "html") -> Response:
    text = rendered(run_report(team.site.folder(name)), f".{format}")
    return Response(text.encode(errors="replace"), media_type="text/plain")


@router.post("/runs/{name}/cancel")
def cancel_run(viewer: Member, team: Here, name: str, request: CancelRequest) -> RunStatus:
    return team.site.cancel(viewer, name, request.force)


@router.delete("/runs/{name}")
def delete_run(viewer: Member, team: Here, name: str) -> None:
    team.site.delete(viewer, name)


@router.post("/comparisons")
def compare(_: Reader, request: CompareRequest) -> Compared:
    for reference in request.references:
        if not are_names(reference):
            raise unknown_run(str(reference))
    found = comparison_among(request.references, request.vary, request.baseline)
    report = request.report and rendered(comparison_report(found), f".{request.report}")
    return Compared(comparison=found.model_dump(mode="json"), report=report)


@router.post("/chat", openapi_extra=OPENAI_BODY)
async def chat(viewer: Member, team: Here, request: Request) -> Response:
    """OpenAI's chat completion with any run, deployed or not."""
    if not isinstance(body := await read_json(request), dict):
        raise ApiError(400, "The body must be a JSON object.")
    return await team.site.chat(viewer, body, base=False)


def _as_lines(records: Iterable[BaseModel]) -> Iterator[str]:
    """In batches, since each costs a change of thread."""
    lines = (json.dumps(record.model_dump(mode="json")) + "\n" for record in records)
    while batch := "".join(islice(lines, 200)):
        yield batch
