import shutil
from typing import Annotated

from fastapi import APIRouter, Body
from starlette.responses import FileResponse

from burnish.client.wire import Job, JobNews, Order, ResumeOrder
from burnish.errors import shorten
from burnish.experiments.sweeps.status import SweepStatus
from burnish.openai_api.errors import ApiError
from burnish.server.routes import Here, Member, Offset, Reader
from burnish.server.routes.environments import BYTES
from burnish.server.sweeps import cancel_in_queue, status_of_sweep

router = APIRouter(prefix="/api", tags=["jobs"])


@router.post("/jobs")
def submit_job(viewer: Member, team: Here, order: Annotated[Order, Body()]) -> JobNews:
    """An order that equals one that is queued or running gives that job."""
    if isinstance(order, ResumeOrder):
        order, viewer = team.site.resumed(order, viewer)
    return team.queue.submit(order, viewer)


@router.get("/jobs")
def list_jobs(_: Reader, team: Here) -> list[Job]:
    """Those that are queued or running."""
    return team.queue.listed()


@router.get("/jobs/{id}")
def follow_job(viewer: Member, team: Here, id: str, after: Offset = 0) -> JobNews:
    return team.queue.news(id, viewer, after)


@router.post("/jobs/{id}/cancel")
def cancel_job(viewer: Member, team: Here, id: str) -> JobNews:
    return team.queue.cancel(id, viewer)


@router.get("/jobs/{id}/export/{name}", response_class=FileResponse)
def download_export(viewer: Member, team: Here, id: str, name: str) -> FileResponse:
    files = {path.name: path for path in team.queue.own(id, viewer).folder.export.glob("*")}
    if not (name in files and files[name].is_file()):
        raise ApiError(404, f"The job has no file {shorten(name)!r}, or no longer has.")
    return FileResponse(files[name], media_type=BYTES, filename=name)


@router.delete("/jobs/{id}/export")
def remove_export(viewer: Member, team: Here, id: str) -> None:
    shutil.rmtree(team.queue.own(id, viewer).folder.export, ignore_errors=True)


@router.get("/sweeps/{name}")
def show_sweep(_: Reader, team: Here, name: str) -> SweepStatus:
    return status_of_sweep(team.queue, name)


@router.post("/sweeps/{name}/cancel")
def cancel_sweep(viewer: Member, team: Here, name: str) -> SweepStatus:
    return cancel_in_queue(team.queue, viewer, name)
